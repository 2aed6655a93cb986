"""One stream under watch: gather evidence, judge, remember, alert."""

import logging
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from headrace.client.brake import read_brake
from headrace.client.catalog import Catalog
from headrace.client.health import Health, Result
from headrace.client.manifest import Manifest
from headrace.client.workspace import Workspace
from headrace.clock import now_ms
from headrace.cluster import Cluster
from headrace.contracts.objectives import HOUR_MS
from headrace.contracts.stream import Stream
from headrace.errors import InvalidFiles, Unreachable
from headrace.ops.monitor.alerts import deliver, wording
from headrace.ops.monitor.backlog import unread
from headrace.ops.monitor.evidence import Entries, Evidence, Reading, Window
from headrace.ops.monitor.expiry import quarantine_expiry, unread_expiry
from headrace.ops.monitor.measures import measure
from headrace.ops.monitor.memory import Alert, Memory, judged, observed
from headrace.ops.monitor.records import RecordJudge
from headrace.ops.monitor.results import built_in_result, result_of
from headrace.ops.monitor.reuse import MOST_IDS, IdReuse, can_reuse_ids
from headrace.ops.monitor.store import Voice
from headrace.ops.quarantine import depth
from headrace.ops.status import standing
from headrace.pipelines.ledger import entries_at, last_entries
from headrace.settings import Environment

log = logging.getLogger(__name__)

_RECORDS_EVERY_MS = 60_000
#: How long a single judgement follows a validated topic that keeps growing.
_CATCH_UP_SECONDS = 60
_PAUSES = (0.5, 2.0)


class Round(NamedTuple):
    health: Health
    #: Those that were delivered in it; with no webhook, to the log alone.
    alerts: list[Alert]


class Watch:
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
        self._records = RecordJudge(stream, streams, catalog)
        self._on_records: tuple[int, dict[str, Reading]] = 0, {}
        self._voice: Voice | None = None
        self._ledger: tuple[object, Entries] = None, {}
        self._on_expiry: tuple[int, dict[str, Reading | None]] = 0, {}
        self._stream = stream
        self._reuse: IdReuse | None = None
        self._most_ids = MOST_IDS // max(1, sum(map(can_reuse_ids, streams.values())))

    def round(self) -> Round:
        """An alert is stored before it is sent, and struck off after. After any error, call it again."""
        voice, self._voice = self._voice or Voice(self._catalog.cluster, self.name), None
        paused = read_brake(self._catalog, self.name) is not None
        memory, evidence = self._gather(voice.memory, paused)
        if not self._reuse and can_reuse_ids(self._stream):
            self._reuse = IdReuse(self._stream, self._catalog, self._most_ids, memory.reuse)
        results = (*self._results(evidence), *self._built_in(evidence, paused))
        memory = replace(memory, reuse=self._reuse.state) if self._reuse else memory
        memory = judged(memory, self.name, self._contract, results, evidence.now)
        new = memory.outbox[len(voice.memory.outbox) :]
        health = Health(time=evidence.now, breaches=memory.breaches, results=results)
        health = health.at(evidence.now, paused=paused)
        voice.say(replace(health, undelivered=len(memory.outbox)), memory)
        for alert in new:
            log.warning("%s", ascii(wording(self.name, alert).replace("\n", "; "))[1:-1])
        sent = self._send(voice, health)
        self._voice = voice
        return Round(replace(health, undelivered=len(voice.memory.outbox)), sent)

    @property
    def behind(self) -> bool:
        """Whether validated records are left for the next round to check."""
        return bool(self._reuse and self._reuse.behind)

    def fall_silent(self) -> None:
        """Another monitor speaks now, so what this one remembers will be out of date."""
        self._voice = self._reuse = None

    def _send(self, voice: Voice, health: Health) -> list[Alert]:
        sent = []
        for alert in deliver(self.name, voice.memory.outbox, self._catalog.cluster.env.alerts):
            left = tuple(one for one in voice.memory.outbox if one.id != alert.id)
            voice.say(replace(health, undelivered=len(left)), replace(voice.memory, outbox=left))
            sent.append(alert)
        return sent

    def _gather(self, memory: Memory, paused: bool) -> tuple[Memory, Evidence]:
        cluster, manifest = self._catalog.cluster, self._catalog.get(self.name)
        kinds, now = {one.kind for one in self._contract.objectives}, self._clock()
        entries = self._last_entries(cluster, manifest.topics.ledger)
        up = "availability" not in kinds or (not paused and standing(cluster, manifest)[1]["gate"] == "ok")
        memory = observed(memory, self._contract, now, entries, up=up)
        lengths = {n for one in self._contract.objectives for n in (one.window_ms, HOUR_MS)}
        windows = {n: window for n in lengths if (window := _window(cluster, manifest, memory, n, entries))}
        return memory, Evidence(
            now,
            manifest.moves[0].time,
            manifest.topics.raw,
            entries,
            windows,
            oldest_quarantined=depth(self._catalog, self.name).oldest if "quarantineAge" in kinds else None,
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

    def _results(self, evidence: Evidence) -> tuple[Result, ...]:
        if evidence.now - self._on_records[0] >= _RECORDS_EVERY_MS:
            self._on_records = evidence.now, self._records.judge(evidence)
        readings, label = self._on_records[1], self._contract.label
        return tuple(
            result_of(one, label, readings.get(one.name) or measure(one, evidence), evidence)
            for one in self._contract.objectives
        )

    def _built_in(self, evidence: Evidence, paused: bool) -> list[Result]:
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


def _or_unknown(check: Callable[[], Reading | None]) -> Reading | None:
    """An outage that stops one check leaves the others to go on."""
    try:
        return check()
    except Unreachable as error:
        return Reading(None, None, str(error))


def watches(workspace: Workspace, env: Environment) -> list[Watch]:
    """Raises InvalidFiles for an objective that cannot be judged, or a webhook that is not known."""
    if env.alert_faults:
        raise InvalidFiles(env.alert_faults)
    streams, catalog = {stream.name: stream for stream in workspace.streams()}, Catalog(Cluster(env))
    return [Watch(stream, streams, catalog) for stream in streams.values()]


def judge_once(workspace: Workspace, env: Environment) -> dict[str, Round]:
    """Judges every stream and delivers its alerts. Raises Unreachable if some are left; they are kept."""
    rounds = {watch.name: _until_delivered(watch) for watch in watches(workspace, env)}
    if late := [name for name, one in rounds.items() if one.health.undelivered]:
        raise Unreachable(
            f"the webhook did not take the alerts of {', '.join(late)}; the next run sends them"
        )
    return rounds


def _until_delivered(watch: Watch) -> Round:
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
    return Round(health, alerts)


def _window(
    cluster: Cluster, manifest: Manifest, memory: Memory, length: int, entries: Entries
) -> Window | None:
    start = memory.time - length
    if start < manifest.moves[0].time:
        return Window(start, {}, entries)
    if length > HOUR_MS:
        return memory.window(length, memory.time, entries)
    if all(entry.time < start for entry in entries.values()):
        return Window(start, entries, entries)
    return Window(
        start, entries_at(cluster, cluster.topic(manifest.topics.ledger).partitions, start), entries
    )
