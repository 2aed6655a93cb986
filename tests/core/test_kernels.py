"""Kernels in a process of their own, as each kind of installation runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import sys
import numpy as np
from headrace.core.kernels import Int64s, kernel
from limits import STEP

@kernel
def item(numbers: Int64s, at: int) -> int:
    return numbers[at] + STEP

assert "numba" not in sys.modules
print(item(np.arange(9)[:2], int(sys.argv[1])))
"""
NOTICE = "Compiling kernels"
DOCKERFILE = Path(__file__).parents[2] / "ops/Dockerfile"
IMAGE = dict(re.findall(r"(NUMBA_CACHE_LOCATOR_CLASSES)=(\S+)", DOCKERFILE.read_text()))


@pytest.fixture
def start(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "limits.py").write_text("STEP = 10")
    plain = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}

    def start(at=1, **variables):
        command = [sys.executable, "-B", tmp_path / "program.py", str(at)]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=plain | variables, **output)

    return start


def said(process):
    return process.communicate()[0]


def test_one_of_several_processes_compiles_and_the_image_reads_the_result(start, tmp_path):
    first, second = sorted(map(said, [start(), start()]))

    assert first == "11\n"
    assert second.startswith(NOTICE) and second.endswith("\n11\n")
    assert IMAGE and said(start(**IMAGE)) == "11\n"
    said(start(**IMAGE, NUMBA_CACHE_DIR=str(tmp_path / "chosen")))
    assert list(tmp_path.glob("chosen/*/*.nbc"))


def test_cached_code_is_not_used_with_bounds_checks_or_after_a_change_in_another_file(start, tmp_path):
    assert said(start(2)).endswith("\n12\n")
    assert "IndexError" in said(start(2, NUMBA_BOUNDSCHECK="1"))
    (tmp_path / "limits.py").write_text("STEP = 20")
    assert said(start()).endswith("\n21\n")


def test_a_kernel_runs_where_it_cannot_be_cached(start, tmp_path):
    (tmp_path / "__pycache__").touch()
    output = said(start(XDG_CACHE_HOME=str(tmp_path / "__pycache__")))
    assert "set NUMBA_CACHE_DIR" in output and output.endswith("\n11\n")


@pytest.mark.parametrize(("suffix", "content"), [("nbi", b""), ("nbc", bytes(99))], ids=["index", "code"])
def test_a_damaged_cache_is_written_again(start, tmp_path, suffix, content):
    said(start())
    [file] = tmp_path.glob(f"__pycache__/*.{suffix}")
    file.write_bytes(content)

    assert said(start()).endswith("\n11\n")
    assert said(start()) == "11\n"


def test_the_code_of_an_earlier_release_is_not_run_after_a_save_that_failed_half_way(start, tmp_path):
    said(start())
    [file] = tmp_path.glob("__pycache__/*.nbc")
    earlier = file.read_bytes()
    (tmp_path / "program.py").write_text(PROGRAM.replace("+ STEP", "- STEP"))
    said(start())
    file.write_bytes(earlier)

    assert said(start()) == "-9\n"


def test_a_kernel_runs_where_its_file_cannot_be_locked(start, tmp_path):
    as_on_nfs = "import fcntl, os; fcntl.flock = lambda *_: os.close(-1)"
    (tmp_path / "program.py").write_text(as_on_nfs + PROGRAM)
    assert said(start()).endswith("\n11\n")
