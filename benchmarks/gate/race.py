"""Contenders in turn, each on a backlog, with their outputs checked and their medians compared."""

import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import click

from benchmarks.bench import Bench, Lane, Options
from benchmarks.gate.contenders import Job
from benchmarks.gate.inputs import Input, fill
from benchmarks.gate.orders import Mix
from benchmarks.programs import running
from benchmarks.report import Result, print_results, verdict
from benchmarks.timing import Commit, Timing, commits, partitions_of, timing


class Contender(NamedTuple):
    title: str
    prepare: Callable[[Lane, Input], Job]
    #: A slow one gets few. Its state is then smaller, which is in its favour.
    records: int
    mix: Mix = Mix()
    #: The share of its records that is not timed.
    warm_up: float = 0


#: How many times as fast as the second contender the first must be.
Targets = Mapping[tuple[str, str], float]


def race(bench: Bench, options: Options, contenders: Mapping[str, Contender], targets: Targets) -> bool:
    """`--records` replaces the largest input, and caps the others."""
    largest = max(one.records for one in contenders.values())
    size = options.records or largest
    chosen = {
        name: one._replace(records=size if one.records == largest else min(size, one.records))
        for name, one in contenders.items()
        if name in (options.only or contenders)
    }
    results = {name: Result(one.title, one.records, []) for name, one in chosen.items()}
    for number in range(1, options.runs + 1):
        for name, contender in chosen.items():
            results[name].timings.append(last := _run(bench, contender))
            click.echo(f"Run {number}, {name}: {last.per_second:,.0f} records/s, checked", err=True)
    print_results(results, "headrace")
    judged = {pair: least for pair, least in targets.items() if results.keys() >= set(pair)}
    verdicts = [meets(results[ours], results[peer], least) for (ours, peer), least in judged.items()]
    return all(verdicts)


def _run(bench: Bench, contender: Contender) -> Timing:
    source = _shared(bench, contender.records, contender.mix)
    with bench.lane() as lane:
        seen = _run_checked(bench, lane, contender.prepare(lane, source), contender.title, contender.records)
    return timing(seen, contender.warm_up * contender.records)


def _run_checked(bench: Bench, lane: Lane, job: Job, title: str, records: int) -> list[Commit]:
    """Runs the job to the end of its input. Raises if an output is wrong."""
    outputs = partitions_of(job.outputs)
    with running(job.command, lane.folder) as program:
        seen = list(commits(program, bench, job.progress, range(records)))
        # Flink commits its group's offsets and its transaction apart, in either order.
        while bench.cluster.stable_ends(outputs) != bench.cluster.ends(outputs) and program.resident_bytes():
            time.sleep(0.1)
    job.require_outputs(bench.cluster, title)
    return seen


@cache
def _shared(bench: Bench, count: int, mix: Mix) -> Input:
    return fill(bench.shared, count, mix)


def meets(ours: Result, peer: Result, least: float) -> bool:
    ratio = ours.per_second / peer.per_second
    return verdict(f"{ours.title}, at least {least:.2g} times {peer.title}", f"{ratio:.2f}", ratio >= least)
