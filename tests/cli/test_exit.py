import os
import subprocess
import sys

import pytest

from chaos.services import crash_report
from tests.connectors.deployed import write_file
from tests.events import event, write_stream
from tests.kafka_workspace import REPOSITORY

SOURCE = """
import atexit
import io
import os

import pyarrow.json
from headrace.connectors import Page

atexit.register(print, "exit handlers ran", end="")


class Witness:
    def __del__(self, write=os.write):
        write(1, b", and the interpreter was torn down")


io.witness = Witness()


def fetch(request):
    number = request.token or 0
    while number == 2:  # The page that is fetched ahead, and that nobody waits for.
        pyarrow.json.read_json(io.BytesIO(b"{{}}"))
    return Page([{{**{event!r}, "id": str(number)}}], number + 1)
"""


def test_a_command_ends_with_its_own_status_while_a_thread_is_still_at_work(tmp_path):
    """An interpreter that shuts down around such a thread aborts, in about one run of three."""
    write_stream(tmp_path)
    write_file(tmp_path, "api", "stream: events\npython: connectors/api.py:fetch\n")
    (tmp_path / "connectors/api.py").write_text(SOURCE.format(event=event("a", -1)))
    done = subprocess.run(
        [sys.executable, "-m", "headrace", "connector", "test", "api"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONUNBUFFERED": "", "PYTHONPATH": str(REPOSITORY / "src")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stderr[-500:]
    assert "1 quarantined" in done.stdout and done.stdout.endswith("exit handlers ran")


CALLER = """
from headrace.cli.main import main
try:
    main(["--version"])
except SystemExit:
    raise SystemExit(7)
"""
PRINTER = """
import os
from headrace.cli.main import exit_without_teardown
with exit_without_teardown():
    print("buffered")
    os.close(1)
    raise SystemExit(0)
"""


@pytest.mark.parametrize(("program", "status"), [(CALLER, 7), (PRINTER, 1)], ids=["caller", "lost output"])
def test_success_hides_neither_the_status_of_a_calling_program_nor_lost_output(program, status):
    env = {**os.environ, "PYTHONUNBUFFERED": "", "PYTHONPATH": str(REPOSITORY / "src")}
    assert subprocess.run([sys.executable, "-c", program], env=env, capture_output=True).returncode == status


CRASHER = """
import os, resource, signal, sys
from headrace.cli.main import main
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
main.get_command = lambda *_: os.kill(os.getpid(), signal.SIGSEGV)
sys.argv = ["headrace", "status"]
main()
"""


def test_a_crash_leaves_the_stacks_for_the_campaign_to_show():
    env = {**os.environ, "PYTHONFAULTHANDLER": "", "PYTHONPATH": str(REPOSITORY / "src")}
    done = subprocess.run([sys.executable, "-c", CRASHER], env=env, capture_output=True, text=True)
    shown = crash_report(done.stderr)
    assert shown.startswith("Fatal Python error: Segmentation fault") and "cli/main.py" in shown
