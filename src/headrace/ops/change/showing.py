"""Proposals as people and programs read them. All is ready for JSON."""

import difflib
from collections.abc import Iterator
from typing import Any

import msgspec

from headrace.client.audit_log import AuditLog
from headrace.clock import now_ms, show_time
from headrace.governance.book import Book, Proposal
from headrace.governance.quorum import empty_seats, in_words, state_at
from headrace.governance.resources import changes_between, resources_of
from headrace.governance.states import State
from headrace.ops.change.deciding import find
from headrace.ops.change.doubts import carried_by


def listing(log: AuditLog) -> list[dict[str, Any]]:
    """Oldest first."""
    with log.lock:
        book = log.governed()
        return [_summary(book, one) for one in book.proposals.values()]


def show(log: AuditLog, name: str) -> dict[str, Any]:
    with log.lock:
        proposal = find(book := log.governed(), name)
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


def _summary(book: Book, proposal: Proposal) -> dict[str, Any]:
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
        "needs": in_words(empty_seats(book, proposal, now)) if state == State.PENDING_APPROVAL else "",
        "undoes": content.undoes,
        "break_glass": content.break_glass,
        "flagged": proposal.flagged,
    }


def _diff(book: Book, proposal: Proposal, carried: list[str]) -> Iterator[str]:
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
