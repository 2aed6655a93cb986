"""The demo's last act: a rule that is too strict is approved, fails in canary, and undoes itself."""

import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import click

from headrace.client.audit_log import AuditLog
from headrace.client.catalog import Catalog
from headrace.client.workspace import Workspace
from headrace.cluster import Cluster
from headrace.errors import Refused
from headrace.example import shop
from headrace.governance.policy import FILE
from headrace.governance.signatures import Signer
from headrace.ops.change.deciding import approve
from headrace.ops.change.founding import init
from headrace.ops.change.proposing import propose
from headrace.ops.quarantine import depth
from headrace.ops.rollout.executing import execute
from headrace.ops.run import run
from headrace.settings import Environment

_LOOSE, _STRICT = "{minimum: 0}", "{minimum: 4000}"
_FIRST_ORDER, _AT_ONCE = 100_001, 100


class ChangeStory:
    def __init__(self, workspace: Workspace, env: Environment, heading: Callable[[str], None]) -> None:
        self._workspace, self._env, self._heading = workspace, env, heading
        self._log, self._orders = AuditLog(Cluster(env)), workspace.stream("orders")
        self._catalog = Catalog(self._log.cluster)
        (keys := workspace.root / "keys").mkdir()
        self._alice, self._bob = (Signer.generate(keys / name) for name in ("alice", "bob"))

    def tell(self) -> Environment:
        """Gives the environment, which is governed and pinned from here on."""
        self._govern()
        held = depth(self._catalog, "orders").open
        with self._trading() as sent:
            self._approve(id := self._propose())
            self._heading("It runs on one partition first, while the shop goes on sending good orders")
            _say(f"{id} is {execute(self._log, id, self._bob, _say)}")
        run(self._workspace, self._env, threading.Event(), drain=True, only=["gate"])
        left = depth(self._catalog, "orders").open - held
        _say(f"{sum(sent):,} good events came meanwhile, and {left:,} of them are left in quarantine")
        return self._env

    def _govern(self) -> None:
        self._heading("Alice and Bob put the environment under change control, with their SSH keys")
        people = {"alice": self._alice, "bob": self._bob}
        lines = [f"  {name}: {{key: {one.key}, roles: [steward]}}" for name, one in people.items()]
        (policy := self._workspace.root / FILE).parent.mkdir(exist_ok=True)
        policy.write_text("\n".join(["people:", *lines, "rules:", "  - {role: steward, approvals: 1}", ""]))
        pin = init(self._workspace, self._log, self._alice)
        with (self._workspace.root / "headrace.toml").open("a") as settings:
            settings.write(f'[env.{self._env.name}]\npin = "{pin}"\n')
        self._env = replace(self._env, pin=pin)

    def _propose(self) -> str:
        contract = self._workspace.root / self._orders.pipeline.contract
        contract.write_text((running := contract.read_text()).replace(_LOOSE, _STRICT))
        id = propose(self._workspace, self._log, self._alice, reason="Surely no order is under 40 euros")
        contract.write_text(running)
        _say(f"alice proposes {_STRICT} for total_amount, which is too strict")
        return id

    def _approve(self, id: str) -> None:
        try:
            approve(self._log, id, self._alice)
        except Refused as refusal:
            _say(click.style(str(refusal), fg="red"))
        approve(self._log, id, self._bob)
        _say("bob approves it")

    @contextmanager
    def _trading(self) -> Iterator[list[int]]:
        """A worker runs and orders come in. The list counts their events."""
        stop, sent = threading.Event(), list[int]()

        def send() -> None:
            for first in itertools.count(_FIRST_ORDER, _AT_ONCE):
                if stop.wait(0.5):
                    return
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


def _say(text: str) -> None:
    click.echo(f"  {text}")
