"""The check that a pull request must pass.

Starting a contract.
"""

import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from headrace.cli.options import file_options, json_option, standard_options
from headrace.cli.output import print_json, print_table, printable
from headrace.core.errors import ConfigError

if TYPE_CHECKING:
    from headrace.ops.check import CheckReport

_COLOURS = {"error": "red", "warning": "yellow", "note": None}


@click.command()
@click.argument("directory", default=".", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--base", metavar="REF_OR_DIR", help="A git ref or a folder to judge the change against.")
@click.option("--env", "env_name", metavar="NAME", help="Also ask this environment's registry and Kafka.")
@click.option(
    "--sample",
    default=0,
    type=click.IntRange(0, 100_000),
    metavar="N",
    help="Try each stream's last N records.",
)
@click.option("--format", "form", default="text", type=click.Choice(["text", "json", "junit", "github"]))
@click.option(
    "--junit", "junit_file", type=click.Path(dir_okay=False, path_type=Path), help="Also write JUnit XML."
)
@json_option
def check(
    directory: Path,
    base: str | None,
    env_name: str | None,
    sample: int,
    form: str,
    junit_file: Path | None,
    as_json: bool,
) -> None:
    """Lint the workspace, run its fixtures, and judge the change against a base.

    It needs no service unless --env or --sample is given. Any error exits with 1.
    """
    from headrace.config.settings import load_environment
    from headrace.contracts.workspace import Workspace
    from headrace.ops import check as checks
    from headrace.ops.check import workspace
    from headrace.ops.check.report import annotations, junit

    root = directory.resolve()
    env_name = env_name or (os.environ.get("HEADRACE_ENV") or "local" if sample else None)
    env = load_environment(root, env_name) if env_name else None
    report = checks.check(Workspace(root), base, env=env, sample=sample)
    if as_json or form == "json":
        print_json(report.as_json())
    elif form == "junit":
        click.echo(junit(report))
    elif form == "github":
        if (folder := workspace.folder_in_repository(root)) is None:
            folder = Path(os.path.relpath(root, os.environ.get("GITHUB_WORKSPACE") or ".")).as_posix()
        click.echo("\n".join([*annotations(report, folder), _summary(report)]))
    else:
        _print(report, directory)
    if junit_file:
        _write(junit_file, junit(report))
    sys.exit(0 if report.ok else 1)


def _print(report: "CheckReport", directory: Path) -> None:
    for one in report.findings:
        severity = click.style(one.severity, fg=_COLOURS[one.severity])
        click.echo(f"{printable(directory / one.file)}:{one.line}: {severity}: {printable(one)}")
        if one.fix:
            click.echo(f"  fix: {printable(one.fix)}")
    for name, fields in report.personal.items():
        click.echo(printable(f"{name}: personal fields: {', '.join(fields) or 'none'}"))
    if report.changes:
        click.echo()
        rows = [(f"{one.kind} {one.name}", one.change, one.risk) for one in report.changes]
        print_table(["Against the base", "Change", "Risk"], rows)
    for name, impact in report.impact.items():
        click.echo(
            f"\n{printable(name)}: of {impact.sampled:,} recent records, "
            f"{impact.more:,} more and {impact.fewer:,} fewer would be quarantined"
        )
        if impact.rules:
            print_table(
                ["Rule", "Field", "More", "Fewer"], [(r.rule, r.field, r.more, r.fewer) for r in impact.rules]
            )
    click.echo(("\n" if report.findings or report.impact else "") + _summary(report))


def _summary(report: "CheckReport") -> str:
    counts = {
        "file": len(report.files),
        "fixture": report.fixtures,
        "error": report.count("error"),
        "warning": report.count("warning"),
    }
    told = [f"{count:,} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items()]
    return f"{'Passed' if report.ok else 'Failed'}: {', '.join(told)}."


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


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
@click.option("--header", is_flag=True, help="A table of text alone does start with its columns' names.")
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
    header: bool,
    env_name: str,
    as_json: bool,
    **options: str | None,
) -> None:
    """Write a first contract, schema and pipeline from an .avsc, CSV or JSON file, a subject or a topic.

    Overwrites nothing.
    """
    from headrace.config.settings import load_environment
    from headrace.ops import draft as drafts
    from headrace.ops.publish import FileOptions

    root = Path.cwd()
    if sum(source is not None for source in (file, subject, topic)) != 1:
        raise click.UsageError("give one source: a FILE, --subject or --topic")
    if file:
        origin = drafts.from_file(file, name, FileOptions(**options), header=header)
    elif topic:
        origin = drafts.from_topic(load_environment(root, env_name), topic, name, sample)
    else:
        origin = drafts.from_subject(load_environment(root, env_name), subject or "")
    drafted = drafts.draft(root, name, origin, owner=owner, partitioned=partitioned)
    if as_json:
        return print_json(asdict(drafted))
    lines = [f"wrote {file}" for file in drafted.files]
    lines += [f"\npartitioned: {drafted.partitioned}", f"personal: {', '.join(drafted.personal) or 'none'}"]
    field = f"{drafted.key_candidate}, if it" if drafted.key_candidate else "the field that"
    lines += [f"primary key: none, so repeats pass; put `primaryKey: true` on {field} identifies a record"]
    click.echo("\n".join(lines))
    for note in drafted.notes:
        click.echo(f"note: {printable(note)}")
    click.echo("\nThese are guesses. Read the contract, and then run `headrace check`.")
