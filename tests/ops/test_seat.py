import shutil

import pytest

from headrace.errors import ConfigError
from headrace.ops.seat import take_seat


def test_a_worker_keeps_its_name_through_a_restart_and_a_lost_disk(tmp_path):
    with take_seat(tmp_path, "local") as first:
        pass
    shutil.rmtree(tmp_path / ".headrace")
    with take_seat(tmp_path, "local") as again:
        assert again == first


def test_two_workers_on_one_host_have_different_names(tmp_path):
    (other := tmp_path / "other").mkdir()
    with take_seat(tmp_path, "local") as a, take_seat(tmp_path, "local") as b, take_seat(other, "local") as c:
        assert len({a.name, b.name, c.name}) == len({a.directory, b.directory, c.directory}) == 3


@pytest.mark.parametrize(
    ("name", "complaint"), [("one", "running here already"), ("../up", "letters, digits")]
)
def test_a_name_that_is_taken_or_is_a_path_is_refused(tmp_path, name, complaint):
    with take_seat(tmp_path, "local", "one"), pytest.raises(ConfigError, match=complaint):
        take_seat(tmp_path, "local", name).__enter__()
