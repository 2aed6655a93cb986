"""The command line. A suite is a module with `run(bench, options)`, which says whether it met its targets."""

import signal
import sys

import click

from benchmarks import connectors, gate, join, quarantine
from benchmarks.bench import Options, open_bench
from benchmarks.report import hardware
from headrace.errors import HeadraceError

SUITES = {"gate": gate, "connectors": connectors, "join": join, "quarantine": quarantine}
CONTENDERS = sorted({name for suite in SUITES.values() for name in suite.CONTENDERS})


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--records", type=click.IntRange(100_000), help="Size of the input.  [default: each suite's]")
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True, help="Runs of each contender.")
@click.option("--only", multiple=True, type=click.Choice(CONTENDERS), help="This contender; may be repeated.")
def main(suites: tuple[str, ...], records: int | None, runs: int, only: tuple[str, ...]) -> None:
    """Run the named suites, or all. Exits with 1 if an output is wrong or a target is missed."""
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)  # So that the stack is stopped after these too.
    click.echo(hardware())
    try:
        with open_bench() as bench:
            met = [SUITES[name].run(bench, Options(records, runs, only)) for name in suites or SUITES]
    except HeadraceError as error:
        raise click.ClickException(str(error)) from None
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
