"""Two changes of contract, made while the faults go on: one that must roll back, and one that must stay."""

import json
import logging
import shutil
import subprocess
from typing import Any, NamedTuple

from chaos.site import CommandFailed, Site
from chaos.waiting import Overdue, pause

log = logging.getLogger(__name__)

_CONTRACT = "contracts/orders.odcs.yaml"
_AUTHOR, _APPROVER = "author", "approver"
_ATTEMPTS = 3
# Faults make lag and stalls, which by default would fail a good change.
_RULES = """\
rules:
  - {role: steward, approvals: 1}
rollout: {minRecords: 400, differPercent: 2, maxLag: 1000000, stall: 2m, patience: 2m}
"""


class Change(NamedTuple):
    version: str
    old: str
    new: str
    #: The state that it must end in, and words of the reason. A stall is not the failure that is wanted.
    state: str
    reason: str


_TOO_STRICT = Change("1.1.0", "{minimum: 0}", "{minimum: 0, maximum: 5000}", "FAILED", "it alone refused")
_LOOSER = Change("1.2.0", "{maximum: 100}", "{maximum: 200}", "SUCCEEDED", "")


class Rollouts:
    def __init__(self, site: Site) -> None:
        #: How each one ended.
        self.ended: list[str] = []
        self.done = False
        self._site, self._keys = site, site.root.with_name("keys")

    def govern(self) -> None:
        root = self._site.root
        self._keys.mkdir()
        people = "".join(
            f"  {one}: {{key: {self._new_key(one)}, roles: [steward]}}\n" for one in (_AUTHOR, _APPROVER)
        )
        (root / "ops").mkdir()
        (root / "ops/policy.yaml").write_text(f"people:\n{people}{_RULES}")
        pin = self._site.insist("change", "init", *self._by(_AUTHOR))["pin"]
        with (root / "headrace.toml").open("a") as toml:
            toml.write(f'pin = "{pin}"\n')

    def roll(self, rest: float) -> None:
        for change in _TOO_STRICT, _LOOSER:
            pause(rest)
            if not any(self._attempt(change) for _ in range(_ATTEMPTS)):
                raise Overdue(f"the rollout of {change.version} never ended as {change.state}")
        self.done = True

    def _attempt(self, change: Change) -> bool:
        site, draft = self._site, self._site.root.with_name(f"draft-{len(self.ended)}")
        shutil.copytree(site.root, draft, ignore=shutil.ignore_patterns(".headrace"))
        text = (draft / _CONTRACT).read_text().replace("version: 1.0.0", f"version: {change.version}")
        (draft / _CONTRACT).write_text(text.replace(change.old, change.new))
        id = site.insist("change", "propose", *self._by(_AUTHOR), root=draft)["id"]
        site.insist("change", "approve", id, *self._by(_APPROVER))
        shown = self._executed(id)
        last = shown["rollout"]["judgements"][-1]
        self.ended.append(f"{change.version} {shown['state']} ({last['step']} {last['verdict']})")
        log.info("rollout: %s %s", self.ended[-1], last["reason"])
        return shown["state"] == change.state and change.reason in last["reason"]

    def _executed(self, id: str) -> Any:
        """An executor that meets an outage stops, and is to be run again."""
        for _ in range(10):
            try:
                return self._site.insist("change", "execute", id, *self._by(_AUTHOR), seconds=300)
            except CommandFailed as error:
                if (shown := json.loads(error.printed or "{}")).get("state") == "FAILED":
                    return shown
                if "waiting" not in shown:
                    raise
            pause(2)
        raise Overdue(f"the rollout {id} keeps waiting: {shown['waiting']}")

    def _new_key(self, person: str) -> str:
        file = self._keys / person
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", person, "-f", file], check=True)
        return file.with_suffix(".pub").read_text().strip()

    def _by(self, person: str) -> tuple[str, str]:
        return "--key", str(self._keys / person)
