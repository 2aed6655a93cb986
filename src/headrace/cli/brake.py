"""The brake for an incident."""

from typing import Any

import click

from headrace.cli.context import open_catalog, open_running
from headrace.cli.options import key_option, print_json, standard_options

_name = click.argument("name", metavar="STREAM")
_reason = click.option("--reason", required=True, help="Why; kept in the audit.")


@click.command()
@_name
@_reason
@key_option(required=False)
@standard_options
def pause(name: str, reason: str, signer: Any, env_name: str, as_json: bool) -> None:
    """Stop judging a stream's records, on every worker, until `resume`. Producers can go on writing."""
    from headrace.ops.change.exceptions import set_brake

    open_running(env_name, name)
    catalog = open_catalog(env_name)
    changed = set_brake(catalog, name, True, reason, signer)
    if as_json:
        return print_json({"stream": name, "paused": True, "changed": changed})
    click.echo(f"{name} is paused." if changed else f"{name} was paused already.")
    raw = catalog.get(name).topics.raw
    if (kept := int(catalog.cluster.config(raw)["retention.ms"])) >= 0:
        click.echo(
            f"{raw} keeps records for {kept / 3_600_000:,.4g} hours; resume before unread ones expire."
        )


@click.command()
@_name
@_reason
@key_option(required=False)
@standard_options
def resume(name: str, reason: str, signer: Any, env_name: str, as_json: bool) -> None:
    """Let a paused stream go on from where it stopped."""
    from headrace.ops.change.exceptions import set_brake

    open_running(env_name, name)
    changed = set_brake(open_catalog(env_name), name, False, reason, signer)
    if as_json:
        return print_json({"stream": name, "paused": False, "changed": changed})
    click.echo(f"{name} goes on." if changed else f"{name} was not paused.")
