"""One stream under watch: gather evidence, judge, remember, alert."""

import logging
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from headrace.catalog.catalog import Catalog
from headrace.catalog.health import Health, ObjectiveResult
from headrace.catalog.ledger import entries_at, last_entries, processor_status
from headrace.catalog.manifest import Manifest
from headrace.catalog.pause import read_pause
from headrace.config.settings import Environment
from headrace.contracts.rules.objectives import HOUR_MS
from headrace.contracts.stream import Stream
from headrace.contracts.workspace import Workspace
from headrace.core.clock import now_ms
from headrace.core.errors import InvalidFiles, Unreachable
from headrace.kafka.cluster import Cluster
from headrace.ops.monitor.alerts import alert_text, deliver
from headrace.ops.monitor.evidence import (
    Entries,
    LedgerWindow,
    Measurement,
    ObjectiveEvidence,
    built_in_result,
    result_of,
    unread,
)
from headrace.ops.monitor.expiry import quarantine_expiry, unread_expiry
from headrace.ops.monitor.id_reuse import MOST_IDS, IdReuseCheck, can_reuse_ids
from headrace.ops.monitor.ledger_objectives import measure
from headrace.ops.monitor.sample_objectives import SampleEvaluator
from headrace.ops.monitor.state import Alert, MonitorState, MonitorStore, with_observation, with_results
from headrace.ops.quarantine import quarantine_depth

log = logging.getLogger(__name__)

_RECORDS_EVERY_MS = 60_000
#: How long a single judgement follows a validated topic that keeps growing.
_CATCH_UP_SECONDS = 60
_PAUSES = (0.5, 2.0)


class MonitorRound(NamedTuple):
    health: Health
    #: Those that were delivered in it; with no webhook, to the log alone.
    alerts: list[Alert]


class StreamMonitor:
    """For one thread at a time."""

    def __init__(
        self,
        stream: Stream,
        streams: Mapping[str, Stream],
        catalog: Catalog,
        clock: Callable[[], int] = now_ms,
    ) -> None:
        self.name, self._contract, self._catalog, self._clock = stream.name, stream.contract, catalog, clock
        self._has_event_time = bool(stream.pipeline.event_time)
        self._records = SampleEvaluator(stream, streams, catalog)
        self._on_records: tuple[int, dict[str, Measurement]] = 0, {}
        self._voice: MonitorStore | None = None
        self._ledger: tuple[object, Entries] = None, {}
        self._on_expiry: tuple[int, dict[str, Measurement | None]] = 0, {}
        self._stream = stream
        self._reuse: IdReuseCheck | None = None
        self._most_ids = MOST_IDS // max(1, sum(map(can_reuse_ids, streams.values())))

    def round(self) -> MonitorRound:
        """An alert is stored before it is sent, and struck off after. After any error, call it again."""
        voice, self._voice = self._voice or MonitorStore(self._catalog.cluster, self.name), None
        paused = read_pause(self._catalog, self.name) is not None
        memory, evidence = self._gather(voice.memory, paused)
        if not self._reuse and can_reuse_ids(self._stream):
            self._reuse = IdReuseCheck(self._stream, self._catalog, self._most_ids, memory.reuse)
        results = (*self._results(evidence), *self._built_in(evidence, paused))
        memory = replace(memory, reuse=self._reuse.state) if self._reuse else memory
        memory = with_results(memory, self.name, self._contract, results, evidence.now)
        new = memory.outbox[len(voice.memory.outbox) :]
        health = Health(time=evidence.now, breaches=memory.breaches, results=results)
        health = health.at(evidence.now, paused=paused)
        voice.say(replace(health, undelivered=len(memory.outbox)), memory)
        for alert in new:
            log.warning("%s", ascii(alert_text(self.name, alert).replace("\n", "; "))[1:-1])
        sent = self._send(voice, health)
        self._voice = voice
        return MonitorRound(replace(health, undelivered=len(voice.memory.outbox)), sent)

    @property
    def behind(self) -> bool:
        """Whether validated records are left for the next round to check."""
        return bool(self._reuse and self._reuse.behind)

    def fall_silent(self) -> None:
        """Another monitor speaks now, so what this one remembers will be out of date."""
        self._voice = self._reuse = None

    def _send(self, voice: MonitorStore, health: Health) -> list[Alert]:
        sent = []
        for alert in deliver(self.name, voice.memory.outbox, self._catalog.cluster.env.alerts):
            left = tuple(one for one in voice.memory.outbox if one.id != alert.id)
            voice.say(replace(health, undelivered=len(left)), replace(voice.memory, outbox=left))
            sent.append(alert)
        return sent

    def _gather(self, memory: MonitorState, paused: bool) -> tuple[MonitorState, ObjectiveEvidence]:
        cluster, manifest = self._catalog.cluster, self._catalog.get(self.name)
        kinds, now = {one.kind for one in self._contract.objectives}, self._clock()
        entries = self._last_entries(cluster, manifest.topics.ledger)
        up = "availability" not in kinds or (
            not paused and processor_status(cluster, manifest)[1]["gate"] == "ok"
        )
        memory = with_observation(memory, self._contract, now, entries, up=up)
        lengths = {n for one in self._contract.objectives for n in (one.window_ms, HOUR_MS)}
        windows = {n: window for n in lengths if (window := _window(cluster, manifest, memory, n, entries))}
        return memory, ObjectiveEvidence(
            now,
            manifest.moves[0].time,
            manifest.topics.raw,
            entries,
            windows,
            oldest_quarantined=quarantine_depth(self._catalog, self.name).oldest
            if "quarantineAge" in kinds
            else None,
            watched_ms=memory.watched_ms,
            outages=memory.outages,
            unwatched=memory.unwatched,
            unread=unread(cluster, manifest, entries) if kinds & {"frequency", "silentPartition"} else {},
            has_event_time=self._has_event_time,
        )

    def _last_entries(self, cluster: Cluster, name: str) -> Entries:
        """Read again only once the ledger has grown, as it also does when a transaction ends."""
        ledger = cluster.topic(name)
        if (extent := (ledger.id, cluster.ends(ledger.partitions))) != self._ledger[0]:
            self._ledger = extent, last_entries(cluster, ledger.partitions, wait=False)
        return self._ledger[1]

    def _results(self, evidence: ObjectiveEvidence) -> tuple[ObjectiveResult, ...]:
        if evidence.now - self._on_records[0] >= _RECORDS_EVERY_MS:
            self._on_records = evidence.now, self._records.judge(evidence)
        readings, label = self._on_records[1], self._contract.label
        return tuple(
            result_of(one, label, readings.get(one.name) or measure(one, evidence), evidence)
            for one in self._contract.objectives
        )

    def _built_in(self, evidence: ObjectiveEvidence, paused: bool) -> list[ObjectiveResult]:
        """The checks that no contract has to ask for, less those that do not apply to this stream."""
        now = evidence.now
        if now - self._on_expiry[0] >= _RECORDS_EVERY_MS:
            of = self._catalog, self._catalog.get(self.name), evidence
            self._on_expiry = (
                now,
                {
                    "unreadExpiry": _or_unknown(partial(unread_expiry, *of, paused=paused)),
                    "quarantineExpiry": _or_unknown(partial(quarantine_expiry, *of)),
                },
            )
        readings = {
            **self._on_expiry[1],
            "idReuse": self._reuse and _or_unknown(partial(self._reuse.judge, now)),
        }
        return [built_in_result(kind, self._contract, one, now) for kind, one in readings.items() if one]


def _or_unknown(check: Callable[[], Measurement | None]) -> Measurement | None:
    """An outage that stops one check leaves the others to go on."""
    try:
        return check()
    except Unreachable as error:
        return Measurement(None, None, str(error))


def stream_monitors(workspace: Workspace, env: Environment) -> list[StreamMonitor]:
    """Raises InvalidFiles for an objective that cannot be judged, or a webhook that is not known."""
    if env.alert_faults:
        raise InvalidFiles(env.alert_faults)
    streams, catalog = {stream.name: stream for stream in workspace.streams()}, Catalog(Cluster(env))
    return [StreamMonitor(stream, streams, catalog) for stream in streams.values()]


def judge_once(workspace: Workspace, env: Environment) -> dict[str, MonitorRound]:
    """Judges every stream and delivers its alerts. Raises Unreachable if some are left; they are kept."""
    rounds = {watch.name: _until_delivered(watch) for watch in stream_monitors(workspace, env)}
    if late := [name for name, one in rounds.items() if one.health.undelivered]:
        raise Unreachable(
            f"the webhook did not take the alerts of {', '.join(late)}; the next run sends them"
        )
    return rounds


def _until_delivered(watch: StreamMonitor) -> MonitorRound:
    deadline = time.monotonic() + _CATCH_UP_SECONDS
    health, alerts = watch.round()
    while watch.behind and time.monotonic() < deadline:
        health, more = watch.round()
        alerts += more
    for pause in _PAUSES:
        if health.undelivered:
            time.sleep(pause)
            health, more = watch.round()
            alerts += more
    return MonitorRound(health, alerts)


def _window(
    cluster: Cluster, manifest: Manifest, memory: MonitorState, length: int, entries: Entries
) -> LedgerWindow | None:
    start = memory.time - length
    if start < manifest.moves[0].time:
        return LedgerWindow(start, {}, entries)
    if length > HOUR_MS:
        return memory.window(length, memory.time, entries)
    if all(entry.time < start for entry in entries.values()):
        return LedgerWindow(start, entries, entries)
    return LedgerWindow(
        start, entries_at(cluster, cluster.topic(manifest.topics.ledger).partitions, start), entries
    )
