import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.bounds.cases import CASES

REPOSITORY = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Every thread's stack counts against the cap, so their number must not follow the machine's cores."""
    threads = dict.fromkeys(("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    child = subprocess.run(
        [sys.executable, "-m", "tests.bounds.capped"],
        cwd=tmp_path_factory.mktemp("bounds"),
        env=os.environ | threads | {"PYTHONPATH": f"{REPOSITORY}:{REPOSITORY / 'src'}"},
        capture_output=True,
        text=True,
    )
    found = {name: both for name, *both in map(json.loads, child.stdout.splitlines())}
    assert child.returncode == 0, f"it ended after {list(found)[-1:]}: {child.stderr[-2000:]}"
    return found


@pytest.mark.parametrize("name", CASES)
def test_input_under_a_limit_is_read_and_input_past_it_is_refused_within_the_caps(outcomes, name):
    under, over = outcomes[name]
    assert under == "read"
    assert CASES[name][-1] in over
