"""What the monitor remembers of a stream, and how one round of results changes that.

The monitor's topics: `headrace.health` for everyone, and `headrace.monitor` for what it remembers.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec
import xxhash
from confluent_kafka import KafkaException
from msgspec import Struct
from msgspec.structs import replace

from headrace.catalog.health import HEALTH_TTL_MS, Breach, Health, ObjectiveResult, compacted, health_topic
from headrace.catalog.ledger import LedgerEntry, LedgerTotals
from headrace.catalog.monitor import monitor_state_topic
from headrace.contracts.contract import Contract
from headrace.contracts.rules.objectives import HOUR_MS
from headrace.core.errors import Unreachable
from headrace.core.stored import load_json
from headrace.kafka import clients
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import OWN_TOPIC_MESSAGE_BYTES
from headrace.ops.monitor.evidence import Entries, LedgerWindow, Spans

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


class LedgerSnapshot(Struct, frozen=True):
    """The ledger's counts and offsets at one time, for windows that outlast its entries."""

    time: int
    entries: dict[int, LedgerEntry]


class IdReuseState(Struct, frozen=True):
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


class MonitorState(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    time: int = 0
    breaches: tuple[Breach, ...] = ()
    #: Alerts that no webhook has taken yet, oldest first.
    outbox: tuple[Alert, ...] = ()
    #: By the length of their window.
    marks: dict[int, tuple[LedgerSnapshot, ...]] = {}
    watched_ms: int = 0
    outages: Spans = ()
    unwatched: Spans = ()
    reuse: IdReuseState = IdReuseState()

    def window(self, length: int, now: int, entries: Entries) -> LedgerWindow | None:
        """From the mark nearest to the window's start, if one is near."""
        start = now - length
        near = [
            mark for mark in self.marks.get(length, ()) if abs(mark.time - start) <= length / _MARKS_A_WINDOW
        ]
        mark = min(near, key=lambda mark: abs(mark.time - start), default=None)
        return LedgerWindow(mark.time, mark.entries, entries) if mark else None


def with_observation(
    memory: MonitorState, contract: Contract, now: int, entries: Entries, *, up: bool
) -> MonitorState:
    """Time in which no monitor ran counts neither for the gate nor against it."""
    passed = now - memory.time if 0 < now - memory.time <= HEALTH_TTL_MS else 0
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


def with_results(
    memory: MonitorState, stream: str, contract: Contract, results: Sequence[ObjectiveResult], now: int
) -> MonitorState:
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


def _marked(
    marks: tuple[LedgerSnapshot, ...], length: int, now: int, entries: Entries
) -> tuple[LedgerSnapshot, ...]:
    step = length / _MARKS_A_WINDOW
    if marks and now - marks[-1].time < step:
        return marks
    slim = {
        n: LedgerEntry(positions=one.positions, totals=LedgerTotals(one.totals.counts))
        for n, one in entries.items()
    }
    return (*(mark for mark in marks if mark.time >= now - length - step), LedgerSnapshot(now, slim))


class MonitorStore:
    """The right to speak for a stream. Taking it fences whoever had it. After Unreachable, take it anew."""

    def __init__(self, cluster: Cluster, stream: str) -> None:
        self._key, env = stream.encode(), cluster.env
        self._topics = [
            cluster.topic(name).name for name in (health_topic(cluster), monitor_state_topic(cluster))
        ]
        identity = f"{env.prefix}headrace.monitor.{stream}"
        self._producer = clients.producer(
            env, {"transactional.id": identity, "message.max.bytes": OWN_TOPIC_MESSAGE_BYTES}
        )
        try:
            self._producer.init_transactions(3 * clients.TIMEOUT)
        except KafkaException as error:
            raise Unreachable(f"the monitor cannot start to write: {error.args[0].str()}") from None
        topic = monitor_state_topic(cluster)
        kept = [one.value() for one in compacted(cluster, topic, wait=True) if one.key() == self._key]
        self.memory = (
            load_json(kept[-1], MonitorState, VERSION, f"{stream} in {topic}") if kept else MonitorState()
        )

    def say(self, health: Health, memory: MonitorState) -> None:
        try:
            self._producer.begin_transaction()
            for topic, record in zip(self._topics, (health, memory), strict=True):
                self._producer.produce(topic, msgspec.json.encode(record), self._key, 0)
            self._producer.commit_transaction(clients.TIMEOUT)
        except KafkaException as error:
            raise Unreachable(f"the monitor cannot write: {error.args[0].str()}") from None
        self.memory = memory
