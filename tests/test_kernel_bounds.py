import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNEL_TESTS = (
    "schemas/avro",
    "schemas/json/test_agreement.py",
    "schemas/json_schema/test_records.py",
    "schemas/protobuf/test_agreement.py",
    "schemas/protobuf/test_codec.py",
    "schemas/protobuf/test_from_json.py",
    "kafka/test_header_table.py",
    "pipelines/state",
    "pipelines/gate/stages/test_transitions.py",
    "pipelines/gate/stages/test_geohash.py",
)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_no_kernel_goes_outside_an_array():
    """Runs their tests again, with kernels that raise IndexError."""
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "-m", "not broker"]
    command += [Path(__file__).parent / name for name in KERNEL_TESTS]
    run = subprocess.run(command, env=os.environ | {"NUMBA_BOUNDSCHECK": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
