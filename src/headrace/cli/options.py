"""The options that every command takes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click


def _remember_json(ctx: click.Context, _: click.Parameter, value: bool) -> bool:
    ctx.meta["json"] = value
    return value


json_option = click.option("--json", "as_json", is_flag=True, callback=_remember_json, help="Print JSON.")
env_option = click.option(
    "--env",
    "env_name",
    metavar="NAME",
    default="local",
    envvar="HEADRACE_ENV",
    help="An environment of headrace.toml. The default is the local stack.",
)
version_option = click.option(
    "--version",
    type=int,
    metavar="MAJOR",
    help="Of two versions at once, this one. The default is the newer.",
)


def standard_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `--env` and `--json`, which arrive as `env_name` and `as_json`."""
    return env_option(json_option(command))


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def reveal_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `--reveal` and `--reason`, which arrive as `reveal` and `reason`."""
    flag = click.option("--reveal", is_flag=True, help="Show personal data. This is recorded in the audit.")
    return flag(click.option("--reason", default="", help="Why you need to see it.")(command))


def key_option(*, required: bool = True) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Adds `--key`, which arrives as `signer`."""

    def signer(ctx: click.Context, _: click.Parameter, file: Path | None) -> object:
        from headrace.governance.signatures import Signer

        return file and Signer(file)

    return click.option(
        "--key",
        "signer",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        required=required,
        envvar="HEADRACE_KEY",
        callback=signer,
        help="Your SSH key: the private file, or the public one if an agent holds it.",
    )


def file_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options of FileOptions, which arrive under its names."""
    options = [
        click.option(
            "--format", metavar="csv|json|jsonl", help="Where the file's name and start do not say."
        ),
        click.option("--separator", metavar="CHAR", help="One character, or `tab`."),
        click.option("--encoding", metavar="NAME", help="Such as cp1252 or utf-16. The default is UTF-8."),
        click.option("--dates", metavar="dmy|mdy|ymd|serial", help="How to read dates such as 01/02/2024."),
        click.option("--decimal", metavar=".|,", help="The decimal mark in numbers such as 1.234."),
        click.option("--items", metavar="PATH", help="Where the list of records is in a JSON document."),
    ]
    for option in reversed(options):
        command = option(command)
    return command
