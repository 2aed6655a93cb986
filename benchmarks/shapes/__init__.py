"""Headrace beside one generic Kafka Streams peer, on each shape of input."""

from collections.abc import Callable, Collection, Iterator
from statistics import median
from typing import NamedTuple

import click

from benchmarks.bench import Bench, Lane, Options
from benchmarks.gate.contenders import Job
from benchmarks.gate.race import meets, run_checked
from benchmarks.report import Result, mebibytes, print_table
from benchmarks.shapes import contenders
from benchmarks.shapes.definitions import SHAPES, Shape
from benchmarks.shapes.inputs import ShapedInput, fill
from benchmarks.timing import timing

LEAST_RATIO = 2.0

_WARM_UP = 0.4


class _Engine(NamedTuple):
    title: str
    prepare: Callable[[Lane, ShapedInput], Job]
    #: How many of its last commits are not timed. Kafka Streams does no work ahead of a commit.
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
    engines = {key: _ENGINES[key] for key in _chosen(_ENGINES, options)}
    results = {key: Result(f"{shape.title} ({one.title})", shape.records, []) for key, one in engines.items()}
    with bench.lane() as shared:
        shaped = fill(shared.env, shape)
        for number in range(1, options.runs + 1):
            for key, engine in engines.items():
                with bench.lane() as lane:
                    seen = run_checked(bench, lane, engine.prepare(lane, shaped), engine.title, shape.records)
                results[key].timings.append(last := timing(seen, _WARM_UP * shape.records, engine.untimed))
                click.echo(
                    f"Run {number}, {name}, {key}: {last.per_second:,.0f} records/s, checked", err=True
                )
    return _Outcome(shape, shaped.mean_bytes, results)


def _row(outcome: _Outcome) -> dict[str, str]:
    shape, results = outcome.shape, outcome.results
    row = {"Shape": shape.title, "Bytes": f"{outcome.mean_bytes:,.0f}", "Records": f"{shape.records:,}"}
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
