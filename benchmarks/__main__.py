"""The command line. A suite is a module with `run(bench, options)`, which says whether it met its targets."""

import signal
import sys
import time
from pathlib import Path

import click

from benchmarks import client, connectors, join, memory, quarantine, shapes
from benchmarks.bench import Bench, Options, open_bench
from benchmarks.gate import dirty, idle, json_input, latency, rates, remembering
from benchmarks.report import hardware
from headrace.core.errors import HeadraceError

SUITES = {
    "gate": rates,
    "dirty": dirty,
    "json": json_input,
    "shapes": shapes,
    "latency": latency,
    "state": remembering,
    "idle": idle,
    "connectors": connectors,
    "join": join,
    "quarantine": quarantine,
    "client": client,
    "memory": memory,
}
CONTENDERS = sorted({name for suite in SUITES.values() for name in suite.CONTENDERS})


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--records", type=click.IntRange(10_000), help="Size of the input.  [default: each suite's]")
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True, help="Runs of each contender.")
@click.option("--only", multiple=True, type=click.Choice(CONTENDERS), help="This contender; may be repeated.")
@click.option(
    "--stack",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Use this workspace's local stack, and leave it up.",
)
def main(
    suites: tuple[str, ...], records: int | None, runs: int, only: tuple[str, ...], stack: Path | None
) -> None:
    """Run the named suites, or all. Exits with 1 if an output is wrong or a target is missed."""
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)  # So that the stack is stopped after these too.
    click.echo(hardware())
    try:
        with open_bench(stack) as bench:
            met = [_run(name, bench, Options(records, runs, only)) for name in suites or SUITES]
    except HeadraceError as error:
        raise click.ClickException(str(error)) from None
    sys.exit(0 if all(met) else 1)


def _run(name: str, bench: Bench, options: Options) -> bool:
    """A suite that fails costs the later ones nothing."""
    click.echo(f"\n## {name}")
    began = time.monotonic()
    try:
        return SUITES[name].run(bench, options)
    except click.ClickException as error:
        error.show()
        return False
    finally:
        click.echo(f"{name} took {time.monotonic() - began:.0f} s", err=True)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
