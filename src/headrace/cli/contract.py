"""Starting a contract."""

from dataclasses import asdict
from pathlib import Path

import click

from headrace.cli.options import file_options, print_json, standard_options
from headrace.cli.tables import printable


@click.group()
def contract() -> None:
    """Start a contract."""


@contract.command()
@click.argument("name", metavar="STREAM")
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--subject", metavar="NAME", help="Draft from this registry subject's latest schema.")
@click.option("--topic", metavar="NAME", help="Draft from this topic's recent records, and observe it.")
@click.option(
    "--sample", default=1000, type=click.IntRange(1, 100_000), help="How many. The default is 1,000."
)
@click.option("--owner", metavar="NAME", help="The team that answers for the stream.")
@click.option("--partitioned", metavar="FIELD", help="The field whose records stay in order.")
@file_options
@standard_options
def draft(
    name: str,
    file: Path | None,
    subject: str | None,
    topic: str | None,
    sample: int,
    owner: str | None,
    partitioned: str | None,
    env_name: str,
    as_json: bool,
    **options: str | None,
) -> None:
    """Write a first contract, schema and pipeline from an .avsc, CSV or JSON file, a subject or a topic.

    Overwrites nothing.
    """
    from headrace.client.files import FileOptions
    from headrace.ops import draft as drafts
    from headrace.settings import load_environment

    root = Path.cwd()
    if sum(source is not None for source in (file, subject, topic)) != 1:
        raise click.UsageError("give one source: a FILE, --subject or --topic")
    if file:
        origin = drafts.from_file(file, name, FileOptions(**options))
    elif topic:
        origin = drafts.from_topic(load_environment(root, env_name), topic, name, sample)
    else:
        origin = drafts.from_subject(load_environment(root, env_name), subject or "")
    drafted = drafts.draft(root, name, origin, owner=owner, partitioned=partitioned)
    if as_json:
        return print_json(asdict(drafted))
    lines = [f"wrote {file}" for file in drafted.files]
    lines += [f"\npartitioned: {drafted.partitioned}", f"personal: {', '.join(drafted.personal) or 'none'}"]
    click.echo("\n".join(lines))
    for note in drafted.notes:
        click.echo(f"note: {printable(note)}")
    click.echo("\nThese are guesses. Read the contract, and then run `headrace check`.")
