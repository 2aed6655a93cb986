"""What the monitor remembers of a stream, and how one round of results changes that."""

from collections.abc import Sequence
from typing import Literal

import xxhash
from msgspec import Struct
from msgspec.structs import replace

from headrace.client.health import LASTS_MS, Breach, Result
from headrace.contracts.contract import Contract
from headrace.contracts.objectives import HOUR_MS
from headrace.ops.monitor.evidence import Entries, Spans, Window
from headrace.pipelines.ledger import Entry, Totals

VERSION = 1
_MARKS_A_WINDOW = 24
_MOST_SPANS = 1_000


class Alert(Struct, frozen=True):
    event: Literal["breach", "end"]
    time: int
    breach: Breach

    @property
    def id(self) -> str:
        return f"{self.breach.id}-{self.event}"


class Mark(Struct, frozen=True):
    """The ledger's counts and offsets at one time, for windows that outlast its entries."""

    time: int
    entries: dict[int, Entry]


class Reuse(Struct, frozen=True):
    """How far the validated topic has been searched for reused ids, and what was found."""

    topic_id: str = ""
    #: By partition: the next offset to check.
    checked: dict[int, int] = {}
    #: The newest timestamp among the records checked.
    newest: int = 0
    skipped: int = 0
    #: How many in the open breach, when the last was found, and its `partition:offset`.
    found: int = 0
    found_at: int = 0
    place: str = ""


class Memory(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    time: int = 0
    breaches: tuple[Breach, ...] = ()
    #: Alerts that no webhook has taken yet, oldest first.
    outbox: tuple[Alert, ...] = ()
    #: By the length of their window.
    marks: dict[int, tuple[Mark, ...]] = {}
    watched_ms: int = 0
    outages: Spans = ()
    unwatched: Spans = ()
    reuse: Reuse = Reuse()

    def window(self, length: int, now: int, entries: Entries) -> Window | None:
        """From the mark nearest to the window's start, if one is near."""
        start = now - length
        near = [
            mark for mark in self.marks.get(length, ()) if abs(mark.time - start) <= length / _MARKS_A_WINDOW
        ]
        mark = min(near, key=lambda mark: abs(mark.time - start), default=None)
        return Window(mark.time, mark.entries, entries) if mark else None


def observed(memory: Memory, contract: Contract, now: int, entries: Entries, *, up: bool) -> Memory:
    """Time in which no monitor ran counts neither for the gate nor against it."""
    passed = now - memory.time if 0 < now - memory.time <= LASTS_MS else 0
    longest = max((one.window_ms for one in contract.objectives if one.kind == "availability"), default=0)
    outages, unwatched = memory.outages, memory.unwatched
    if passed and not up:
        outages = _extended(outages, memory.time, now)
    elif not passed and 0 < memory.time < now:
        unwatched = _extended(unwatched, memory.time, now)
    lengths = {one.window_ms for one in contract.objectives if one.kind != "availability"}
    return replace(
        memory,
        time=now,
        watched_ms=memory.watched_ms + passed if longest else 0,
        outages=tuple(span for span in outages if span[1] > now - longest),
        unwatched=tuple(span for span in unwatched if span[1] > now - longest),
        marks={n: _marked(memory.marks.get(n, ()), n, now, entries) for n in lengths if n > HOUR_MS},
    )


def judged(memory: Memory, stream: str, contract: Contract, results: Sequence[Result], now: int) -> Memory:
    """A breach ends when its objective is met or taken out, and not for want of evidence."""
    latest = {result.rule: result for result in results}
    breaches, alerts = [], []
    for breach in memory.breaches:
        gone = replace(breach.result, verdict="met", summary="the stream no longer has this objective")
        result = latest.pop(breach.result.rule, gone)
        if result.verdict == "met":
            alerts.append(Alert("end", now, replace(breach, result=result)))
        else:
            breaches.append(replace(breach, result=result) if result.verdict == "breached" else breach)
    for result in latest.values():
        if result.verdict == "breached":
            name = xxhash.xxh3_64_hexdigest(f"{stream} {result.rule} {now}".encode())[:12]
            breaches.append(
                Breach(id=name, since=now, owner=contract.responsible(result.rule).owner, result=result)
            )
            alerts.append(Alert("breach", now, breaches[-1]))
    return replace(memory, breaches=tuple(breaches), outbox=(*memory.outbox, *alerts))


def _extended(spans: Spans, start: int, end: int) -> Spans:
    if spans and spans[-1][1] == start:
        return (*spans[:-1], (spans[-1][0], end))
    return (*spans, (start, end))[-_MOST_SPANS:]


def _marked(marks: tuple[Mark, ...], length: int, now: int, entries: Entries) -> tuple[Mark, ...]:
    step = length / _MARKS_A_WINDOW
    if marks and now - marks[-1].time < step:
        return marks
    slim = {n: Entry(positions=one.positions, totals=Totals(one.totals.counts)) for n, one in entries.items()}
    return (*(mark for mark in marks if mark.time >= now - length - step), Mark(now, slim))
