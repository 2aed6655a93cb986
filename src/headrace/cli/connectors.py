"""Trying, watching and steering connectors."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from headrace.cli.options import (
    key_option,
    open_catalog,
    open_display,
    open_log,
    open_running,
    open_workspace,
    reveal_options,
    standard_options,
)
from headrace.cli.output import print_json, print_table, printable
from headrace.cli.status import print_connectors

if TYPE_CHECKING:
    from headrace.connectors.runtime.handle import ConnectorHandle

_name = click.argument("name", metavar="CONNECTOR")


@click.group()
def connector() -> None:
    """Try, watch and steer the connectors that read APIs."""


@connector.command()
@_name
@click.option("-n", "count", type=click.IntRange(0), default=5, help="Show this many items.  [default: 5]")
@reveal_options
@standard_options
def test(name: str, count: int, reveal: bool, reason: str, env_name: str, as_json: bool) -> None:
    """Fetch a page and judge it by the contract. Writes nothing, and exits with 1 if an item is refused."""
    import msgspec

    from headrace.ops.connectors import try_connector

    trial = try_connector(
        open_workspace(),
        name,
        lambda stream: open_display(stream, env_name, "connector test", reveal, reason),
    )
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(trial)))
    else:
        for number, item in enumerate(trial["items"][:count], 1):
            click.echo(
                printable(f"{number}. {item['verdict']}: {msgspec.json.encode(item['value']).decode()}")
            )
        _print_trial(trial)
    sys.exit(any(item["violations"] for item in trial["items"]))


@connector.command()
@click.argument("names", nargs=-1, metavar="[CONNECTOR]...")
@standard_options
def status(names: tuple[str, ...], env_name: str, as_json: bool) -> None:
    """Show how far each connector has come, what it guarantees, and its gaps."""
    from headrace.connectors.config.files import connector_file
    from headrace.connectors.runtime.handle import connector_statuses

    workspace = open_running(env_name)
    for name in names:
        connector_file(workspace, name)
    every = connector_statuses(workspace, open_catalog(env_name))
    connectors = {name: every[name] for name in names or every}
    if as_json:
        return print_json({"connectors": connectors})
    if not connectors:
        return click.echo("There are no connectors/*.yaml.")
    print_connectors(connectors)
    for name, one in connectors.items():
        if "promise" in one:
            click.echo(f"{name} is {one['guarantee']}: {one['promise']}")
            for gap in one["gaps"]:
                click.echo(printable(f"{name} has a gap from {gap['time']}: {gap['reason']}"))


@connector.command()
@_name
@click.option("--reason", default="", help="Why; kept in the audit of a governed environment.")
@key_option(required=False)
@standard_options
def reset(name: str, reason: str, signer: Any, env_name: str, as_json: bool) -> None:
    """Forget the cursor, so that every item is sent again. Safe while a worker runs."""
    from headrace.connectors.runtime.handle import reset_connector

    reset_connector(_steered(name, "connector.reset", reason, signer, env_name))
    if as_json:
        return print_json({"connector": name, "reset": True})
    click.echo(f"{name} starts again from the beginning")


@connector.command()
@_name
@click.option("--reason", default="skipped", help="Why; kept with the gap.")
@click.option("--to", metavar="TOKEN", help="Go on from this token, link, offset or page.")
@click.option("--rest", is_flag=True, help="Leave out the rest of the pass.")
@key_option(required=False)
@standard_options
def skip(
    name: str, reason: str, to: str | None, rest: bool, signer: Any, env_name: str, as_json: bool
) -> None:
    """Leave out the next page, or the items that are too big, and record a gap. Safe while a worker runs."""
    from headrace.connectors.runtime.handle import skip_connector_page

    if rest and to is not None:
        raise click.UsageError("give either --to or --rest")
    handle = _steered(name, "connector.skip", reason, signer, env_name)
    paging = handle.connector.paging
    is_text = paging is not None and paging.style in ("token", "next_url", "link_header")
    skip_connector_page(handle, reason, to=to if to is None or is_text else _json_or_text(to), rest=rest)
    if as_json:
        return print_json({"connector": name, "skipped": True})
    click.echo(f"{name} skips that; `headrace connector status {name}` lists its gaps")


def _steered(
    name: str, action: Literal["connector.skip", "connector.reset"], reason: str, signer: Any, env_name: str
) -> "ConnectorHandle":
    from headrace.connectors.runtime.handle import open_connector
    from headrace.contracts.workspace import Workspace
    from headrace.governance.actions import authorise
    from headrace.governance.files import require_trusted_policy

    handle = open_connector(open_running(env_name), open_catalog(env_name), name)
    require_trusted_policy(open_log(env_name), Workspace(Path.cwd()))
    authorise(handle.catalog.cluster, signer, action, handle.connector.stream, reason, connector=name)
    return handle


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _print_trial(trial: Mapping[str, Any]) -> None:
    items = trial["items"]
    faults = [
        (number, kind, one["rule"], one["field"], one["message"])
        for number, item in enumerate(items, 1)
        for kind, key in (("quarantined", "violations"), ("warning", "warnings"))
        for one in item[key]
    ]
    if faults:
        print_table(("item", "verdict", "rule", "field", "message"), faults)
    if unknown := sorted({path for item in items for path in item["unknown"]}):
        click.echo(printable(f"Not in the schema: {', '.join(unknown)}"))
    refused = sum(bool(item["violations"]) for item in items)
    click.echo(
        f"{len(items):,} items for {trial['stream']}: {len(items) - refused:,} would be accepted and "
        f"{refused:,} quarantined. {'More pages follow' if trial['more'] else 'No page follows'}."
    )
    click.echo(f"{trial['guarantee']}: {trial['promise']}")
    for note in trial["notes"]:
        click.echo(printable(f"note: {note}"))
