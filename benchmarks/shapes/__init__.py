"""Headrace beside one generic Kafka Streams peer, on each shape of input.

Each is started and warmed up once for a shape. They then take turns on one backlog, each suspended while the
other runs, so no run pays for a start or for the JVM's compiler.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import click

from benchmarks.bench import Bench, Lane, Options
from benchmarks.gate.contenders import Job
from benchmarks.gate.race import meets
from benchmarks.programs import running
from benchmarks.report import Result, mebibytes, print_table
from benchmarks.shapes import contenders
from benchmarks.shapes.definitions import SHAPES, Shape
from benchmarks.shapes.inputs import ShapedInput, plan
from benchmarks.timing import Timing, commits, log_rates, timing

LEAST_RATIO = 2.0

#: The share of a new backlog that is not timed, in which a contender that was idle gets going.
_LEAD_IN = 0.1


class _Engine(NamedTuple):
    title: str
    prepare: Callable[[Lane, ShapedInput], Job]
    #: How many commits at the end of the input are not timed. Kafka Streams does no work ahead of a commit.
    untimed: int


class _Outcome(NamedTuple):
    shape: Shape
    mean_bytes: float
    results: dict[str, Result]


_ENGINES = {
    "headrace": _Engine("Headrace", contenders.headrace, 2),
    "streams": _Engine("Kafka Streams", contenders.kafka_streams, 1),
}
CONTENDERS = (*_ENGINES, *SHAPES)


def run(bench: Bench, options: Options) -> bool:
    """`--only` picks shapes, engines or both. A shape that fails costs the others nothing."""
    outcomes, names = {}, _chosen(SHAPES, options)
    for name in names:
        try:
            outcomes[name] = _measure(bench, name, options)
        except click.ClickException as error:
            click.echo(f"Error in {name}: {error.message}", err=True)
    if outcomes:
        print_table(map(_row, outcomes.values()))
    return all([len(outcomes) == len(names), *_verdicts(outcomes)])


def _chosen(names: Collection[str], options: Options) -> list[str]:
    return [name for name in names if name in options.only] or list(names)


def _measure(bench: Bench, name: str, options: Options) -> _Outcome:
    shape = SHAPES[name]._replace(records=options.records or SHAPES[name].records)
    engines = {key: _ENGINES[key] for key in (_chosen(_ENGINES, options) if shape.has_peer else ["headrace"])}
    results = {key: Result(f"{shape.title} ({one.title})", shape.records, []) for key, one in engines.items()}
    marks = [(1 + number) * shape.records for number in range(options.runs + 1)]
    marks[-1] += shape.records // 3  # For the commits at the end, which are not timed.
    with ExitStack() as afterwards:
        shaped = plan(afterwards.enter_context(bench.lane()).env, shape, marks[-1])
        lanes = {key: afterwards.enter_context(bench.lane()) for key in engines}
        jobs = {key: engines[key].prepare(lane, shaped) for key, lane in lanes.items()}
        for key, last in _take_turns(bench, shaped, lanes, jobs, marks):
            (timings := results[key].timings).append(last)
            click.echo(f"Run {len(timings)}, {name}, {key}: {last.per_second:,.0f} records/s", err=True)
        for key, job in jobs.items():
            job.require_outputs(bench.cluster, engines[key].title)
    click.echo(f"{name}: checked", err=True)
    return _Outcome(shape, shaped.mean_bytes, results)


def _take_turns(
    bench: Bench, shaped: ShapedInput, lanes: Mapping[str, Lane], jobs: Mapping[str, Job], marks: list[int]
) -> Iterator[tuple[str, Timing]]:
    """A turn ends at the first commit past the next mark. The turn to the first mark is the warm-up.

    With an inbox, each turn gets a backlog of its own. Or a contender could leave second passes to the next.
    """
    keys = list(reversed(jobs))  # Headrace's session would not outlast the start and warm-up of a JVM.
    apart, programs = not shaped.shape.mix.keyed, {}
    shaped.send(0, marks[0 if apart else -1])
    with ExitStack() as afterwards:
        for key in keys:
            program = programs[key] = afterwards.enter_context(running(jobs[key].command, lanes[key].folder))
            log_rates(list(commits(program, bench, jobs[key].progress, range(marks[0]))), "Warm-up")
            program.suspend()
        for start, mark in pairwise(marks):
            if apart:
                shaped.send(start, mark)
            for key in keys:
                program, progress, is_last = programs[key], jobs[key].progress, mark == marks[-1]
                done = progress.counts(bench.cluster)[1]  # A commit may have overtaken the signal.
                program.resume()
                seen = list(commits(program, bench, progress, range(done, mark)))
                (program.stop if is_last else program.suspend)()
                lead_in = start + _LEAD_IN * (mark - start) if apart else 0
                yield key, timing(seen, lead_in, _ENGINES[key].untimed if apart or is_last else 0)


def _row(outcome: _Outcome) -> dict[str, str]:
    shape, results = outcome.shape, outcome.results
    row = {"Shape": shape.title, "Bytes": f"{outcome.mean_bytes:,.0f}", "Records a run": f"{shape.records:,}"}
    for key, result in results.items():
        title = _ENGINES[key].title
        row[f"{title}, records/s"] = f"{result.per_second:,.0f}"
        row[f"{title}, CPU µs"] = f"{median(one.own_cost for one in result.timings):.1f}"
    if len(results) == len(_ENGINES):
        row["Ratio"] = f"{results['headrace'].per_second / results['streams'].per_second:.2f}"
    if ours := results.get("headrace"):
        row["Headrace, peak MiB"] = mebibytes(max(one.peak_bytes for one in ours.timings))
    return row


def _verdicts(outcomes: dict[str, _Outcome]) -> Iterator[bool]:
    for shape, _, results in outcomes.values():
        if len(results) == len(_ENGINES):
            yield meets(results["headrace"], results["streams"], LEAST_RATIO)
        if "headrace" in results and shape.keeps and (other := outcomes.get(shape.keeps[0])):
            yield meets(results["headrace"], other.results["headrace"], shape.keeps[1])
