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
