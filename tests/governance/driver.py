"""People with real SSH keys, and an audit log in memory."""

import tempfile
from functools import cache
from pathlib import Path

from headrace.core.clock import now_ms
from headrace.governance import events as e
from headrace.governance.chain import AuditRecord, link
from headrace.governance.fold import fold
from headrace.governance.policy import POLICY_FILE
from headrace.governance.quorum import state_at
from headrace.governance.resources import affected
from headrace.governance.signatures import Signer
from headrace.governance.state import GovernanceState, signed, unsigned
from headrace.governance.versions import resource_versions

HOUR = 3_600_000
STEWARDS = {"ann": "steward", "bob": "steward", "cat": "steward", "dev": "developer"}
ONE = "rules: [{role: steward, approvals: 1}]"
LOW_IS_FREE = "rules: [{risk: low, approvals: 0}, {risk: high, role: steward}]"
CONTRACT = "contracts/a.yaml"
GOOD = e.CanaryEvidence(1_000)

_folder = tempfile.TemporaryDirectory()


@cache
def key(name):
    return Signer.generate(Path(_folder.name, name))


def policy(rules=ONE, people=STEWARDS, **keys):
    """`keys` gives a person the keys of other names than their own."""
    lines = [
        f"  {name}: {{key: {[key(one).key for one in keys.get(name, [name])]}, roles: [{roles}]}}"
        for name, roles in people.items()
    ]
    return "\n".join(["people:", *lines, rules, ""])


def stream(name, contract="first"):
    pipeline = f"contract: contracts/{name}.yaml\nschema: schemas/shared.avsc"
    return {f"pipelines/{name}.yaml": pipeline, f"contracts/{name}.yaml": contract}


def all_low(before, after, time):
    return dict.fromkeys(affected(before, after), "low")


class EventSkipped(Exception):
    pass


class GovernanceDriver:
    """It writes straight to the log, with none of a client's checks, so the fold alone decides."""

    def __init__(self, text=None, contract="first", environment="prod"):
        self.state, self.records, self.now, self.leases = GovernanceState(), [], now_ms(), {}
        files = {
            POLICY_FILE: text or policy(),
            "schemas/shared.avsc": "{}",
            **stream("a", contract),
            **stream("b"),
        }
        self.send(signed(self.state, e.GovernanceInitialised(files=files), key("ann"), self.now, environment))

    def write(self, value, **options):
        self.records.append(AuditRecord(len(self.records), self.now, value, **options))
        return fold(self.state, self.records[-1])

    def send(self, request):
        if fault := self.write(link(self.state.head, request)).fault:
            raise EventSkipped(fault)
        return request.read().id

    def sign(self, who, body):
        return signed(self.state, body, key(who), self.now)

    def submit(self, who, body):
        return self.send(self.sign(who, body) if who else unsigned(body))

    def propose(self, who="ann", changes=None, risk="high", life=48 * HOUR, **more):
        changes = changes or {CONTRACT: f"edit {len(self.records)}"}
        base = {name: self.state.version(name) for name in affected(self.state.tree, changes)}
        risks = dict.fromkeys(base, risk)
        return self.submit(
            who, e.ChangeProposed(changes=changes, base=base, risks=risks, expires=self.now + life, **more)
        )

    def approval(self, id, **other):
        proposal = self.state.proposals[id]
        terms = {"digest": proposal.digest, "base": proposal.content.base, "expires": self.now + 99 * HOUR}
        return e.ChangeApproved(proposal=id, **terms | other)

    def approve(self, id, *people):
        for who in people or ["bob"]:
            self.submit(who, self.approval(id))
        return id

    def lease(self, id, who="cat"):
        self.leases[id] = who, self.submit(who, e.LeaseTaken(proposal=id))
        return id

    def step(self, id, kind, **fields):
        who, lease = self.leases[id]
        self.submit(who, kind(proposal=id, lease=lease, **fields))

    def evaluate(self, id, step, verdict="passed", evidence=GOOD):
        self.step(
            id,
            e.StepEvaluated,
            step=step,
            verdict=verdict,
            evidence=dict.fromkeys(self.state.proposals[id].after, evidence),
        )

    def execute(self, id, who="cat"):
        self.lease(id, who)
        for step in "canary", "all":
            self.step(id, e.StepBegun, step=step)
            self.evaluate(id, step)
        self.step(id, e.RolloutConcluded, verified=True)
        self.step(id, e.RolloutFinished, accepted=dict.fromkeys(self.state.proposals[id].after, ()))
        return id

    def amend(self, text):
        self.execute(self.approve(self.propose("dev", {POLICY_FILE: text}), "cat"))

    def state_of(self, id):
        return state_at(self.state, self.state.proposals[id], self.now)

    def version(self, resource="stream/a", assess=all_low):
        return resource_versions(self.state, self.now, assess)[resource]


def refold(records, pin=None):
    state = GovernanceState()
    return state, [reading.fault for record in records if (reading := fold(state, record, pin)).fault]
