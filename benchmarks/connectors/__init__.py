"""One connector walks a local API in pages of 100, and commits the items to Kafka with its cursor."""

import click

from benchmarks.bench import Bench, Options
from benchmarks.connectors.api import serving
from benchmarks.connectors.contenders import CONTENDERS
from benchmarks.report import Result, print_results
from benchmarks.timing import Timing

RECORDS = 300_000
#: Memory is compared between walks of these lengths. `--records` replaces the longer.
SHORT, LONG = 100_000, 1_000_000
MOST_GROWTH = 1.1


def run(bench: Bench, options: Options) -> bool:
    records = options.records or RECORDS
    timings: dict[str, list[Timing]] = {
        name: [] for name in CONTENDERS if name in (options.only or CONTENDERS)
    }
    for number in range(1, options.runs + 1):
        for name, own in timings.items():
            own.append(timing := _walk(bench, name, records))
            click.echo(f"Run {number}, {name}: {timing.per_second:,.0f} items/s, checked", err=True)
    results = {name: Result(CONTENDERS[name].title, records, own) for name, own in timings.items()}
    print_results(results, "headrace")
    verdicts = [_is_fast(results), "headrace" not in results or _is_flat(bench, options.records or LONG)]
    return all(verdicts)


def _walk(bench: Bench, name: str, items: int) -> Timing:
    with bench.lane() as lane, serving(items) as api:
        return CONTENDERS[name].walk(lane, api)


def _is_fast(results: dict[str, Result]) -> bool:
    target = "Target: at least as fast as dlt's REST client"
    if results.keys() != CONTENDERS.keys():
        click.echo(f"{target}. Not judged, since one of the two did not run.")
        return True
    ratio = results["headrace"].per_second / results["dlt"].per_second
    click.echo(f"{target}. {'Met' if ratio >= 1 else 'MISSED'}, at {ratio:.2f}.")
    return ratio >= 1


def _is_flat(bench: Bench, longest: int) -> bool:
    short, long = (_walk(bench, "headrace", items).peak_bytes / 2**20 for items in (SHORT, longest))
    flat = long <= MOST_GROWTH * short
    click.echo(
        f"Target: peak memory grows by at most {MOST_GROWTH - 1:.0%}. {'Met' if flat else 'MISSED'}: "
        f"{short:,.0f} MiB at {SHORT:,} items, {long:,.0f} MiB at {longest:,}."
    )
    return flat
