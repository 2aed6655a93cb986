"""Following one key's records."""

from datetime import timedelta
from typing import Any

import click

from headrace.cli.context import open_catalog, open_display, open_running
from headrace.cli.options import print_json, reveal_options, standard_options
from headrace.cli.places import age_or_time
from headrace.cli.tables import printable, printable_json


@click.command()
@click.argument("name", metavar="STREAM")
@click.option("--key", required=True, help="A Kafka key or a home key, as text.")
@click.option(
    "--since", type=age_or_time, metavar="AGE|TIME", help="Leave out records with earlier timestamps."
)
@reveal_options
@standard_options
def trace(
    name: str,
    key: str,
    since: timedelta | int | None,
    reveal: bool,
    reason: str,
    env_name: str,
    as_json: bool,
) -> None:
    """Say what became of each raw record of a key."""
    import os

    from headrace.clock import now_ms
    from headrace.durations import milliseconds
    from headrace.ops.quarantine import Quarantine
    from headrace.ops.trace import trace

    quarantine = Quarantine(open_running(env_name, name), open_catalog(env_name), name)
    display = open_display(quarantine.stream, env_name, "trace", reveal, reason)
    start = max(0, now_ms() - milliseconds(since)) if isinstance(since, timedelta) else since or 0
    found = trace(quarantine, os.fsencode(key), display, since=start)
    if as_json:
        return print_json(found)
    for record in found["records"]:
        _print_record(record)
    if not found["records"]:
        click.echo("No raw record has that key.")
    for note in found["notes"]:
        click.echo(f"note: {note}")


def _print_record(record: dict[str, Any]) -> None:
    state = {True: ", open", False: ", closed", None: ""}[record.get("open")]
    at = f" at {record['at']}" if "at" in record else ""
    why = f" ({record['why']})" if "why" in record else ""
    click.echo(f"{record['source']}  {record['outcome']}{at}{state}{why}")
    click.echo(f"    {printable_json(record['value'])}")
    for one in record.get("violations", ()):
        click.echo(printable(f"    {one['rule']}: {one['field']} {one['message']}"))
