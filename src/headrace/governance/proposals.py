"""`change init`: putting an environment under its first policy.

Making proposals: of the workspace as it stands, and of a rollback by hand.
"""

from dataclasses import asdict
from typing import Any

from headrace.config.units import milliseconds
from headrace.connectors.config.files import load_connectors
from headrace.contracts.workspace import Workspace
from headrace.core.clock import now_ms
from headrace.core.errors import Finding, InvalidFiles, Refused
from headrace.governance.actions import find_proposal
from headrace.governance.audit_log import CONFIG, AuditLog
from headrace.governance.events import (
    ChangeProposed,
    Changes,
    ExpectedDifference,
    GovernanceInitialised,
    Risk,
)
from headrace.governance.files import checked_out, read_tree, require_no_secrets
from headrace.governance.fold import admit
from headrace.governance.policy import POLICY_FILE, parse_policy
from headrace.governance.proposal_rules import rollback_changes
from headrace.governance.quorum import state_at
from headrace.governance.resources import affected, changes_between
from headrace.governance.signatures import Signer
from headrace.governance.state import OPEN, GovernanceState, signed
from headrace.kafka.transactions import AUDIT_MESSAGE_BYTES
from headrace.ops.apply.workspace import apply
from headrace.ops.check import CheckReport, check
from headrace.ops.check.report import CheckFinding
from headrace.ops.risk import assess_risk


def init(workspace: Workspace, log: AuditLog, signer: Signer, *, afresh: bool = False) -> str:
    """Applies the workspace, so that it is what runs, and records it. Gives the digest to pin.

    With `afresh` it begins anew beside an earlier first policy, and applies nothing. That binds only
    readers whose pin is then changed.
    """
    if not afresh and (book := log.book()).governed:
        raise Refused(f"{log.env.name} is governed already, and its pin is {book.pin}")
    workspace.streams(), workspace.joins(), load_connectors(workspace)
    require_no_secrets(tree := read_tree(workspace.root))
    request = signed(GovernanceState(), GovernanceInitialised(files=tree), signer, now_ms(), log.env.name)
    admit(GovernanceState(), request, now_ms())
    if not afresh:
        apply(workspace, log.env)
    log.cluster.ensure([(log.topic, 1, CONFIG)])
    wanted, found = {**CONFIG, "max.message.bytes": str(AUDIT_MESSAGE_BYTES)}, log.cluster.config(log.topic)
    if differing := {name: value for name, value in wanted.items() if found.get(name) != value}:
        log.cluster.configure(log.topic, differing)
    AuditLog(log.cluster, founding=request.digest).append(request)
    if not afresh and log.book().pin != request.digest:
        raise Refused(f"someone else put {log.env.name} under a policy meanwhile; see `headrace audit log`")
    return request.digest


_ALIKE = ExpectedDifference()
_SAMPLE = 1_000


def propose(
    workspace: Workspace,
    log: AuditLog,
    signer: Signer,
    *,
    reason: str = "",
    expect: ExpectedDifference = _ALIKE,
    break_glass: bool = False,
) -> str:
    """Gives the proposal's id; that of the author's open one, if that proposes the very same."""
    book = log.governed()
    tree = read_tree(workspace.root)
    require_no_secrets(changes := changes_between(book.tree, tree))
    report = _checked(workspace, book, log) if changes else CheckReport(None, (), ())
    risks = assess_risk(book.tree, tree, now_ms())
    # Recent records can raise a risk, and never lower one.
    risks |= {
        name: "high"
        for one in report.changes
        if one.risk == "high" and (name := f"{one.kind}/{one.name}") in risks
    }
    findings = tuple(_line(one) for one in report.findings if one.kind != "fixture")
    if POLICY_FILE in changes and (
        caution := parse_policy(tree[POLICY_FILE], log.env.name).caution(log.env.name)
    ):
        findings += (f"{POLICY_FILE}:1: warning: {caution}",)
    impact = {name: asdict(one) for name, one in report.impact.items() if f"stream/{name}" in risks}
    terms = {"reason": reason, "expect": expect, "break_glass": break_glass}
    return _submit(log, book, _body(book, changes, risks, findings=findings, impact=impact, **terms), signer)


def _checked(workspace: Workspace, book: GovernanceState, log: AuditLog) -> CheckReport:
    """Refuses what could never run. Whether to make a breaking change is for the approvers."""
    require_sound(workspace)
    apply(workspace, log.env, dry_run=True)
    with checked_out(book.tree) as running:
        return check(workspace, running.root, env=log.env, sample=_SAMPLE)


def require_sound(workspace: Workspace) -> None:
    if errors := [one for one in check(workspace).findings if one.severity == "error"]:
        raise InvalidFiles(Finding(one.file, one.line, f"{one}; {one.fix}") for one in errors)


def _line(remark: CheckFinding) -> str:
    return f"{remark.file}:{remark.line}: {remark.severity}: {remark}"


def propose_rollback(log: AuditLog, name: str, signer: Signer, reason: str) -> str:
    """Gives the id of a proposal that withdraws the named one. It is executed like any other."""
    id = find_proposal(book := log.governed(), name).id
    changes = rollback_changes(book, id)
    risks: dict[str, Risk] = dict.fromkeys(affected(book.tree, changes), "high")
    return _submit(log, book, _body(book, changes, risks, reason=reason, undoes=id), signer)


def _body(book: GovernanceState, changes: Changes, risks: dict[str, Risk], **terms: Any) -> ChangeProposed:
    life = book.policy.break_glass_lifetime if terms.get("break_glass") else book.policy.proposal_lifetime
    base = {name: book.version(name) for name in risks}
    return ChangeProposed(
        changes=changes, base=base, risks=risks, expires=now_ms() + milliseconds(life), **terms
    )


def _submit(log: AuditLog, book: GovernanceState, body: ChangeProposed, signer: Signer) -> str:
    author, terms = book.policy.owner(signer.key), ("changes", "base", "expect", "undoes", "break_glass")
    for one in book.proposals.values():
        same = all(getattr(one.content, term) == getattr(body, term) for term in terms)
        if same and one.author == author and state_at(book, one, now_ms()) in OPEN:
            return one.id
    return log.submit(body, signer)
