"""`up`, `down` and `env`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from headrace.cli.options import print_json, standard_options
from headrace.errors import ConfigError

if TYPE_CHECKING:
    from headrace.local.stack import Stack
    from headrace.settings import Environment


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
    from headrace.settings import load_environment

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
    from headrace.settings import without_secrets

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
