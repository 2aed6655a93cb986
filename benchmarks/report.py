"""What is printed: the machine, and each contender's median."""

import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from rich import box
from rich.console import Console
from rich.table import Table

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


def print_results(results: Mapping[str, Result], ours: str) -> None:
    table = Table("Contender", box=box.MARKDOWN)
    for heading in "Records", "Median records/s", "Range", "Headrace's ratio", "Peak MiB":
        table.add_column(heading, justify="right")
    for result in results.values():
        rates = [timing.per_second for timing in result.timings]
        table.add_row(
            result.title,
            f"{result.records:,}",
            f"{result.per_second:,.0f}",
            f"{min(rates):,.0f} to {max(rates):,.0f}",
            f"{results[ours].per_second / result.per_second:.2f}" if ours in results else "",
            f"{max(timing.peak_bytes for timing in result.timings) / 2**20:,.0f}",
        )
    Console(width=120, markup=False).print(table)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())
