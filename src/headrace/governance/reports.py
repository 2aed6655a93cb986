"""Proposals as people and programs read them. All is ready for JSON.

Reading the audit topic, and verifying it from its first record.
"""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from headrace.core.clock import now_ms, show_time
from headrace.governance import events as e
from headrace.governance.actions import find_proposal
from headrace.governance.audit_log import CONFIG, AuditLog
from headrace.governance.chain import ChainHead
from headrace.governance.fold import FoldResult
from headrace.governance.quorum import describe_approvals, missing_approvals, state_at
from headrace.governance.resources import changes_between, resources_of
from headrace.governance.state import GovernanceState, Proposal, ProposalState
from headrace.governance.versions import RiskAssessor, carried_by, doubts_about


def list_proposals(log: AuditLog) -> list[dict[str, Any]]:
    """Oldest first."""
    with log.lock:
        book = log.governed()
        return [_summary(book, one) for one in book.proposals.values()]


def show_proposal(log: AuditLog, name: str) -> dict[str, Any]:
    with log.lock:
        proposal = find_proposal(book := log.governed(), name)
        content, carried = proposal.content, carried_by(book, proposal)
        return _summary(book, proposal) | {
            "environment": book.environment,
            "base": content.base,
            "approvals": [{"by": one.by, "time": show_time(one.time)} for one in proposal.approvals.values()],
            "findings": list(content.findings),
            "impact": content.impact,
            "expect": msgspec.to_builtins(content.expect),
            "closing": msgspec.to_builtins(proposal.closing),
            "review": msgspec.to_builtins(proposal.review),
            "rollout": msgspec.to_builtins(proposal.rollout),
            "files": content.changes,
            "carries": carried,
            "diff": list(_diff(book, proposal, carried)),
        }


def _summary(book: GovernanceState, proposal: Proposal) -> dict[str, Any]:
    content, state = proposal.content, state_at(book, proposal, now := now_ms())
    return {
        "id": proposal.id,
        "state": state.value,
        "digest": proposal.digest,
        "author": proposal.author,
        "time": show_time(proposal.time),
        "expires": show_time(content.expires),
        "resources": content.risks,
        "reason": content.reason,
        "needs": describe_approvals(missing_approvals(book, proposal, now))
        if state == ProposalState.PENDING_APPROVAL
        else "",
        "undoes": content.undoes,
        "break_glass": content.break_glass,
        "flagged": proposal.flagged,
    }


def _diff(book: GovernanceState, proposal: Proposal, carried: list[str]) -> Iterator[str]:
    """Made from the signed files, so it cannot say anything else than they do. It has what is carried too."""
    before, changes = book.tree_at(proposal.at), proposal.content.changes
    if carried:
        sound = resources_of(book.tree_at(book.verified.index(carried[0])))
        before = {path: text for name in proposal.after for path, text in sound.get(name, {}).items()}
        after = {path: text for files in proposal.after.values() for path, text in files.items()}
        changes = changes_between(before, after)
    for path, text in changes.items():
        old, new = (one.removesuffix("\n").split("\n") if one else [] for one in (before.get(path), text))
        yield from difflib.unified_diff(old, new, f"running/{path}", f"proposed/{path}", lineterm="")


@dataclass(frozen=True)
class AuditVerification:
    head: ChainHead
    faults: list[str]
    #: Break-glass proposals that await review.
    flagged: list[str]


def audit_entries(
    log: AuditLog, *, proposal: str | None = None, stream: str | None = None
) -> Iterator[dict[str, Any]]:
    """Oldest first, with those that were passed over. `proposal` is a whole id."""
    book = GovernanceState()
    for reading in log.readings(book):
        entry = _entry(book, reading)
        named = stream is None or f"stream/{stream}" in entry["resources"]
        if not reading.repeat and named and proposal in (None, entry["proposal"]):
            yield entry


def _entry(book: GovernanceState, reading: FoldResult) -> dict[str, Any]:
    statement = reading.statement
    details: dict[str, Any] = msgspec.to_builtins(statement.body) if statement else {}
    id = (
        statement.id
        if statement and isinstance(statement.body, e.ChangeProposed)
        else details.pop("proposal", None)
    )
    proposal, kind, stream = book.proposals.get(id), details.pop("kind", ""), details.pop("stream", None)
    for files in {"files", "changes"} & details.keys():
        details[files] = list(details[files])
    digest = reading.request.digest if reading.request and kind == "change.init" else None
    return {
        "offset": reading.record.offset,
        "time": show_time(reading.record.time),
        "action": details.pop("action", kind),
        "by": reading.by or details.pop("by", None) or details.get("worker"),
        "signed": bool(reading.by),
        "proposal": id,
        "digest": details.pop("digest", proposal.digest if proposal else digest),
        "resources": list(proposal.after) if proposal else [f"stream/{stream}"] if stream else [],
        "details": details["details"] if kind == "note" else details,
        "passed_over": reading.fault,
    }


def verify(
    log: AuditLog, assess: RiskAssessor, head: ChainHead | None = None, *, since: int = 0
) -> AuditVerification:
    """Trusts no cache. Records before the offset `since` count as ever, but their faults are not listed."""
    book = GovernanceState()
    faults = [
        f"offset {one.record.offset}: {one.fault}"
        for one in log.readings(book)
        if one.fault and one.record.offset >= since
    ]
    for whence, earlier in ("given", head), ("last seen here", log.memory.head()):
        if earlier and not book.extends(earlier):
            what = "cut short" if book.head.count < earlier.count else "rewritten"
            faults.append(f"the log was {what}: it does not hold event {earlier.count} of the head {whence}")
    if log.env.pin and not book.governed:
        faults.append("the log does not hold the first policy that headrace.toml pins")
    if book.governed:
        found = log.cluster.config(log.topic)
        faults += [
            f"{log.topic} must have {key}={value}" for key, value in CONFIG.items() if found[key] != value
        ]
    doubts = {id for name in book.history for id in doubts_about(book, name, assess)}
    faults += [f"{id} passed as a low risk, and is a high one; have it approved" for id in sorted(doubts)]
    return AuditVerification(book.head, faults, [one.id for one in book.proposals.values() if one.flagged])
