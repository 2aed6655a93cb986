import shutil

import pytest

from headrace.core.errors import ConfigError
from headrace.ops.worker.context import claim_identity


def test_a_worker_keeps_its_name_through_a_restart_and_a_lost_disk(tmp_path):
    with claim_identity(tmp_path, "local") as first:
        pass
    shutil.rmtree(tmp_path / ".headrace")
    with claim_identity(tmp_path, "local") as again:
        assert again == first


def test_two_workers_on_one_host_have_different_names(tmp_path):
    (other := tmp_path / "other").mkdir()
    with (
        claim_identity(tmp_path, "local") as a,
        claim_identity(tmp_path, "local") as b,
        claim_identity(other, "local") as c,
    ):
        assert len({a.name, b.name, c.name}) == len({a.directory, b.directory, c.directory}) == 3


@pytest.mark.parametrize(
    ("name", "complaint"), [("one", "running here already"), ("../up", "letters, digits")]
)
def test_a_name_that_is_taken_or_is_a_path_is_refused(tmp_path, name, complaint):
    with claim_identity(tmp_path, "local", "one"), pytest.raises(ConfigError, match=complaint):
        claim_identity(tmp_path, "local", name).__enter__()
