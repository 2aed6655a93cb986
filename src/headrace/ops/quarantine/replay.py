"""`quarantine replay`: sending quarantined records through the gate again, and the dry run of that.

A replay is safe to repeat, to interrupt, and to run beside another. Nothing is sent until every record has
been read and repaired.
"""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import compress, islice, repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from msgspec.structs import replace

from headrace.catalog.inferred_home import home_of
from headrace.catalog.quarantine import ReplayStage, row_state_of
from headrace.config.units import milliseconds
from headrace.contracts.home_key import home_partitions
from headrace.core.clock import now_ms
from headrace.kafka import headers as h
from headrace.kafka.records import record_bytes, usable_bytes
from headrace.ops.quarantine.commands import CommandTracker, InboxSender, ProgressCallback, no_progress
from headrace.ops.quarantine.export import shown_values
from headrace.ops.quarantine.later_versions import LaterVersions
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.quarantine.record import QuarantinedBatch, batched, parse_violations
from headrace.ops.quarantine.repair import Repair
from headrace.ops.quarantine.rewriter import RecordRewriter
from headrace.ops.quarantine.selection import RecordSelector
from headrace.ops.quarantine.spool import PendingReplay, ReplaySpool
from headrace.pipelines.gate.offline import dry_run_gate
from headrace.pipelines.processor.api import ProcessorResult, gate_topology
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.processor.stores import StateStores
from headrace.pipelines.state.changes import StateChanges

_COUNTED = ("replayed", "recovered", "failed_again")
_MAX_SEND_RECORDS = 1_000
_SAMPLE_RECORDS = 5
#: Beyond any offset of a real journal.
_DRY_RUN_OFFSET = 2**62

_GONE = "quarantined by reference, and the source no longer holds the record"
_TOO_BIG = "too big for the inbox; make it smaller with --set"
_OTHER_VERSION = "of the other major version; repair those by themselves, with --version"
_UNMATCHED = "named in the file, and not open or not chosen"


def replay_records(
    selector: RecordSelector,
    repair: Repair | None = None,
    *,
    rate: float | None = None,
    reason: str = "",
    progress: ProgressCallback = no_progress,
) -> dict[str, Any]:
    """Blocks, and returns the outcomes for JSON; or else, under `waiting`, why the replays stay queued."""
    quarantine = selector.quarantine
    with closing(ReplaySpool()) as spool:
        builder = _ReplayBuilder(selector, repair, spool)
        report = builder.build(progress)
        if not (total := report["selected"]):
            return {**report, "waiting": None, **dict.fromkeys((*_COUNTED, "duplicates"), 0)}
        repairs = repair.recorded if repair else {}
        quarantine.audit("replay", records=total, reason=reason, **selector.recorded(), **repairs)
        tracker = CommandTracker(quarantine)
        with InboxSender(quarantine) as sender:
            replays = builder.replays()
            for sent, size in _paced(total, rate):
                progress("sent", sent, total)
                batch = map(PendingReplay.addressed, islice(replays, size), repeat(now_ms()))
                sender.send_all(sender.inbox, batch)
    done = tracker.wait(_COUNTED, total, progress)
    if not done["waiting"]:
        done["duplicates"] = max(0, done["replayed"] - done["recovered"] - done["failed_again"])
    return report | done


def dry_run_replay(selector: RecordSelector, repair: Repair | None = None) -> dict[str, Any]:
    """For JSON: how many would pass, and why the rest would not. Writes nothing, and tries no rate limit."""
    counts, broken, examples = Counter[str](), Counter[tuple[str, str]](), dict[tuple[str, str], str]()
    with closing(ReplaySpool()) as spool:
        builder = _ReplayBuilder(selector, repair, spool)
        report = builder.build(no_progress)
        for result in _dry_run(selector.quarantine, builder.replays()):
            for tally in result.tallies.values():
                counts.update(tally.counts)
            for *_, headers in result.outputs[selector.quarantine.topic.name]:
                for one in parse_violations(dict(headers)[h.VIOLATIONS] or b""):
                    broken[one.rule, one.field] += 1
                    examples.setdefault((one.rule, one.field), one.message)
    return report | {
        "would_pass": counts["accepted"],
        "duplicates": counts["duplicates"],
        "would_fail": counts["quarantined"],
        "groups": [
            {"rule": rule, "field": field, "count": count, "example": examples[rule, field]}
            for (rule, field), count in broken.most_common()
        ],
        "sample": builder.sample(),
    }


def home_keys(quarantine: Quarantine, records: QuarantinedBatch) -> list[bytes | None]:
    """None for a record that has none, and for all in a stream that needs no homes."""
    if records and quarantine.stream.pipeline.cdc:
        headers = [record.headers for record in records]
        return quarantine.homes(quarantine.decode(records), [record.key for record in records], headers)
    if not (records and quarantine.stream.keeps_state):
        return [None] * len(records)
    home, keys = home_of(quarantine.catalog, quarantine.manifest), [record.key for record in records]
    if home.reads_values(keys):
        for version in quarantine.versions:
            keys = home.keys(version.decode(records), keys)
    return keys


class _ReplayBuilder:
    """Reads the selected records, repairs them, and fills the spool with their replays."""

    def __init__(self, selector: RecordSelector, repair: Repair | None, spool: ReplaySpool) -> None:
        self._selector, self._repair, self._spool = selector, repair, spool
        self._quarantine = quarantine = selector.quarantine
        self._rewriter, self._later_versions = RecordRewriter(quarantine), LaterVersions(quarantine)
        self._skipped, self._notes = Counter[str](), {"older_than_window": 0, "repaired_before": 0}
        #: The first few repaired records, each before and after.
        self._sample: list[QuarantinedBatch] = []
        self._any_moved = False

    def build(self, progress: ProgressCallback) -> dict[str, Any]:
        """Returns how many records were selected, and how many were skipped for which reason."""
        seen = 0
        for records in self._selector.selected():
            self._add(list(filter(self._repair.covers, records)) if self._repair else records)
            progress("read", seen := seen + len(records), None)
        self._skipped[_UNMATCHED] = self._repair.unmatched() if self._repair else 0
        # A record that `erase` is moving may have been read twice.
        selected = sum(1 for _ in self._spool.in_order()) if self._any_moved else self._spool.added
        return {"selected": selected, "skipped": dict(+self._skipped), **self._notes}

    def replays(self) -> Iterator[PendingReplay]:
        """In order. Take each only when it is about to be sent, since it holds a search's fresh result."""
        return self._later_versions.marked(self._spool.in_order())

    def sample(self) -> list[dict[str, Any]]:
        """It includes unchanged records, so it does not give away whether a masked value was changed."""
        display = self._selector.display
        shown = ((pair[0].id, *shown_values(self._quarantine, pair, display)) for pair in self._sample)
        return [{"id": id, "before": before, "after": after} for id, before, after in shown]

    def _add(self, records: QuarantinedBatch) -> None:
        quarantine, stream, manifest = self._quarantine, self._quarantine.stream, self._quarantine.manifest
        quarantine.load_referenced(records)
        records = self._keep([one for one in records if one.loaded], records, _GONE)
        self._any_moved = self._any_moved or any(h.MOVED in one.named for one in records)
        if self._repair and records:
            records = self._repaired(records, self._repair)
        room = usable_bytes(manifest.limits.inbox_bytes)
        fitting = [one for one in records if record_bytes(one.key, one.value, one.headers) <= room]
        records = self._keep(fitting, records, _TOO_BIG)
        keys = home_keys(quarantine, records)
        replays = [
            PendingReplay(
                one.key, one.value, one.headers, one.command("replay"), key, one.slot if home < 0 else home
            )
            for one, key, home in zip(records, keys, home_partitions(keys, manifest.partitions), strict=True)
        ]
        for record, replay in zip(records, replays, strict=True):
            replay.command.cell = record.cell  # For a dry run. The gate puts in the one that it has by then.
        # In a table, the gate knows for good whether a later version has passed.
        unknown = [not row_state_of(one.cell) for one in records]
        self._later_versions.add(list(compress(records, unknown)), list(compress(replays, unknown)))
        self._notes["repaired_before"] += sum(one.original is not None for one in records)
        if stream.has_primary_key:
            window_start = now_ms() - milliseconds(stream.pipeline.dedupe.window)
            self._notes["older_than_window"] += sum(
                one.arrived < window_start for one in compress(records, unknown)
            )
        self._spool.add(replays)

    def _keep(self, kept: QuarantinedBatch, records: QuarantinedBatch, why_not: str) -> QuarantinedBatch:
        self._skipped[why_not] += len(records) - len(kept)
        return kept

    def _repaired(self, records: QuarantinedBatch, repair: Repair) -> QuarantinedBatch:
        """Changes the records in place, and returns those that could be repaired."""
        values, headers = [one.value for one in records], [one.headers for one in records]
        others = [one for one in self._quarantine.versions if one is not self._quarantine]
        of_others = {at for version in others for at in version.own_positions(values, headers)}
        same_version = [one for at, one in enumerate(records) if at not in of_others]
        records = self._keep(same_version, records, _OTHER_VERSION)
        decoded = self._quarantine.decode(records)
        changes = repair.changes(records, decoded)
        before = list(map(replace, records)) if len(self._sample) < _SAMPLE_RECORDS else []
        failed = self._rewriter.rewrite(records, decoded, changes)
        self._skipped.update(failed[at] for at in sorted(failed))
        pairs = ([one, records[at]] for at, one in enumerate(before) if at not in failed)
        self._sample += islice(pairs, _SAMPLE_RECORDS - len(self._sample))
        return [one for at, one in enumerate(records) if at not in failed]


def _paced(total: int, rate: float | None) -> Iterator[tuple[int, int]]:
    """Yields how many records have been sent, and how many to send now.

    Under a rate that is a hundredth of a second's worth, after a sleep. No burst makes up for a stall.
    """
    size, due = min(_MAX_SEND_RECORDS, max(1, int(rate / 100))) if rate else _MAX_SEND_RECORDS, 0.0
    for sent in range(0, total, size):
        if rate:
            if due > (now := time.monotonic()):
                time.sleep(due - now)
            due = max(due, now - 0.01) + size / rate
        yield sent, size


def _dry_run(quarantine: Quarantine, replays: Iterator[PendingReplay]) -> Iterator[ProcessorResult]:
    """Runs the gate's own stages over a private copy of its state."""
    gate = dry_run_gate(quarantine.current, quarantine.catalog, quarantine.registry.schema)
    topology = gate_topology(quarantine.cluster, gate.manifest, gate.stream.lifetime_ms)
    with TemporaryDirectory() as folder, closing(StateStores(quarantine.cluster, Path(folder))) as stores:
        stores.restore(topology, range(topology.slots), lambda: None)
        for offset, batch in enumerate(batched(replays), _DRY_RUN_OFFSET):
            states = stores.transactions({})
            yield gate.process(_inbox_batch(batch, gate.manifest.topics.inbox), states)[0]
            for slot, state in states.items():
                if written := state.written():
                    stores.apply(slot, StateChanges(now_ms(), written), offset, topology.lifetime_ms)


def _inbox_batch(replays: list[PendingReplay], inbox: str) -> RecordBatch:
    """The replays as they would reach their home slots, with their quarantine entries already closed."""
    now, count = now_ms(), len(replays)
    for one in replays:
        one.command.stage, one.command.time = ReplayStage.TAKEN, now
    return RecordBatch(
        topics=[inbox] * count,
        partitions=[one.home for one in replays],
        offsets=list(range(count)),
        keys=[one.key for one in replays],
        values=[one.value for one in replays],
        headers=[[*one.headers, one.command.header] for one in replays],
        timestamps=[now] * count,
        stamped=np.zeros(count, dtype=bool),
        time=now,
    )
