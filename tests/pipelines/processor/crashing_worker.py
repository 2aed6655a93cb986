"""A worker that signals itself in its third commit with state: `crashing_worker.py STEP SIGNAL [PART]`."""

import os
import sys
import threading
from pathlib import Path

from headrace.config.settings import load_environment
from headrace.contracts.workspace import Workspace
from headrace.kafka.transactions import TransactionalProducer
from headrace.ops.worker.run import run
from headrace.pipelines.processor.stream_processor import ProcessorTuning
from headrace.pipelines.processor.tasks import ActiveTasks
from headrace.pipelines.state import store
from headrace.pipelines.state.store import StateStore

STEPS = {
    "outputs": (ActiveTasks, "_write_outputs"),
    "journal": (ActiveTasks, "_write_journal"),
    "ledger": (ActiveTasks, "_write_ledger"),
    "offsets": (ActiveTasks, "_send_offsets"),
    "commit": (TransactionalProducer, "commit"),
    "store": (StateStore, "apply"),
}


def main(step, signal, only):
    owner, method = STEPS[step]
    original, commit, current = getattr(owner, method), ActiveTasks.commit, {"commits": 0, "tasks": None}

    def counting(tasks, result, changes, *rest):
        current.update(commits=current["commits"] + bool(changes), tasks=tasks)
        commit(tasks, result, changes, *rest)

    def signalling(*arguments):
        result = original(*arguments)
        if current["commits"] == 3:
            current["commits"] += 1
            # What was written must be on the broker, and not merely queued.
            current["tasks"].producer._producer.flush()
            os.kill(os.getpid(), signal)
        return result

    ActiveTasks.commit = counting
    store._BUFFER_BYTES = 500  # So that runs are being written and merged when the signal comes.
    setattr(owner, method, signalling)
    root = Path.cwd()
    run(
        Workspace(root),
        load_environment(root, "test"),
        threading.Event(),
        drain=True,
        only=only,
        tuning=ProcessorTuning(most_records=40),
    )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:] or ("gate", "connectors", "joins"))
