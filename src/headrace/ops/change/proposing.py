"""Making proposals: of the workspace as it stands, and of a rollback by hand."""

from dataclasses import asdict
from typing import Any

from headrace.client.audit_log import AuditLog
from headrace.client.workspace import Workspace
from headrace.clock import now_ms
from headrace.durations import milliseconds
from headrace.errors import Finding, InvalidFiles
from headrace.governance.book import Book
from headrace.governance.events import Changes, Expectation, Proposed, Risk
from headrace.governance.policy import FILE, parse_policy
from headrace.governance.proposals import undoing
from headrace.governance.quorum import state_at
from headrace.governance.resources import affected, changes_between
from headrace.governance.signatures import Signer
from headrace.governance.states import OPEN
from headrace.ops.apply import apply
from headrace.ops.change.deciding import find
from headrace.ops.change.risks import assess
from headrace.ops.change.screening import require_no_secrets
from headrace.ops.change.trees import checked_out, read_tree
from headrace.ops.check import Report, check
from headrace.ops.check.report import Remark

_ALIKE = Expectation()
_SAMPLE = 1_000


def propose(
    workspace: Workspace,
    log: AuditLog,
    signer: Signer,
    *,
    reason: str = "",
    expect: Expectation = _ALIKE,
    break_glass: bool = False,
) -> str:
    """Gives the proposal's id; that of the author's open one, if that proposes the very same."""
    book = log.governed()
    tree = read_tree(workspace.root)
    require_no_secrets(changes := changes_between(book.tree, tree))
    report = _checked(workspace, book, log) if changes else Report(None, (), ())
    risks = assess(book.tree, tree, now_ms())
    # Recent records can raise a risk, and never lower one.
    risks |= {
        name: "high"
        for one in report.changes
        if one.risk == "high" and (name := f"{one.kind}/{one.name}") in risks
    }
    findings = tuple(_line(one) for one in report.findings if one.kind != "fixture")
    if FILE in changes and (caution := parse_policy(tree[FILE], log.env.name).caution(log.env.name)):
        findings += (f"{FILE}:1: warning: {caution}",)
    impact = {name: asdict(one) for name, one in report.impact.items() if f"stream/{name}" in risks}
    terms = {"reason": reason, "expect": expect, "break_glass": break_glass}
    return _submit(log, book, _body(book, changes, risks, findings=findings, impact=impact, **terms), signer)


def _checked(workspace: Workspace, book: Book, log: AuditLog) -> Report:
    """Refuses what could never run. Whether to make a breaking change is for the approvers."""
    require_sound(workspace)
    apply(workspace, log.env, dry_run=True)
    with checked_out(book.tree) as running:
        return check(workspace, running.root, env=log.env, sample=_SAMPLE)


def require_sound(workspace: Workspace) -> None:
    if errors := [one for one in check(workspace).findings if one.severity == "error"]:
        raise InvalidFiles(Finding(one.file, one.line, f"{one}; {one.fix}") for one in errors)


def _line(remark: Remark) -> str:
    return f"{remark.file}:{remark.line}: {remark.severity}: {remark}"


def propose_rollback(log: AuditLog, name: str, signer: Signer, reason: str) -> str:
    """Gives the id of a proposal that withdraws the named one. It is executed like any other."""
    id = find(book := log.governed(), name).id
    changes = undoing(book, id)
    risks: dict[str, Risk] = dict.fromkeys(affected(book.tree, changes), "high")
    return _submit(log, book, _body(book, changes, risks, reason=reason, undoes=id), signer)


def _body(book: Book, changes: Changes, risks: dict[str, Risk], **terms: Any) -> Proposed:
    life = book.policy.break_glass_lifetime if terms.get("break_glass") else book.policy.proposal_lifetime
    base = {name: book.version(name) for name in risks}
    return Proposed(changes=changes, base=base, risks=risks, expires=now_ms() + milliseconds(life), **terms)


def _submit(log: AuditLog, book: Book, body: Proposed, signer: Signer) -> str:
    author, terms = book.policy.owner(signer.key), ("changes", "base", "expect", "undoes", "break_glass")
    for one in book.proposals.values():
        same = all(getattr(one.content, term) == getattr(body, term) for term in terms)
        if same and one.author == author and state_at(book, one, now_ms()) in OPEN:
            return one.id
    return log.submit(body, signer)
