"""Answering the monitor."""

import click

from headrace.cli.context import open_catalog, open_running
from headrace.cli.options import print_json, standard_options
from headrace.cli.tables import printable


@click.command()
@click.argument("name", metavar="STREAM")
@click.argument("which", metavar="[BREACH|RULE]", required=False)
@standard_options
def ack(name: str, which: str | None, env_name: str, as_json: bool) -> None:
    """Acknowledge a stream's open breaches, or one of them."""
    import msgspec

    from headrace.ops.monitor.acks import acknowledge

    open_running(env_name, name)
    acks = acknowledge(open_catalog(env_name), name, which)
    if as_json:
        return print_json({"stream": name, "acknowledged": msgspec.to_builtins(acks)})
    for one in acks:
        click.echo(
            printable(f"{one.rule} ({one.breach}): acknowledged by {one.by} after {one.seconds:,.0f} s")
        )
