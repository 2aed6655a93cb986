"""A worker that remembers 100 million ids: its rate beside one with a tenth, and its restarts.

Both read one raw topic, which grows before each run. Repeats reach back to its first record, so the outputs
are right only if every restart brought the whole state back.
"""

import shutil
import time
from statistics import median
from typing import NamedTuple

import click
import polars as pl

from benchmarks.bench import Bench, Lane, Options
from benchmarks.gate.contenders import Job, headrace
from benchmarks.gate.ids import remember
from benchmarks.gate.inputs import Input, plan, send
from benchmarks.programs import running
from benchmarks.report import Result, mebibytes, print_results, print_table, verdict
from benchmarks.timing import Timing, commits, timing
from headrace.catalog.catalog import Catalog
from headrace.config.stack_directory import data_directory
from headrace.kafka.cluster import Cluster

CONTENDERS = ("headrace",)
#: `--records` replaces it.
IDS = 100_000_000
#: For every record that a run judges. A run must last much longer than one compaction.
_IDS_A_RECORD = 20
_LEAST_RECORDS, _MOST_RECORDS = 400_000, 2_000_000
_WARM_UP = 0.25

LEAST_SHARE = 0.7
MOST_BYTES = 2**30
#: A restore may take 3 seconds for each million ids.
MOST_SECONDS = {"After `kill -9`": 10, "From an empty disk": 3 * IDS // 10**6}


class _Worker(NamedTuple):
    bench: Bench
    lane: Lane
    job: Job

    @classmethod
    def remembering(cls, bench: Bench, lane: Lane, source: Input, ids: int) -> "_Worker":
        job = headrace(lane, source)
        remember(Catalog(Cluster(lane.env)), "orders", ids)
        return cls(bench, lane, job)

    def judge(self, span: range, sent: pl.DataFrame | None = None) -> tuple[Timing, float]:
        """From an empty disk, with the seconds until output. It is killed in the middle of `sent`."""
        shutil.rmtree(data_directory(self.lane.folder), ignore_errors=True)
        began, progress = time.monotonic(), self.job.progress
        with running(self.job.command, self.lane.folder) as program:
            seen = list(commits(program, self.bench, progress, span))
            if sent is not None:
                send(self.lane.env, sent, progress.topic)
                next(commits(program, self.bench, progress, range(span.stop, span.stop + len(sent))))
                program.kill()
        return timing(seen, span.start + _WARM_UP * len(span)), seen[0].time - began

    def resume(self, end: int) -> float:
        """The seconds from starting the command until output."""
        began, progress = time.monotonic(), self.job.progress
        with running(self.job.command, self.lane.folder) as program:
            time.sleep(0.2)  # A commit that the kill overtook may still land.
            if (done := progress.counts(self.bench.cluster)[1]) == end:
                raise program.failure("had finished before it was killed")
            return min(one.time for one in commits(program, self.bench, progress, range(done, end))) - began


def run(bench: Bench, options: Options) -> bool:
    ids = options.records or IDS
    size = min(_MOST_RECORDS, max(_LEAST_RECORDS, ids // _IDS_A_RECORD))
    turn = size + _LEAST_RECORDS
    few, many = (Result(f"{count:,} ids", size, []) for count in (ids // 10, ids))
    restarts: dict[str, list[float]] = {name: [] for name in MOST_SECONDS}
    with bench.lane() as one, bench.lane() as other:
        source, sent = plan(one.env, options.runs * turn)
        # The small state grows by much as it is measured, so it passes its size half way.
        small = _Worker.remembering(bench, one, source, max(0, ids // 10 - len(sent) // 2))
        large = _Worker.remembering(bench, other, source, ids)
        for first in range(0, len(sent), turn):
            send(one.env, sent[first : first + size], source.topic)
            rate, cold = large.judge(range(first, first + size), sent[first + size : first + turn])
            for name, seconds in zip(restarts, (large.resume(first + turn), cold), strict=True):
                restarts[name].append(seconds)
            many.timings.append(rate)
            few.timings.append(small.judge(range(first, first + turn))[0])
            click.echo(
                f"Run {len(few.timings)}: {rate.per_second:,.0f} records/s, {cold:.0f} s cold", err=True
            )
        for worker in small, large:
            worker.job.require_outputs(bench.cluster, "Headrace")
    return _report(few, many, restarts)


def _report(few: Result, many: Result, restarts: dict[str, list[float]]) -> bool:
    print_results({"few": few, "many": many}, "many")
    print_table(
        {
            "Restart": name,
            "Median seconds": f"{median(own):.1f}",
            "Range": f"{min(own):.1f} to {max(own):.1f}",
        }
        for name, own in restarts.items()
    )
    share, peak = many.per_second / few.per_second, max(one.peak_bytes for one in many.timings)
    verdicts = [
        verdict(f"{LEAST_SHARE:.0%} of the rate with {few.title}", f"{share:.0%}", share >= LEAST_SHARE),
        verdict(f"under {mebibytes(MOST_BYTES)} MiB", mebibytes(peak), peak < MOST_BYTES),
    ]
    for name, most in MOST_SECONDS.items():
        seconds = median(restarts[name])
        verdicts.append(verdict(f"{name}, output within {most} s", f"{seconds:.1f}", seconds <= most))
    return all(verdicts)
