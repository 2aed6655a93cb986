"""The demo: the example workspace, told from start to end."""

import signal
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from headrace.cli.options import json_option, print_json
from headrace.cli.quarantine_output import print_quarantine
from headrace.cli.reports import print_status


@click.command()
@click.option("--no-wait", is_flag=True, help="Stop everything and exit at the end.")
@json_option
def demo(no_wait: bool, as_json: bool) -> None:
    """Start everything in a scratch folder, and show where good, bad and repeated orders go."""
    from contextlib import nullcontext, redirect_stdout

    from headrace.example.files import write_workspace
    from headrace.example.partner import serve_partner
    from headrace.local.stack import Stack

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
                _heading("Starting Kafka, Redis and a schema registry")
                story = _Story(root, stack.up())
                books = story.tell(partner.faults)
            if as_json:
                print_json(books)
            if not no_wait:
                story.linger()
        finally:
            stack.down()


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True, fg="cyan")


class _Story:
    def __init__(self, root: Path, env: Any) -> None:
        from headrace.client.catalog import Catalog
        from headrace.client.workspace import Workspace
        from headrace.cluster import Cluster

        self._workspace, self._env, self._catalog = Workspace(root), env, Catalog(Cluster(env))
        self._orders = self._workspace.stream("orders")

    def tell(self, faults: Mapping[str, int]) -> dict[str, Any]:
        from headrace.ops.overview import overview

        self._apply()
        self._produce()
        self._fetch(faults)
        self._drain()
        self._follow_the_records()
        self._match()
        _heading("The books: received + replayed = accepted + quarantined + duplicates")
        print_status(books := overview(self._workspace, self._catalog))
        return books

    def linger(self) -> None:
        from headrace.cli.streams import prepare_process
        from headrace.ops.run import run

        click.echo(f"\nThe gate is running. In another terminal:\n  cd {self._workspace.root}", err=True)
        click.echo("  headrace publish orders samples/orders.csv\n  headrace status", err=True)
        click.echo("Ctrl-C stops everything and removes that folder.", err=True)
        run(self._workspace, self._env, prepare_process())

    def _apply(self) -> None:
        from headrace.ops.apply import apply

        _heading("Applying the workspace")
        for applied in apply(self._workspace, self._env).values():
            for change in applied.changes:
                click.echo(f"  {change}")

    def _produce(self) -> None:
        from headrace.example.shop import send_orders

        _heading("A shop sends orders with a stock Avro producer, and not all of them are good")
        for kind, count in send_orders(self._orders, self._catalog).items():
            click.echo(f"  {count:>5,} {kind}")

    def _fetch(self, faults: Mapping[str, int]) -> None:
        from headrace.ops.connectors import connector_statuses
        from headrace.ops.run import run

        _heading("A connector reads more orders from a partner's API, which misbehaves")
        run(self._workspace, self._env, threading.Event(), drain=True, only=["connectors"])
        for kind, count in faults.items():
            click.echo(f"  {count:>5,} {kind}")
        orders = connector_statuses(self._workspace, self._catalog)["partner"]["items"]
        click.echo(f"  {orders:>5,} orders arrived, each once")

    def _drain(self) -> None:
        from headrace.ops.run import run

        _heading("The gate judges each one, in Kafka transactions")
        run(self._workspace, self._env, threading.Event(), drain=True, only=["gate"])

    def _follow_the_records(self) -> None:
        import json

        from headrace.client.tail import tail
        from headrace.ops.quarantine import Quarantine
        from headrace.ops.quarantine.listing import list_quarantine

        _heading("The good ones are on orders.validated, each once, with a geohash cell")
        for record in tail(self._orders, self._catalog, 2):
            click.echo(f"  {json.dumps(record['value'])}\n    {json.dumps(record['headers'])}")
        _heading("The bad ones are on orders.quarantine, whole, with their reasons")
        print_quarantine(list_quarantine(Quarantine(self._workspace, self._catalog, "orders")))

    def _match(self) -> None:
        from headrace.client.nearby import nearby
        from headrace.example.shop import send_drivers
        from headrace.ops.joins import join_status
        from headrace.ops.run import run

        _heading("Drivers report where they are, and a join pairs each order with those within 500 m")
        drivers = self._workspace.stream("drivers")
        click.echo(f"  {send_drivers(drivers, self._catalog):>5,} drivers")
        run(self._workspace, self._env, threading.Event(), drain=True, only=["gate", "joins"])
        click.echo(f"  {join_status(self._catalog, 'pickups')['matches']:>5,} pairs on pickups.matches")
        for found in nearby(drivers, self._catalog, 52.52, 13.405, 5_000, limit=3):
            click.echo(
                f"  {found['distance_m']:>5,.0f} m from the city centre: {found['value']['driver_id']}"
            )
