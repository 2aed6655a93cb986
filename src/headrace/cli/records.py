"""Records in and out.

Questions about where records are.

Following one key's records.
"""

import json
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import click

from headrace.cli.options import (
    file_options,
    open_catalog,
    open_display,
    open_running,
    reveal_options,
    standard_options,
    version_option,
)
from headrace.cli.output import print_json, printable, printable_json


@click.command()
@click.argument("name", metavar="STREAM")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@file_options
@click.option("--producer", default="headrace-publish", metavar="NAME", help="The name to count them under.")
@version_option
@standard_options
def publish(
    name: str,
    file: Path,
    producer: str,
    version: int | None,
    env_name: str,
    as_json: bool,
    **options: str | None,
) -> None:
    """Send a CSV, JSON or JSON Lines file to a stream's raw topic."""
    from rich.console import Console
    from rich.progress import Progress

    from headrace.ops.publish import FileOptions
    from headrace.ops.publish.publisher import publish

    stream, console = (
        open_running(env_name).stream(name).at(version),
        Console(stderr=True, markup=False, highlight=False, emoji=False),
    )
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Publishing", total=2 * file.stat().st_size or None)
        published = publish(
            stream,
            open_catalog(env_name),
            file,
            FileOptions(**options),
            producer=producer,
            progress=lambda done: bar.update(task, completed=done),
            notice=lambda message: console.print(printable(message), soft_wrap=True),
        )
    if as_json:
        print_json(asdict(published))
    else:
        click.echo(f"Sent {published.sent:,} records to {published.topic}.")
    if published.too_big:
        lines = ", ".join(map(str, published.too_big))
        raise click.ClickException(f"not sent, being over the topic's max.message.bytes: line {lines}")


@click.command()
@click.argument("name", metavar="STREAM")
@click.option(
    "-n", "--count", default=10, type=click.IntRange(0, 100_000), help="How many. The default is 10."
)
@click.option("--all", "everything", is_flag=True, help="Every record, from the oldest.")
@click.option("-f", "--follow", is_flag=True, help="Go on with new records until stopped.")
@version_option
@reveal_options
@standard_options
def tail(
    name: str,
    count: int,
    everything: bool,
    follow: bool,
    version: int | None,
    reveal: bool,
    reason: str,
    env_name: str,
    as_json: bool,
) -> None:
    """Print validated records, one a line, with personal fields masked.

    With --json, each line also has the record's partition, offset, timestamp, key and headers.
    """
    from headrace.ops.records.queries import tail

    stream = open_running(env_name).stream(name).at(version)
    catalog, display = open_catalog(env_name), open_display(stream, env_name, "tail", reveal, reason)
    for record in tail(stream, catalog, None if everything else count, follow=follow, display=display):
        plain = not as_json and record["value"] is not None
        click.echo(printable_json(record["value"]) if plain else json.dumps(record))


def _metres(text: str) -> float:
    from headrace.config.units import parse_distance

    return parse_distance(text)


def age_or_time(text: str) -> timedelta | int:
    from headrace.config.units import parse_duration
    from headrace.core.clock import parse_time

    return max(0, parse_time(text)) if "-" in text else parse_duration(text)


@click.command()
@click.argument("name", metavar="STREAM")
@click.option("--lat", required=True, type=float, help="Degrees north.")
@click.option("--lon", required=True, type=float, help="Degrees east.")
@click.option("--radius", required=True, type=_metres, metavar="DISTANCE", help="Such as 500m or 2km.")
@click.option(
    "--since", default="1h", type=age_or_time, metavar="AGE|TIME", help="By arrival. The default is 1h."
)
@click.option("--limit", default=10, type=click.IntRange(1, 100_000), help="How many. The default is 10.")
@reveal_options
@standard_options
def nearby(
    name: str,
    lat: float,
    lon: float,
    radius: float,
    since: timedelta | int,
    limit: int,
    reveal: bool,
    reason: str,
    env_name: str,
    as_json: bool,
) -> None:
    """Rank a stream's recent validated records by their distance from a position."""
    from headrace.ops.records.queries import nearby

    stream = open_running(env_name).stream(name)
    catalog, display = open_catalog(env_name), open_display(stream, env_name, "nearby", reveal, reason)
    records = nearby(stream, catalog, lat, lon, radius, since=since, limit=limit, display=display)
    if as_json:
        return print_json({"records": records})
    for record in records:
        click.echo(f"{record['distance_m']:>10,.1f} m  {printable_json(record['value'])}")
    if not records:
        click.echo("Nothing that near and that recent.", err=True)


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

    from headrace.config.units import milliseconds
    from headrace.core.clock import now_ms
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
