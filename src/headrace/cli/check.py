"""The check that a pull request must pass."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from headrace.cli.options import json_option, print_json
from headrace.cli.tables import print_table, printable
from headrace.errors import ConfigError

if TYPE_CHECKING:
    from headrace.ops.check import Report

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
    from headrace.client.workspace import Workspace
    from headrace.ops import check as checks
    from headrace.ops.check import bases, formats
    from headrace.settings import load_environment

    root = directory.resolve()
    env_name = env_name or (os.environ.get("HEADRACE_ENV") or "local" if sample else None)
    env = load_environment(root, env_name) if env_name else None
    report = checks.check(Workspace(root), base, env=env, sample=sample)
    if as_json or form == "json":
        print_json(report.as_json())
    elif form == "junit":
        click.echo(formats.junit(report))
    elif form == "github":
        if (folder := bases.folder_in_repository(root)) is None:
            folder = Path(os.path.relpath(root, os.environ.get("GITHUB_WORKSPACE") or ".")).as_posix()
        click.echo("\n".join([*formats.annotations(report, folder), _summary(report)]))
    else:
        _print(report, directory)
    if junit_file:
        _write(junit_file, formats.junit(report))
    sys.exit(0 if report.ok else 1)


def _print(report: "Report", directory: Path) -> None:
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


def _summary(report: "Report") -> str:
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
