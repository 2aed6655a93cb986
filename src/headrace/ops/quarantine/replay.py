"""From chosen records to replays that are ready to send. Nothing leaves until all are ready.

A dry run: the gate's own stages over a private copy of its state. It writes nothing to Kafka or Redis.

Replaying quarantined records. Safe to repeat, to interrupt, and to run beside another replay.
"""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from msgspec.structs import replace

from headrace.catalog.inferred_home import home_of
from headrace.catalog.quarantine import ReplayStage
from headrace.config.units import milliseconds
from headrace.contracts.home_key import home_partitions
from headrace.core.clock import now_ms
from headrace.kafka import headers as h
from headrace.kafka.headers import Headers
from headrace.kafka.records import record_bytes, usable_bytes
from headrace.ops.quarantine.commands import CommandTracker, ProgressCallback, inbox_sender, no_progress
from headrace.ops.quarantine.export import values_of
from headrace.ops.quarantine.later_versions import LaterVersions
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.quarantine.record import QuarantinedRecord, parse_violations, portions
from headrace.ops.quarantine.repair import RecordRewriter, Repair, Unrepairable
from headrace.ops.quarantine.selection import RecordSelector
from headrace.ops.quarantine.spool import PendingReplay, ReplaySpool
from headrace.pipelines.gate.pipeline import Gate
from headrace.pipelines.gate.stages.convert import versions_of
from headrace.pipelines.gate.stages.route import HomeInference
from headrace.pipelines.processor.api import ProcessorResult
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.processor.stores import StateStores
from headrace.pipelines.processor.topology import gate_topology
from headrace.pipelines.state.changes import StateChanges

_SAMPLE = 5
_GONE = "quarantined by reference, and the source no longer holds the record"
_TOO_BIG = "too big for the inbox; make it smaller with --set"
_OTHER_VERSION = "of the other major version; repair those by themselves, with --version"
_UNMET = "named in the file, and not open or not chosen"


class ReplayBuilder:
    def __init__(self, selector: RecordSelector, repair: Repair | None, spool: ReplaySpool) -> None:
        self._chooser, self._repair, self._spool = selector, repair, spool
        self._quarantine, self._stream = selector.quarantine, selector.quarantine.stream
        self._rewriter = RecordRewriter(self._quarantine)
        self.later_versions = LaterVersions(self._quarantine)
        self._skipped: Counter[str] = Counter()
        self._old = self._restored = 0
        #: The first few that are repaired, before and after.
        self._sample: list[tuple[QuarantinedRecord, QuarantinedRecord]] = []
        self._any_moved = False

    def pack(self, progress: ProgressCallback) -> dict[str, Any]:
        """Fills the spool, and says what went into it and what did not."""
        seen = 0
        for records in self._chooser.selected():
            self._add(list(filter(self._repair.covers, records)) if self._repair else records)
            progress("read", seen := seen + len(records), None)
        self._skipped[_UNMET] = self._repair.unmet() if self._repair else 0
        # One that `erase` is moving may have been read twice.
        selected = sum(1 for _ in self._spool.in_order()) if self._any_moved else self._spool.added
        notes = {"older_than_window": self._old, "repaired_before": self._restored}
        return {"selected": selected, "skipped": dict(+self._skipped), **notes}

    def sample(self) -> list[dict[str, Any]]:
        """Masked. It has unchanged records too, so it does not tell whether a hidden value was changed."""
        shown = partial(values_of, self._quarantine, display=self._chooser.display)
        return [
            dict(zip(("id", "before", "after"), (pair[0].id, *shown(pair)), strict=True))
            for pair in self._sample
        ]

    def _add(self, records: list[QuarantinedRecord]) -> None:
        self._quarantine.load_referenced(records)
        loaded = [record for record in records if record.loaded]
        self._skipped[_GONE] += len(records) - len(loaded)
        ready = (
            self._repaired(loaded, self._repair)
            if self._repair and loaded
            else [(record, False) for record in loaded]
        )
        most = usable_bytes(self._quarantine.manifest.limits.inbox_bytes)
        fitting = [
            pair for pair in ready if record_bytes(pair[0].key, pair[0].value, pair[0].headers) <= most
        ]
        self._skipped[_TOO_BIG] += len(ready) - len(fitting)
        self._any_moved = self._any_moved or any(h.MOVED in record.named for record in loaded)
        self._restored += sum(record.original is not None for record, _ in fitting)
        parcels = self._parcels(fitting)
        self.later_versions.note([record for record, _ in fitting], parcels)
        if self._stream.contract.primary_key:
            opened = now_ms() - milliseconds(self._stream.pipeline.dedupe.window)
            self._old += len([parcel for parcel in parcels if parcel.command.arrived < opened])
        self._spool.add(parcels)

    def _parcels(self, ready: list[tuple[QuarantinedRecord, bool]]) -> list[PendingReplay]:
        owners = home_keys(self._quarantine, [record for record, _ in ready])
        homes = home_partitions(owners, self._quarantine.manifest.partitions)
        return [
            PendingReplay(
                record.key,
                record.value,
                record.headers,
                record.command("replay", changed),
                owner,
                record.slot if home < 0 else home,
            )
            for (record, changed), owner, home in zip(ready, owners, homes, strict=True)
        ]

    def _repaired(
        self, records: list[QuarantinedRecord], repair: Repair
    ) -> list[tuple[QuarantinedRecord, bool]]:
        """Those that could be repaired, and whether each was changed."""
        values, headers = [record.value for record in records], [record.headers for record in records]
        others = set[int]()
        for version in self._quarantine.versions:
            if version is not self._quarantine:
                others = set(range(len(records))) - version.of_other_version(values, headers)
        self._skipped[_OTHER_VERSION] += len(others)
        records = [record for at, record in enumerate(records) if at not in others]
        decoded, ready = self._quarantine.decode(records), []
        for position, (record, changes) in enumerate(
            zip(records, repair.changes(records, decoded), strict=True)
        ):
            if isinstance(changes, Unrepairable):
                self._skipped[str(changes)] += 1
                continue
            try:
                before = replace(record) if len(self._sample) < _SAMPLE else None
                if changes:
                    self._rewriter.rewrite(record, changes, has_more=decoded.has_more(position))
                ready.append((record, bool(changes)))
                if before:
                    self._sample.append((before, record))
            except Unrepairable as reason:
                self._skipped[str(reason)] += 1
        return ready


def home_keys(quarantine: Quarantine, records: list[QuarantinedRecord]) -> list[bytes | None]:
    if not (records and quarantine.stream.keeps_state):
        return [None] * len(records)
    home, homes = home_of(quarantine.catalog, quarantine.manifest), [record.key for record in records]
    if home.reads_values(homes):
        for version in quarantine.versions:
            homes = home.keys(version.decode(records), homes)
    return homes


#: Beyond any offset of a real journal.
_OFFSETS = 2**62


def rehearse(quarantine: Quarantine, parcels: Iterable[PendingReplay]) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    broken: Counter[tuple[str, str]] = Counter()
    examples: dict[tuple[str, str], str] = {}
    for result in _results(quarantine, parcels):
        for tally in result.tallies.values():
            counts.update(tally.counts)
        for *_, headers in result.outputs[quarantine.topic.name]:
            for one in parse_violations(dict(headers)[h.VIOLATIONS] or b""):
                broken[one.rule, one.field] += 1
                examples.setdefault((one.rule, one.field), one.message)
    return {
        "would_pass": counts["accepted"],
        "duplicates": counts["duplicates"],
        "would_fail": counts["quarantined"],
        "groups": [
            {"rule": rule, "field": field, "count": count, "example": examples[rule, field]}
            for (rule, field), count in broken.most_common()
        ],
    }


def dry_run_gate(quarantine: Quarantine) -> Gate:
    """Under the workspace's contract, with no rate limits and no mask."""
    stream, manifest = quarantine.loaded, quarantine.catalog.applied_manifest(quarantine.loaded)
    versions = versions_of(stream, manifest, quarantine.registry.schema)
    inference = HomeInference(stream, quarantine.catalog, dry_run=True)
    return Gate(stream, manifest, quarantine.decoder, versions=versions, inference=inference)


def _results(quarantine: Quarantine, parcels: Iterable[PendingReplay]) -> Iterator[ProcessorResult]:
    gate = dry_run_gate(quarantine)
    manifest = gate.manifest
    topology = gate_topology(quarantine.cluster, manifest, gate.stream.lifetime_ms)
    with TemporaryDirectory() as folder, closing(StateStores(quarantine.cluster, Path(folder))) as stores:
        stores.restore(topology, range(topology.slots), lambda: None)
        for offset, portion in enumerate(portions(parcels), _OFFSETS):
            states = stores.transactions({})
            yield gate.process(_at_home(portion, manifest.topics.inbox), states)[0]
            for slot, state in states.items():
                if state.changes:
                    stores.apply(slot, StateChanges(now_ms(), state.changes), offset, topology.lifetime_ms)


def _at_home(parcels: list[PendingReplay], inbox: str) -> RecordBatch:
    """As they would arrive there, with their entries closed."""
    now = now_ms()
    for parcel in parcels:
        parcel.command.stage, parcel.command.time = ReplayStage.TAKEN, now
    return RecordBatch(
        topics=[inbox] * len(parcels),
        partitions=[parcel.home for parcel in parcels],
        offsets=list(range(len(parcels))),
        keys=[parcel.key for parcel in parcels],
        values=[parcel.value for parcel in parcels],
        headers=[[*parcel.headers, parcel.command.header] for parcel in parcels],
        timestamps=[now] * len(parcels),
        stamped=np.zeros(len(parcels), dtype=bool),
        time=now,
    )


_COUNTED = ("replayed", "recovered", "failed_again")
_AT_ONCE = 1_000


def replay_records(
    selector: RecordSelector,
    repair: Repair | None = None,
    *,
    rate: float | None = None,
    reason: str = "",
    progress: ProgressCallback = no_progress,
) -> dict[str, Any]:
    """Ready for JSON: the outcomes, or else what the queued commands are `waiting` for."""
    quarantine = selector.quarantine
    with closing(ReplaySpool()) as spool:
        packer = ReplayBuilder(selector, repair, spool)
        packed = packer.pack(progress)
        if not (total := packed["selected"]):
            return {**packed, "waiting": None, **dict.fromkeys((*_COUNTED, "duplicates"), 0)}
        repairs = repair.recorded if repair else {}
        quarantine.audit("replay", records=total, reason=reason, **selector.recorded(), **repairs)
        follower = CommandTracker(quarantine)
        _send(quarantine, packer.later_versions.marked(spool.in_order()), total, rate, progress)
    done = follower.wait(_COUNTED, total, progress)
    if not done["waiting"]:
        done["duplicates"] = max(0, done["replayed"] - done["recovered"] - done["failed_again"])
    return packed | done


def dry_run_replay(selector: RecordSelector, repair: Repair | None = None) -> dict[str, Any]:
    """Ready for JSON: how many would pass, and why the rest would not. Rate limits are not tried."""
    with closing(ReplaySpool()) as spool:
        packer = ReplayBuilder(selector, repair, spool)
        packed = packer.pack(no_progress)
        parcels = packer.later_versions.marked(spool.in_order())
        return packed | rehearse(selector.quarantine, parcels) | {"sample": packer.sample()}


def _send(
    quarantine: Quarantine,
    parcels: Iterator[PendingReplay],
    total: int,
    rate: float | None,
    progress: ProgressCallback,
) -> None:
    """Under a rate, a hundredth of a second's worth at a time."""
    size = min(_AT_ONCE, max(1, int(rate / 100))) if rate else _AT_ONCE
    inbox, due = quarantine.manifest.topics.inbox, 0.0
    with inbox_sender(quarantine) as sender:
        for sent in range(0, total, size):
            if rate:
                due = _paced(due, rate / size)
            progress("sent", sent, total)
            sender.send_all(inbox, _addressed(islice(parcels, size), now_ms()))


def _addressed(
    parcels: Iterator[PendingReplay], now: int
) -> Iterator[tuple[int, bytes | None, bytes | None, Headers]]:
    for parcel in parcels:
        command = parcel.command
        command.time, command.route = now, parcel.route[1:]
        yield parcel.route[0], parcel.key, parcel.value, [*parcel.headers, command.header]


def _paced(due: float, rate: float) -> float:
    """Waits until `due`, and gives the next such time. A stall is not made up for with a burst."""
    now = time.monotonic()
    if due > now:
        time.sleep(due - now)
    return max(due, now - 0.01) + 1 / rate
