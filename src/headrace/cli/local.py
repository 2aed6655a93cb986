"""`up`, `down` and `env`.

First steps.

The demo, on a stack of its own in a scratch folder.
"""

import logging
import signal
import sys
import tempfile
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import click

from headrace.cli.options import json_option, standard_options
from headrace.cli.output import print_json
from headrace.core.errors import ConfigError

if TYPE_CHECKING:
    from headrace.config.settings import Environment
    from headrace.local.stack import Stack


@click.command()
@standard_options
def up(env_name: str, as_json: bool) -> None:
    """Start the workspace's local Kafka, registry and Redis."""
    stack = _local_stack(env_name)
    if not as_json:
        click.echo("Starting Kafka, the registry and Redis", err=True)
    _show(stack.up(), as_json)


@click.command()
@standard_options
def down(env_name: str, as_json: bool) -> None:
    """Stop the local stack, and keep its data."""
    _local_stack(env_name).down()
    if as_json:
        print_json({"up": False})
    else:
        click.echo("The local stack is down. Any data stays in .headrace/.")


@click.command()
@standard_options
def env(env_name: str, as_json: bool) -> None:
    """Print where Kafka, the registry and Redis are."""
    from headrace.config.settings import load_environment

    _show(load_environment(Path.cwd(), env_name), as_json)


def _local_stack(env_name: str) -> "Stack":
    if env_name != "local":
        raise ConfigError(
            f"`up` and `down` are for the local stack, and Headrace does not run the services of {env_name}; "
            "leave out --env and HEADRACE_ENV, or pass --env local"
        )
    from headrace.local.stack import Stack

    return Stack(Path.cwd())


def _show(environment: "Environment", as_json: bool) -> None:
    from headrace.config.settings import without_secrets

    shown = {
        "name": environment.name,
        "bootstrap": environment.bootstrap,
        "registry": environment.registry.url,
        "redis": environment.redis and without_secrets(environment.redis),
        "prefix": environment.prefix,
    }
    if as_json:
        print_json(shown)
    else:
        click.echo("\n".join(f"{name:<10} {value}" for name, value in shown.items() if value))


@click.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@json_option
def init(directory: Path, as_json: bool) -> None:
    """Write a small workspace: a stream of orders, and a file to publish."""
    import shlex

    from headrace.demo.files import write_workspace

    files = write_workspace(directory)
    if as_json:
        return print_json({"directory": str(directory), "files": files})
    for file in files:
        click.echo(f"wrote {directory / file}")
    steps = [f"cd {shlex.quote(str(directory))}", "headrace up", "headrace apply"]
    steps += ["headrace publish orders samples/orders.csv", "headrace run --drain"]
    click.echo("\nNext:\n  " + "\n  ".join(steps))


@click.command()
@click.option("--no-wait", is_flag=True, help="Stop everything and exit at the end.")
@json_option
def demo(no_wait: bool, as_json: bool) -> None:
    """Start everything in a scratch folder, and show where good, bad and repeated orders go."""
    from headrace.cli.demo_tour import DemoTour, heading
    from headrace.demo.files import write_workspace
    from headrace.demo.partner import serve_partner
    from headrace.local.stack import Stack

    # The story says in its own words what the log would.
    logging.getLogger("headrace").addHandler(logging.NullHandler())
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="headrace-demo-") as directory,
        serve_partner(root := Path(directory)) as partner,
    ):
        write_workspace(root)
        stack = Stack(root)
        try:
            with redirect_stdout(sys.stderr) if as_json else nullcontext():
                heading("Starting Kafka, Redis and a schema registry")
                story = DemoTour(root, stack.up())
                books = story.tell(partner.faults)
            if as_json:
                print_json(books)
            if not no_wait:
                story.linger()
            else:
                click.echo("\nWithout --no-wait, the demo goes on to serve the console.", err=True)
        finally:
            stack.down()
