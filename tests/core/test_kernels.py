"""Kernels in a process of their own, as each kind of installation runs them."""

import os
import subprocess
import sys

import pytest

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


def test_one_of_several_processes_compiles_and_the_image_reads_the_result(start):
    first, second = sorted(map(said, [start(), start()]))

    assert first == "11\n"
    assert second.startswith(NOTICE) and second.endswith("\n11\n")
    assert said(start(NUMBA_CACHE_LOCATOR_CLASSES="headrace.core.kernel_compiler.ReadOnlyLocator")) == "11\n"


def test_cached_code_is_not_used_with_bounds_checks_or_after_a_change_in_another_file(start, tmp_path):
    assert said(start(2)).endswith("\n12\n")
    assert "IndexError" in said(start(2, NUMBA_BOUNDSCHECK="1"))
    (tmp_path / "limits.py").write_text("STEP = 20")
    assert said(start()).endswith("\n21\n")


def test_a_kernel_runs_where_it_cannot_be_cached(start, tmp_path):
    (tmp_path / "__pycache__").touch()
    output = said(start(XDG_CACHE_HOME=str(tmp_path / "__pycache__")))
    assert "set NUMBA_CACHE_DIR" in output and output.endswith("\n11\n")
