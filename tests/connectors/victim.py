"""A worker that is killed at a chosen point of a commit."""

import os
import signal
import threading

from headrace import kafka
from headrace.client.workspace import Workspace
from headrace.connectors import shift
from headrace.ops.run import run
from headrace.settings import load_environment
from tests.connectors.feeds import tapped

#: Each dies after the nth such call. A commit holds one page, so a life gains two pages at most.
POINTS = [
    ("produce", 20),
    ("flush", 1),
    ("send_offsets_to_transaction", 2),
    ("commit_transaction", 1),
    ("during the commit", 1),
]


def live(root, point, nth):
    calls = []

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def tap(name, call):
        calls.append(name)
        if (point, name) == ("during the commit", "commit_transaction"):
            threading.Timer(0.001, die).start()
            call()
            threading.Event().wait()
        result = call()
        if calls.count(point) == nth:
            die()
        return result

    kafka.producer, shift.BATCH_ITEMS = tapped(tap), 1
    run(Workspace(root), load_environment(root, "test"), threading.Event(), drain=True, only=["connectors"])
