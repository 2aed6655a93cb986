from contextlib import closing

import pytest

from headrace.core.errors import Refused
from headrace.kafka.membership import GroupMembership
from tests.kafka_workspace import eventually


def holds(*members):
    for member in members:
        member.poll(0.05)
    return members[0].assignment


def test_a_fenced_worker_joins_again_and_gives_up_only_while_another_has_its_name(deployment):
    inbox = deployment.create_topic("inbox", 2)
    with closing(GroupMembership(deployment.env, "group", inbox, "twin")) as worker:
        first = eventually(lambda: holds(worker))
        with closing(GroupMembership(deployment.env, "group", inbox, "twin")) as passing:
            eventually(lambda: holds(passing))
            eventually(lambda: holds(worker) not in (None, first))
        assert worker.assignment.slots == {0, 1}

        with closing(GroupMembership(deployment.env, "group", inbox, "twin")) as staying:
            with pytest.raises(Refused, match="another worker is named twin"):
                eventually(lambda: holds(worker, staying) and False)
            with pytest.raises(Refused):  # Whoever caught the first one may have ignored it.
                worker.poll()
            assert worker.assignment is None
