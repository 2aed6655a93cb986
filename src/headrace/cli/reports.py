"""What became of the records."""

from collections.abc import Mapping
from typing import Any

import click

from headrace.cli.context import open_catalog, open_workspace
from headrace.cli.options import print_json, standard_options
from headrace.cli.tables import print_table, printable

Statuses = Mapping[str, Mapping[str, Any]]

_COLUMNS = (
    "health",
    "received",
    "replayed",
    "accepted",
    "quarantined",
    "duplicates",
    "degraded",
    "lag",
    "workers",
)
_JOIN_COLUMNS = ("health", "received", "joined", "late", "matches", "held", "lag", "workers")


@click.command()
@click.argument("names", nargs=-1, metavar="[STREAM]...")
@standard_options
def status(names: tuple[str, ...], env_name: str, as_json: bool) -> None:
    """Show the counts and health of streams, connectors and joins."""
    from headrace.ops.overview import overview

    print_status(overview(open_workspace(*names), open_catalog(env_name), names), as_json)


def print_status(overview: Mapping[str, Statuses], as_json: bool = False) -> None:
    if as_json:
        return print_json(overview)
    _print_loops("stream", _COLUMNS, overview["streams"])
    if overview["connectors"]:
        click.echo()
        print_connectors(overview["connectors"])
    if overview["joins"]:
        click.echo()
        _print_loops("join", _JOIN_COLUMNS, overview["joins"])


def _print_loops(kind: str, columns: tuple[str, ...], loops: Statuses) -> None:
    if loops:
        print_table((kind, *columns), ([name, *(one[c] for c in columns)] for name, one in loops.items()))
    for name, one in loops.items():
        for reason in one["waiting"]:
            click.echo(f"{name} is waiting: {printable(reason)}")
        if (last := one["moves"][-1])["reason"].startswith("seek"):
            click.echo(
                printable(f"{name} was last moved at {last['time']} by {last['by']} ({last['reason']})")
            )


def print_connectors(connectors: Statuses) -> None:
    counts = ("items", "passes", "pages", "gap_count", "workers")
    print_table(
        ("connector", "stream", "health", "items", "passes", "pages", "gaps", "workers", "watermark"),
        (
            [
                name,
                one.get("stream", ""),
                one["health"],
                *(one.get(c, 0) for c in counts),
                one.get("watermark") or "",
            ]
            for name, one in connectors.items()
        ),
    )
    for name, one in connectors.items():
        if one["reason"]:
            click.echo(
                printable(
                    f"{name} {'has failed' if one['health'] == 'failed' else 'is waiting'}: {one['reason']}"
                )
            )
