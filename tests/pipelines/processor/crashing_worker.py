"""A worker that signals itself in its third commit with state: `dying.py STEP SIGNAL [PART]`."""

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
    original, commit, current = getattr(owner, method), ActiveTasks.commit, {"commits": 0, "tenure": None}

    def counting(tenure, result, changes, *rest):
        current.update(commits=current["commits"] + bool(changes), tenure=tenure)
        commit(tenure, result, changes, *rest)

    def dying(*arguments):
        result = original(*arguments)
        if current["commits"] == 3:
            current["commits"] += 1
            current[
                "tenure"
            ].writer._producer.flush()  # What was written is on the broker, not merely queued.
            os.kill(os.getpid(), signal)
        return result

    ActiveTasks.commit = counting
    setattr(owner, method, dying)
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
