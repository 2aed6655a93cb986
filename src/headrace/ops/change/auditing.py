"""Reading the audit topic, and verifying it from its first record."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from headrace.client.audit_log import CONFIG, AuditLog
from headrace.clock import show_time
from headrace.governance import events as e
from headrace.governance.book import Book
from headrace.governance.chain import Head
from headrace.governance.fold import Reading
from headrace.governance.standing import Assess, doubts_about


@dataclass(frozen=True)
class Verification:
    head: Head
    faults: list[str]
    #: Break-glass proposals that await review.
    flagged: list[str]


def entries(
    log: AuditLog, *, proposal: str | None = None, stream: str | None = None
) -> Iterator[dict[str, Any]]:
    """Oldest first, with those that were passed over. `proposal` is a whole id."""
    book = Book()
    for reading in log.readings(book):
        entry = _entry(book, reading)
        named = stream is None or f"stream/{stream}" in entry["resources"]
        if not reading.repeat and named and proposal in (None, entry["proposal"]):
            yield entry


def _entry(book: Book, reading: Reading) -> dict[str, Any]:
    statement = reading.statement
    details: dict[str, Any] = msgspec.to_builtins(statement.body) if statement else {}
    id = (
        statement.id
        if statement and isinstance(statement.body, e.Proposed)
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


def verify(log: AuditLog, assess: Assess, head: Head | None = None, *, since: int = 0) -> Verification:
    """Trusts no cache. Records before the offset `since` count as ever, but their faults are not listed."""
    book = Book()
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
    return Verification(book.head, faults, [one.id for one in book.proposals.values() if one.flagged])
