"""What the demo tells: the example workspace, from the first order to books that balance."""

import json
import logging
import os
import shlex
import shutil
import sys
import textwrap
import threading
from collections.abc import Mapping
from pathlib import Path

import click

from headrace.cli.change_story import ChangeStory
from headrace.cli.quarantine_output import print_quarantine, print_rehearsal
from headrace.cli.reports import print_status
from headrace.cli.streams import prepare_process
from headrace.client.catalog import Catalog
from headrace.client.nearby import nearby
from headrace.client.tail import tail
from headrace.client.workspace import Workspace
from headrace.cluster import Cluster
from headrace.example import shop
from headrace.ops.apply import apply
from headrace.ops.connectors import connector_statuses
from headrace.ops.console.doors import Doors
from headrace.ops.joins import join_status
from headrace.ops.monitor.alerts import wording
from headrace.ops.monitor.watch import judge_once
from headrace.ops.overview import Overview, overview
from headrace.ops.quarantine import Quarantine
from headrace.ops.quarantine.listing import list_quarantine
from headrace.ops.quarantine.repairs import Assignments
from headrace.ops.quarantine.replay import rehearse_replay, replay_records
from headrace.ops.quarantine.selection import Chooser, Selection
from headrace.ops.run import run
from headrace.ops.status import status
from headrace.settings import Environment

_REPAIR = "currency=upper(currency)"
_FAREWELL = """
The gate is running, and the shop goes on sending a few orders. In another terminal:
  cd {root}
  {headrace} status
  {headrace} pause orders --reason "Trying the brake" --key keys/alice
Ctrl-C stops everything and removes that folder.
"""


def heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True, fg="cyan")


class Story:
    def __init__(self, root: Path, env: Environment) -> None:
        self._workspace, self._env, self._catalog = Workspace(root), env, Catalog(Cluster(env))
        self._orders = self._workspace.stream("orders")

    def tell(self, faults: Mapping[str, int]) -> Overview:
        """`faults` counts how the partner's API misbehaves, as it does so."""
        self._apply()
        self._produce()
        self._fetch(faults)
        self._follow_the_records()
        self._break_a_producer()
        self._repair()
        self._match()
        self._env = ChangeStory(self._workspace, self._env, heading).tell()
        self._drain("joins")
        heading("The books: received + replayed = accepted + quarantined + duplicates")
        judge_once(self._workspace, self._env)
        print_status(books := overview(self._workspace, self._catalog))
        return books

    def linger(self) -> None:
        """Until Ctrl-C. Orders go on coming, so that the console has something to show."""
        program = "headrace" if shutil.which("headrace") else shlex.quote(os.path.abspath(sys.argv[0]))
        click.echo(_FAREWELL.format(root=self._workspace.root, headrace=program), err=True)
        doors = Doors(announce=lambda link: click.secho(f"Open the console: {link}", bold=True, err=True))
        stop = prepare_process()
        logging.getLogger("headrace").setLevel(logging.WARNING)
        trade = threading.Thread(target=shop.trade, args=(self._orders, self._catalog, stop), name="the shop")
        trade.start()
        try:
            run(self._workspace, self._env, stop, doors=doors)
        finally:
            stop.set()
            trade.join()

    def _apply(self) -> None:
        heading("Applying the workspace")
        for name, applied in apply(self._workspace, self._env).items():
            _count(len(applied.changes), f"changes for {name}")

    def _produce(self) -> None:
        heading("A shop sends orders with a stock Avro producer, and not all of them are good")
        for kind, count in shop.send_orders(self._orders, self._catalog).items():
            _count(count, kind)

    def _fetch(self, faults: Mapping[str, int]) -> None:
        heading("A connector reads more orders from a partner's API, which misbehaves")
        self._drain("connectors", "gate")
        for kind, count in faults.items():
            _count(count, kind)
        _count(
            connector_statuses(self._workspace, self._catalog)["partner"]["items"],
            "orders arrived, each once",
        )

    def _follow_the_records(self) -> None:
        heading("The good ones are on orders.validated, each once, with a geohash cell")
        for record in tail(self._orders, self._catalog, 2):
            click.echo(f"  {json.dumps(record['value'])}\n    {json.dumps(record['headers'])}")

    def _break_a_producer(self) -> None:
        heading("The shop ships a build that writes `eur` in new orders, and the monitor alerts the owner")
        _count(shop.send_from_broken_build(self._orders, self._catalog), "orders, each created and then paid")
        self._drain("gate")
        for alert in judge_once(self._workspace, self._env)["orders"].alerts:
            click.secho(textwrap.indent(wording("orders", alert), "  "), fg="red")
        heading("The bad ones are on orders.quarantine, whole, with their reasons")
        print_quarantine(list_quarantine(self._quarantine()))

    def _repair(self) -> None:
        heading(f"An operator tries `quarantine replay orders --all --set '{_REPAIR}'`, and then does it")
        chooser = Chooser(self._quarantine(), Selection())
        print_rehearsal(rehearse_replay(chooser, Assignments([_REPAIR], chooser)), as_json=False)
        before = status(self._catalog, "orders")["accepted"]
        replay_records(chooser, Assignments([_REPAIR], chooser), reason="build 1.1 wrote `eur`")
        self._drain("gate")
        _count(
            status(self._catalog, "orders")["accepted"] - before, "recovered, each payment after its order"
        )

    def _match(self) -> None:
        heading("Drivers report where they are, and a join pairs each order with those within 500 m")
        drivers = self._workspace.stream("drivers")
        _count(shop.send_drivers(drivers, self._catalog), "drivers")
        self._drain("gate", "joins")
        _count(join_status(self._catalog, "pickups")["matches"], "pairs on pickups.matches")
        for found in nearby(drivers, self._catalog, 52.52, 13.405, 5_000, limit=3):
            _count(round(found["distance_m"]), f"m from the city centre: {found['value']['driver_id']}")

    def _quarantine(self) -> Quarantine:
        return Quarantine(self._workspace, self._catalog, "orders")

    def _drain(self, *parts: str) -> None:
        run(self._workspace, self._env, threading.Event(), drain=True, only=parts)


def _count(number: int, what: str) -> None:
    click.echo(f"  {number:>5,} {what}")
