"""What is printed: the machine, tables in Markdown, and verdicts."""

import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click
import psutil

from benchmarks.timing import Timing


class Result(NamedTuple):
    title: str
    records: int
    timings: Sequence[Timing]

    @property
    def per_second(self) -> float:
        return median(timing.per_second for timing in self.timings)


def hardware() -> str:
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"{_processor()}, {os.cpu_count()} logical cores, {memory:.0f} GiB, shared with the broker; "
        f"{platform.system()} {platform.machine()}, Python {platform.python_version()}; "
        f"load {psutil.getloadavg()[0]:.2f} at the start"
    )


def print_table(rows: Iterable[Mapping[str, str]]) -> None:
    """The first row's keys are the headings."""
    first, *rest = rows
    body = ([row.get(heading, "") for heading in first] for row in (first, *rest))
    lines = [first.keys(), ["---", *["--:"] * (len(first) - 1)], *body]
    click.echo("\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines))


def print_results(results: Mapping[str, Result], ours: str) -> None:
    if results:
        print_table(_row(result, results.get(ours)) for result in results.values())


def verdict(target: str, figure: str, met: bool) -> bool:
    click.echo(f"Target: {target}. {'Met' if met else 'MISSED'}, at {figure}.")
    return met


def mebibytes(size: float) -> str:
    return f"{size / 2**20:,.0f}"


def _row(result: Result, ours: Result | None) -> dict[str, str]:
    rates, peaks, own, brokers = zip(*result.timings, strict=True)
    row = {
        "Contender": result.title,
        "Records": f"{result.records:,}",
        "Median records/s": f"{result.per_second:,.0f}",
        "Range": f"{min(rates):,.0f} to {max(rates):,.0f}",
        "Headrace's ratio": f"{ours.per_second / result.per_second:.2f}" if ours else "",
        "Peak MiB": mebibytes(max(peaks)),
    }
    costs = {"CPU µs a record": f"{median(own):.1f}", "Broker's µs": f"{median(brokers):.1f}"}
    return row | costs if any(own) else row


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())
