"""What the monitor keeps about a stream between rounds, how a round changes that, and where it is stored."""

from collections.abc import Sequence
from typing import Literal

import xxhash
from msgspec import Struct, field
from msgspec.structs import replace

from headrace.catalog.health import HEALTH_TTL_MS, Breach, Health, ObjectiveResult, health_topic
from headrace.catalog.ledger import LedgerEntry, LedgerTotals
from headrace.contracts.contract import Contract
from headrace.contracts.rules.objectives import HOUR_MS
from headrace.core.stored import StoredJson
from headrace.governance.acks import monitor_state_topic
from headrace.kafka import clients
from headrace.kafka.cluster import Cluster
from headrace.kafka.latest import LatestByKey
from headrace.kafka.records import OWN_TOPIC_MESSAGE_BYTES
from headrace.kafka.transactions import TransactionalProducer
from headrace.ops.monitor.evidence import Entries, Intervals, LedgerWindow

_SNAPSHOTS_PER_WINDOW = 24
_MAX_INTERVALS = 1_000


class Alert(Struct, frozen=True):
    event: Literal["breach", "end"]
    time: int
    breach: Breach

    @property
    def id(self) -> str:
        return f"{self.breach.id}-{self.event}"


class LedgerSnapshot(Struct, frozen=True):
    """The ledger's counts and offsets at one time, for windows longer than the hour that the ledger keeps."""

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
    #: How many reuses the open breach has, when the last was found, and its `partition:offset`.
    found: int = 0
    found_at: int = 0
    place: str = ""


class MonitorState(StoredJson, frozen=True, kw_only=True):
    time: int = 0
    breaches: tuple[Breach, ...] = ()
    #: Alerts that no webhook has taken yet, oldest first.
    outbox: tuple[Alert, ...] = ()
    #: By the length of their window.
    marks: dict[int, tuple[LedgerSnapshot, ...]] = field(default_factory=dict)
    #: For availability; see ObjectiveEvidence.
    watched_ms: int = 0
    outages: Intervals = ()
    unwatched: Intervals = ()
    reuse: IdReuseState = IdReuseState()

    def window(self, length: int, now: int, entries: Entries) -> LedgerWindow | None:
        """From the snapshot nearest to the window's start, if one is near enough."""
        start = now - length
        nearest = min(self.marks.get(length, ()), key=lambda one: abs(one.time - start), default=None)
        if nearest and abs(nearest.time - start) <= length / _SNAPSHOTS_PER_WINDOW:
            return LedgerWindow(nearest.time, nearest.entries, entries)
        return None

    def with_observation(self, contract: Contract, now: int, entries: Entries, *, up: bool) -> "MonitorState":
        """Adds the ledger and whether the gate is `up`. Time without a monitor is neither up nor down."""
        passed = now - self.time if 0 < now - self.time <= HEALTH_TTL_MS else 0
        longest = max((one.window_ms for one in contract.objectives if one.kind == "availability"), default=0)
        outages, unwatched = self.outages, self.unwatched
        if passed and not up:
            outages = _extended(outages, self.time, now)
        elif not passed and 0 < self.time < now:
            unwatched = _extended(unwatched, self.time, now)
        lengths = {one.window_ms for one in contract.objectives if one.kind != "availability"}
        return replace(
            self,
            time=now,
            watched_ms=self.watched_ms + passed if longest else 0,
            outages=tuple(one for one in outages if one[1] > now - longest),
            unwatched=tuple(one for one in unwatched if one[1] > now - longest),
            marks={length: self._snapshots(length, now, entries) for length in lengths if length > HOUR_MS},
        )

    def with_results(
        self, stream: str, contract: Contract, results: Sequence[ObjectiveResult], now: int
    ) -> "MonitorState":
        """Opens and ends breaches, with an alert for each. An `unknown` result ends none."""
        latest = {result.rule: result for result in results}
        breaches, alerts = [], []
        for breach in self.breaches:
            removed = replace(breach.result, verdict="met", summary="the stream no longer has this objective")
            result = latest.pop(breach.result.rule, removed)
            if result.verdict == "met":
                alerts.append(Alert("end", now, replace(breach, result=result)))
            else:
                breaches.append(replace(breach, result=result) if result.verdict == "breached" else breach)
        for rule, result in latest.items():
            if result.verdict == "breached":
                id = xxhash.xxh3_64_hexdigest(f"{stream} {rule} {now}".encode())[:12]
                owner = contract.responsible(rule).owner
                breaches.append(Breach(id=id, since=now, owner=owner, result=result))
                alerts.append(Alert("breach", now, breaches[-1]))
        return replace(self, breaches=tuple(breaches), outbox=(*self.outbox, *alerts))

    def _snapshots(self, length: int, now: int, entries: Entries) -> tuple[LedgerSnapshot, ...]:
        kept, step = self.marks.get(length, ()), length / _SNAPSHOTS_PER_WINDOW
        if kept and now - kept[-1].time < step:
            return kept
        slim = {
            n: LedgerEntry(positions=e.positions, totals=LedgerTotals(e.totals.counts))
            for n, e in entries.items()
        }
        return (*(one for one in kept if one.time >= now - length - step), LedgerSnapshot(now, slim))


def _extended(intervals: Intervals, start: int, end: int) -> Intervals:
    if intervals and intervals[-1][1] == start:
        return (*intervals[:-1], (intervals[-1][0], end))
    return (*intervals, (start, end))[-_MAX_INTERVALS:]


class MonitorStore:
    """Writes a stream's health and state in one transaction. Creating one fences the stream's last monitor.

    After Unreachable it is unusable: create another.
    """

    def __init__(self, cluster: Cluster, stream: str) -> None:
        key, topic = stream.encode(), monitor_state_topic(cluster)
        self._topics = [cluster.topic(name).name for name in (health_topic(cluster), topic)]
        id, wait = f"headrace.monitor.{stream}", 3 * clients.TIMEOUT
        self._producer = TransactionalProducer(cluster.env, id, OWN_TOPIC_MESSAGE_BYTES, start_seconds=wait)
        self._key, what = key, f"{stream} in {topic}"
        last = LatestByKey(cluster, topic, accept=lambda one: one.key() == key).get(key)
        self.state = MonitorState() if last is None else MonitorState.load(last.value(), what)

    def write(self, health: Health, state: MonitorState) -> Health:
        """Returns the health as written, with the number of undelivered alerts."""
        health = replace(health, undelivered=len(state.outbox))
        self._producer.begin()
        for topic, record in zip(self._topics, (health, state), strict=True):
            self._producer.write(topic, [(record.dump(), self._key, 0, 0, [])])
        self._producer.commit(clients.TIMEOUT)
        self.state = state
        return health
