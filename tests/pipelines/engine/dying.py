"""A worker that signals itself in its third commit with state: `dying.py STEP SIGNAL [PART]`."""

import os
import sys
import threading
from pathlib import Path

from headrace.client.workspace import Workspace
from headrace.ops.run import run
from headrace.pipelines.engine.loop import Tuning
from headrace.pipelines.engine.tenure import Tenure
from headrace.pipelines.engine.transactions import Writer
from headrace.pipelines.state.store import Store
from headrace.settings import load_environment

STEPS = {
    "outputs": (Tenure, "_write_outputs"),
    "journal": (Tenure, "_write_journal"),
    "ledger": (Tenure, "_write_ledger"),
    "offsets": (Tenure, "_send_offsets"),
    "commit": (Writer, "commit"),
    "store": (Store, "apply"),
}


def main(step, signal, only):
    owner, method = STEPS[step]
    original, commit, current = getattr(owner, method), Tenure.commit, {"commits": 0, "tenure": None}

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

    Tenure.commit = counting
    setattr(owner, method, dying)
    root = Path.cwd()
    run(
        Workspace(root),
        load_environment(root, "test"),
        threading.Event(),
        drain=True,
        only=only,
        tuning=Tuning(most_records=40),
    )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:] or ("gate", "connectors", "joins"))
