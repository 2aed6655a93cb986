"""A worker that is killed at a chosen point of a commit."""

import os
import signal
import threading

from headrace.config.settings import load_environment
from headrace.connectors.runtime import task
from headrace.contracts.workspace import Workspace
from headrace.kafka import clients
from headrace.ops.worker.run import run
from tests.connectors.deployed import tapped

#: Each dies after the nth such call. A commit holds one page, so a life gains two pages at most.
POINTS = [
    ("produce", 20),
    ("flush", 1),
    ("send_offsets_to_transaction", 2),
    ("commit_transaction", 1),
    ("during the commit", 1),
]


def run_until_killed(root, point, nth):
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

    clients.producer, task.BATCH_ITEMS = tapped(tap), 1
    run(Workspace(root), load_environment(root, "test"), threading.Event(), drain=True, only=["connectors"])
