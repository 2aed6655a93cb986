"""What `headrace demo` does and prints: the example workspace, from the first order to a rollback."""

import json
import logging
import os
import shlex
import shutil
import sys
import textwrap
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import click

from headrace.catalog.catalog import Catalog
from headrace.catalog.quarantine import quarantine_depth
from headrace.cli.quarantine import print_dry_run, print_quarantine
from headrace.cli.status import print_status
from headrace.cli.worker import prepare_process
from headrace.client.nearby import nearby
from headrace.config.settings import Environment
from headrace.connectors.runtime.handle import connector_statuses
from headrace.contracts.workspace import Workspace
from headrace.core.errors import Refused
from headrace.demo import shop
from headrace.governance.actions import approve, init, propose
from headrace.governance.audit_log import AuditLog
from headrace.governance.executor import execute
from headrace.governance.policy import POLICY_FILE
from headrace.governance.signatures import Signer
from headrace.kafka.cluster import Cluster
from headrace.ops.apply.workspace import apply
from headrace.ops.console.access import WebConfig
from headrace.ops.monitor.alerts import alert_text
from headrace.ops.monitor.watch import judge_once
from headrace.ops.quarantine.listing import list_quarantine
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.quarantine.repair import Assignments
from headrace.ops.quarantine.replay import dry_run_replay, replay_records
from headrace.ops.quarantine.selection import RecordSelector, Selection
from headrace.ops.records import tail
from headrace.ops.risk import assess_risk
from headrace.ops.rollout import BACKEND
from headrace.ops.status import Overview, join_status, overview, status
from headrace.ops.worker.run import run

_LOOSE, _STRICT = "{minimum: 0}", "{minimum: 4000}"
_FIRST_ORDER, _AT_ONCE = 100_001, 100
_REPAIR = "currency=upper(currency)"
_FAREWELL = """
The gate is running, and the shop goes on sending a few orders. In another terminal:
  cd {root}
  {headrace} status
  {headrace} pause orders --reason "Trying a pause" --key keys/alice
Ctrl-C stops everything and removes that folder.
"""


def heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True, fg="cyan")


class DemoTour:
    def __init__(self, root: Path, env: Environment) -> None:
        self._workspace, self._env, self._catalog = Workspace(root), env, Catalog(Cluster(env))
        self._orders = self._workspace.stream("orders")

    def run(self, faults: Mapping[str, int]) -> Overview:
        """`faults` counts how the partner's API misbehaves, as it does so."""
        self._apply()
        self._produce()
        self._fetch(faults)
        self._follow_the_records()
        self._break_a_producer()
        self._repair()
        self._match()
        self._roll_out_a_bad_rule()
        self._drain("joins")
        heading("The books: received + replayed = accepted + quarantined + duplicates")
        judge_once(self._workspace, self._env)
        print_status(totals := overview(self._workspace, self._catalog))
        return totals

    def serve_console(self) -> None:
        """Until Ctrl-C. Orders go on coming, so that the console has something to show."""
        program = "headrace" if shutil.which("headrace") else shlex.quote(os.path.abspath(sys.argv[0]))
        click.echo(_FAREWELL.format(root=self._workspace.root, headrace=program), err=True)
        web_config = WebConfig(
            announce=lambda link: click.secho(f"Open the console: {link}", bold=True, err=True)
        )
        stop = prepare_process()
        logging.getLogger("headrace").setLevel(logging.WARNING)
        trade = threading.Thread(target=shop.trade, args=(self._orders, self._catalog, stop), name="the shop")
        trade.start()
        try:
            run(self._workspace, self._env, stop, web_config=web_config)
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
        partner = connector_statuses(self._workspace, self._catalog)["partner"]
        _count(partner["items"], "orders arrived, each once")

    def _follow_the_records(self) -> None:
        heading("The good ones are on orders.validated, each once, with a geohash cell")
        for record in tail(self._orders, self._catalog, 2):
            click.echo(f"  {json.dumps(record['value'])}\n    {json.dumps(record['headers'])}")

    def _break_a_producer(self) -> None:
        heading("The shop ships a build that writes `eur` in new orders, and the monitor alerts the owner")
        _count(shop.send_from_broken_build(self._orders, self._catalog), "orders, each created and then paid")
        self._drain("gate")
        for alert in judge_once(self._workspace, self._env)["orders"].alerts:
            click.secho(textwrap.indent(alert_text("orders", alert), "  "), fg="red")
        heading("The bad ones are on orders.quarantine, whole, with their reasons")
        print_quarantine(list_quarantine(self._quarantine()))

    def _repair(self) -> None:
        heading(f"An operator tries `quarantine replay orders --all --set '{_REPAIR}'`, and then does it")
        selector = RecordSelector(self._quarantine(), Selection())
        print_dry_run(dry_run_replay(selector, Assignments([_REPAIR], selector)))
        before = status(self._catalog, "orders")["accepted"]
        replay_records(selector, Assignments([_REPAIR], selector), reason="build 1.1 wrote `eur`")
        self._drain("gate")
        after = status(self._catalog, "orders")["accepted"]
        _count(after - before, "recovered, each payment after its order")

    def _match(self) -> None:
        heading("Drivers report where they are, and a join pairs each order with those within 500 m")
        drivers = self._workspace.stream("drivers")
        _count(shop.send_drivers(drivers, self._catalog), "drivers")
        self._drain("gate", "joins")
        _count(join_status(self._catalog, "pickups")["matches"], "pairs on pickups.matches")
        for found in nearby(drivers, self._catalog, 52.52, 13.405, 5_000, limit=3):
            _count(round(found["distance_m"]), f"m from the city centre: {found['value']['driver_id']}")

    def _roll_out_a_bad_rule(self) -> None:
        heading("Alice and Bob put the environment under change control, with their SSH keys")
        log, (alice, bob) = AuditLog(self._catalog.cluster), self._write_policy()
        self._env = replace(self._env, pin=init(self._workspace, log, alice, backend=BACKEND))
        with (self._workspace.root / "headrace.toml").open("a") as settings:
            settings.write(f'[env.{self._env.name}]\npin = "{self._env.pin}"\n')
        before = quarantine_depth(self._catalog, "orders").open
        with self._trading() as sent:
            contract = self._workspace.root / self._orders.pipeline.contract
            contract.write_text((running := contract.read_text()).replace(_LOOSE, _STRICT))
            reason = "Surely no order is under 40 euros"
            id = propose(self._workspace, log, alice, backend=BACKEND, reason=reason)
            contract.write_text(running)
            _say(f"alice proposes {_STRICT} for total_amount, which is too strict")
            try:
                approve(log, id, alice, assess=assess_risk)
            except Refused as refusal:
                _say(click.style(str(refusal), fg="red"))
            approve(log, id, bob, assess=assess_risk)
            _say("bob approves it")
            heading("It runs on one partition first, while the shop goes on sending good orders")
            _say(f"{id} is {execute(log, id, bob, _say, backend=BACKEND)}")
        self._drain("gate")
        left = quarantine_depth(self._catalog, "orders").open - before
        _say(f"{sum(sent):,} good events came meanwhile, and {left:,} of them are left in quarantine")

    def _write_policy(self) -> list[Signer]:
        (keys := self._workspace.root / "keys").mkdir()
        people = {name: Signer.generate(keys / name) for name in ("alice", "bob")}
        lines = [f"  {name}: {{key: {one.key}, roles: [steward]}}" for name, one in people.items()]
        (policy := self._workspace.root / POLICY_FILE).parent.mkdir(exist_ok=True)
        policy.write_text("\n".join(["people:", *lines, "rules:", "  - {role: steward, approvals: 1}", ""]))
        return list(people.values())

    @contextmanager
    def _trading(self) -> Iterator[list[int]]:
        """Runs a worker and sends orders. The list counts their events."""
        stop, sent = threading.Event(), list[int]()

        def send() -> None:
            while not stop.wait(0.5):
                first = _FIRST_ORDER + _AT_ONCE * len(sent)
                sent.append(
                    shop.send_paid_orders(self._orders, self._catalog, range(first, first + _AT_ONCE))
                )

        with ThreadPoolExecutor() as pool:
            jobs = pool.submit(run, self._workspace, self._env, stop, only=["gate"]), pool.submit(send)
            try:
                yield sent
            finally:
                stop.set()
        for job in jobs:
            job.result()

    def _quarantine(self) -> Quarantine:
        return Quarantine(self._workspace, self._catalog, "orders")

    def _drain(self, *parts: str) -> None:
        run(self._workspace, self._env, threading.Event(), drain=True, only=parts)


def _say(text: str) -> None:
    click.echo(f"  {text}")


def _count(number: int, what: str) -> None:
    _say(f"{number:>5,} {what}")
