"""Rows that only their Kafka keys name: tombstones pass, and there is no primary key."""

import pytest

from tests.desk import Desk
from tests.events import event


@pytest.mark.parametrize("most", [1, 100])
@pytest.mark.parametrize(("key", "passed"), [(b"A", [1, 1, None]), (b"B", [1, 1, None, 2])])
def test_a_queued_replay_does_not_follow_a_tombstone_that_overtakes_it(tmp_path, key, passed, most):
    desk = Desk(tmp_path, "tombstones: pass", id="")
    desk.send(event("A", 1), event("A", 1), event("A", -2), key=b"A").drain(most=most)
    desk.command(desk.quarantine[0], value=event("A", 2)).send(None, key=key).step([("raw", 0)])
    assert [one and one["amount"] for one in desk.drain(most=most).accepted] == passed
