"""Finding the console of a running worker, and the options of `run` that say where it listens."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from headrace.cli.context import open_workspace
from headrace.cli.options import print_json, standard_options
from headrace.errors import Unreachable


@click.command()
@click.option("--viewer", is_flag=True, help="Give a link that can look, and cannot act.")
@standard_options
def console(viewer: bool, env_name: str, as_json: bool) -> None:
    """Print a link to the console of each worker that runs in this folder."""
    from headrace.ops.console.tokens import Role, running_consoles

    open_workspace()
    role: Role = "viewer" if viewer else "operator"
    if not (notes := running_consoles(Path.cwd(), env_name)):
        raise Unreachable(f"no console runs here for {env_name}; `headrace run --only console` starts one")
    if as_json:
        found = [
            {"worker": one.worker, "url": one.url, "token": getattr(one.tokens, role), "link": one.link(role)}
            for one in notes
        ]
        return print_json({"role": role, "consoles": found})
    for note in notes:
        click.echo(note.link(role))


def web_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `--console` and `--metrics`, which arrive under those names."""
    for name, words in (
        ("metrics", "Serve /metrics, /healthz and /readyz there, with no token."),
        ("console", "Serve the console there. The default is 127.0.0.1:7420, or else a free port."),
    ):
        variable = f"HEADRACE_{name.upper()}"
        option = click.option(
            f"--{name}", metavar="HOST:PORT", envvar=variable, callback=_address, help=words
        )
        command = option(command)
    return command


def announce(link: str) -> None:
    """Only to a terminal: anything else may be a log that is shipped."""
    if sys.stderr.isatty():
        click.echo(f"Open the console: {link}", err=True)


def _address(ctx: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    from headrace.ops.console.doors import Address

    try:
        return Address.parse(text) if text else None
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
