"""Setting streams up and running them.

The brake for an incident.

Answering the monitor.
"""

from dataclasses import asdict
from typing import Any

import click

from headrace.cli.options import (
    key_option,
    open_catalog,
    open_log,
    open_running,
    open_workspace,
    standard_options,
)
from headrace.cli.output import print_json, printable


@click.command()
@click.argument("names", nargs=-1, metavar="[STREAM]...")
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
@click.option("--approved", "running", is_flag=True, help="Take the approved files, and not the folder's.")
@standard_options
def apply(names: tuple[str, ...], dry_run: bool, running: bool, env_name: str, as_json: bool) -> None:
    """Create topics and register schemas. Safe to repeat."""
    from headrace.ops.apply.workspace import apply

    if running:
        open_log(env_name).governed()
    workspace = open_running(env_name, *names) if running else open_workspace(*names)
    report = apply(workspace, open_catalog(env_name).cluster.env, names, dry_run=dry_run)
    if as_json:
        return print_json(
            {"dry_run": dry_run, "streams": {name: asdict(one) for name, one in report.items()}}
        )
    for name, applied in report.items():
        for change in applied.changes:
            click.echo(f"{name}: {'would ' if dry_run else ''}{change}")
        if not applied.changes:
            click.echo(f"{name}: up to date")
        if applied.personal is not None:
            click.echo(f"{name}: personal fields: {', '.join(applied.personal) or 'none'}")
        for note in applied.notes:
            click.echo(f"{name}: note: {note}")


@click.command()
@click.argument("name", metavar="STREAM")
@click.argument("to", metavar="earliest|latest|TIME|OFFSET|past-gap")
@click.option("--partition", type=click.IntRange(0), help="Move this raw partition alone.")
@click.option("--reason", default="", help="Why; kept with the move.")
@key_option(required=False)
@standard_options
def seek(
    name: str, to: str, partition: int | None, reason: str, signer: Any, env_name: str, as_json: bool
) -> None:
    """Move where a stream reads its raw topic, and record the move.

    Records that are skipped get no outcome. Records that are read again are received and judged again,
    but for those that were erased from quarantine.
    """
    from headrace.catalog.manifest import OLDEST
    from headrace.ops.quarantine.unlisted_erasures import prepare_seek
    from headrace.ops.seek import seek

    workspace, catalog = open_running(env_name, name), open_catalog(env_name)
    prepare_seek(workspace, catalog, name, to)
    move = seek(catalog, name, to, partition=partition, reason=reason, signer=signer)
    places = {f"{topic}:{number}": "earliest" if at == OLDEST else at for topic, number, at in move.places}
    if as_json:
        return print_json({"stream": name, "by": move.by, "reason": move.reason, "offsets": places})
    for where, offset in places.items():
        click.echo(f"{where} reads on from {offset}")


_name = click.argument("name", metavar="STREAM")
_reason = click.option("--reason", required=True, help="Why; kept in the audit.")


@click.command()
@_name
@_reason
@key_option(required=False)
@standard_options
def pause(name: str, reason: str, signer: Any, env_name: str, as_json: bool) -> None:
    """Stop judging a stream's records, on every worker, until `resume`. Producers can go on writing."""
    from headrace.governance.actions import set_paused

    open_running(env_name, name)
    catalog = open_catalog(env_name)
    changed = set_paused(catalog, name, True, reason, signer)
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
    from headrace.governance.actions import set_paused

    open_running(env_name, name)
    changed = set_paused(open_catalog(env_name), name, False, reason, signer)
    if as_json:
        return print_json({"stream": name, "paused": False, "changed": changed})
    click.echo(f"{name} goes on." if changed else f"{name} was not paused.")


@click.command()
@click.argument("name", metavar="STREAM")
@click.argument("which", metavar="[BREACH|RULE]", required=False)
@standard_options
def ack(name: str, which: str | None, env_name: str, as_json: bool) -> None:
    """Acknowledge a stream's open breaches, or one of them."""
    import msgspec

    from headrace.catalog.monitor import acknowledge

    open_running(env_name, name)
    acks = acknowledge(open_catalog(env_name), name, which)
    if as_json:
        return print_json({"stream": name, "acknowledged": msgspec.to_builtins(acks)})
    for one in acks:
        click.echo(
            printable(f"{one.rule} ({one.breach}): acknowledged by {one.by} after {one.seconds:,.0f} s")
        )
