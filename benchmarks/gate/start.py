"""From the command that starts a worker until it has committed its first records, with kernels cached."""

import time
from pathlib import Path
from statistics import median

from benchmarks.bench import Bench, Options
from benchmarks.gate.contenders import WORKER, job_of, write_workspace
from benchmarks.gate.inputs import Input, fill
from benchmarks.programs import headrace_command, running
from benchmarks.report import print_table, verdict
from benchmarks.timing import commits

CONTENDERS = ("headrace",)
RECORDS = 1_000
#: Than the baseline takes.
MOST_MORE_SECONDS = 1.0


def run(bench: Bench, options: Options) -> bool:
    """The first run of each checkout may compile, and is not timed."""
    checkouts = {"Headrace": None} | ({"The baseline": options.baseline} if options.baseline else {})
    source = fill(bench.shared, RECORDS)
    runs = [[_seconds(bench, source, one) for one in checkouts.values()] for _ in range(1 + options.runs)]
    times = list(zip(*runs[1:], strict=True))
    print_table(
        {"Worker": name, "Median seconds": f"{median(own):.2f}", "Range": f"{min(own):.2f} to {max(own):.2f}"}
        for name, own in zip(checkouts, times, strict=True)
    )
    if not options.baseline:
        return True
    more = median(times[0]) - median(times[1])
    target = f"at most {MOST_MORE_SECONDS:g} s more than the baseline"
    return verdict(target, f"{more:+.2f}", more <= MOST_MORE_SECONDS)


def _seconds(bench: Bench, source: Input, checkout: Path | None) -> float:
    """Each checkout applies the stream itself, since it may not read what a later one stores."""
    using = ["env", f"PYTHONPATH={checkout / 'src'}"] if checkout else []
    with bench.lane() as lane:
        write_workspace(lane, source)
        with running([*using, *headrace_command("apply")], lane.folder) as program:
            program.finish()
        job, began = job_of(lane, source), time.monotonic()
        with running([*using, *WORKER], lane.folder) as program:
            first, *_ = commits(program, bench, job.progress, range(RECORDS))
        if not checkout:
            job.require_outputs(bench.cluster, "Headrace")
    return first.time - began
