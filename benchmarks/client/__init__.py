"""The CPU time of the client library, beside Confluent's serializers, and of commands over many records."""

from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import click

from benchmarks.bench import Bench, Lane, Options
from benchmarks.client import commands, library
from benchmarks.report import print_table, verdict

#: Gives CPU microseconds a record, having checked the output.
Measure = Callable[[Lane, int], float]


class _Case(NamedTuple):
    title: str
    records: int
    ours: Measure
    #: The most microseconds a record; with a peer, the most times the peer's.
    most: float
    peer: Measure | None = None


_CASES = {
    "send": _Case("`Producer.send`, one record a call", 50_000, library.send, 2, library.confluent_send),
    "consumer": _Case("`Consumer`", 200_000, library.consume, 1, library.confluent_consume),
    "publish": _Case("`publish` of CSV, 100 bytes a row", 1_000_000, commands.publish, 10),
    "tail": _Case("`tail --all`", 400_000, commands.tail, 15),
    "replay": _Case("`quarantine replay --set`", 400_000, commands.replay, 25),
}
CONTENDERS = tuple(_CASES)


def run(bench: Bench, options: Options) -> bool:
    rows, verdicts = [], []
    for name in [name for name in _CASES if name in options.only] or _CASES:
        case = _CASES[name]
        records = options.records or case.records
        measures = [case.ours, case.peer] if case.peer else [case.ours]
        runs = [[_once(bench, measure, records) for measure in measures] for _ in range(options.runs)]
        ours, *peer = map(median, zip(*runs, strict=True))
        figure, unit = (ours / peer[0], "times Confluent's CPU time") if peer else (ours, "µs a record")
        costs = {"CPU µs a record": f"{ours:.1f}", "Confluent's": f"{peer[0]:.1f}" if peer else ""}
        rows.append({"Call": case.title, "Records": f"{records:,}", **costs})
        verdicts.append((f"{case.title}, at most {case.most:g} {unit}", f"{figure:.2f}", figure <= case.most))
    print_table(rows)
    met = [verdict(*one) for one in verdicts]
    return all(met)


def _once(bench: Bench, measure: Measure, records: int) -> float:
    with bench.lane() as lane:
        cost = measure(lane, records)
    click.echo(f"{measure.__name__}: {cost:.1f} µs a record, checked", err=True)
    return cost
