"""Records in and out."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from headrace.cli.context import open_catalog, open_display, open_running
from headrace.cli.options import file_options, print_json, reveal_options, standard_options, version_option
from headrace.cli.tables import printable, printable_json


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

    from headrace.client.files import FileOptions
    from headrace.client.publish import publish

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
    from headrace.client.tail import tail

    stream = open_running(env_name).stream(name).at(version)
    catalog, display = open_catalog(env_name), open_display(stream, env_name, "tail", reveal, reason)
    for record in tail(stream, catalog, None if everything else count, follow=follow, display=display):
        plain = not as_json and record["value"] is not None
        click.echo(printable_json(record["value"]) if plain else json.dumps(record))
