"""For `changes`: a batch's change events as columns, and those that simply follow their row's last one."""

import re
from functools import cached_property
from struct import Struct
from typing import Any, cast

import numpy as np
import polars as pl
from xxhash import xxh3_64_intdigest

from headrace.core.kernels import Int64s, Table
from headrace.pipelines.gate.batch import QUARANTINED, GateBatch
from headrace.pipelines.gate.row_order import OFFSETS, RowVersion
from headrace.pipelines.state.entries import Flags
from headrace.schemas.debezium.records import DELETE, READ, TOMBSTONE, UPDATE, ChangeBatch
from headrace.schemas.debezium.rows import RowSchema

#: Names one run of a connector, from its start to its end.
_RUN_HEADER = "__debezium.context.runId"

#: A row's state is a RowVersion and then flags.
TIME, ORIGIN, LOG, POSITION, STEP, CHANGED, KIND, ID, FLAGS = range(9)
STATE = Struct("<9q")
#: Further kinds: a row with no event yet; an event that did not decode, where a tombstone follows a delete.
NO_KIND, UNREAD = -1, -2
#: The fields by which an event can be a delete, in JSON.
_DELETE_FIELDS = re.compile(rb'"(before|__deleted)"')
NO_STATE = STATE.pack(*RowVersion(0, 0, kind=NO_KIND), 0)
#: The flags: the row has had a delete; a tombstone; several tombstones; its last event was an old repeat.
DELETED, TOMBSTONED, TOMBSTONED_AGAIN, REPEATING = 1, 2, 4, 8


class ChangeEvents:
    """A batch's events, by position. One that did not decode has no place in the log."""

    def __init__(self, batch: GateBatch) -> None:
        self._decoded = decoded = cast(ChangeBatch, batch.decoded)
        changes, rows = decoded.changes, decoded.rows
        #: A RowVersion for each.
        self.versions = versions = np.zeros((len(batch), FLAGS), np.int64)
        versions[:, TIME], versions[:, ORIGIN], versions[:, KIND] = batch.times, batch.origins, UPDATE
        versions[rows, LOG] = _hashes(changes["log"].cast(pl.Binary).to_arrow())
        for column, name in {POSITION: "position", STEP: "index", CHANGED: "time", KIND: "kind"}.items():
            versions[rows, column] = changes[name].to_physical().fill_null(0).to_numpy()
        versions[rows, ID] = decoded.fingerprints(batch.stream.pipeline.dedupe.ignore).view(np.int64)
        row = cast(RowSchema, decoded.reader)
        has_deletes = bool(row.form) and not {"before", "__deleted"}.isdisjoint(row.event.paths)
        for at in np.setdiff1d(batch.verdicts.having(QUARANTINED), rows).tolist():
            versions[at, ID] = xxh3_64_intdigest(value := batch.records.values[at] or b"") >> 1
            if value and (has_deletes or (not row.form and _DELETE_FIELDS.search(value))):
                versions[at, KIND] = UNREAD
        #: Whether a repeat can be told from a change back to the same values.
        self.named = (versions[:, POSITION] > 0) | (versions[:, CHANGED] > 0)
        # A flattened delete that is only JSON's null says no more than a tombstone.
        versions[(versions[:, KIND] == DELETE) & (versions[:, ID] == 0) & ~self.named, KIND] = TOMBSTONE
        versions[:, ID] = _mixed(*versions[:, LOG:].T)
        #: What its mark goes by. With no name, a snapshot's row is known again by its values, and of other
        #: events only the same record, after a seek.
        self.names = np.where(
            self.named | (versions[:, KIND] == READ),
            versions[:, ID],
            _mixed(versions[:, ID], batch.origins, batch.records.stamps),
        )
        self.runs = _hashes(batch.headers.last(_RUN_HEADER)) % 2**32

    def lacking(self, position: int) -> frozenset[str]:
        """The columns in which it has a placeholder."""
        return frozenset(name for name, marks in self._placeholders.items() if marks[position])

    @cached_property
    def _placeholders(self) -> dict[str, Flags]:
        decoded, found = self._decoded, {}
        big = [
            name
            for name, dtype in decoded.reader.columns.items()
            if not (dtype.is_numeric() or dtype.is_temporal())
        ]
        for column in filter(pl.Series.any, decoded.placeholders(big)):
            found[column.name] = np.zeros(len(self.versions), bool)
            found[column.name][decoded.rows] = column.to_numpy()
        return found


class EventsInTurn:
    """What one slot's events would do if each passed. All is by index, and -1 stands for no event."""

    def __init__(self, versions: Table, rows: Table, stored: bytes) -> None:
        """For each event, `rows` has its row's key, and `stored` that row's state before the batch."""
        count, order = len(rows), np.lexsort(rows.T)
        begins = np.append(True, np.diff(rows[order], axis=0).any(axis=1))
        starts, turns = np.flatnonzero(begins), np.argsort(order)
        counts = np.diff(starts, append=count)
        #: The events of the same row.
        self.previous = np.where(begins, -1, np.roll(order, 1))[turns]
        self.following = np.where(np.roll(begins, -1), -1, np.roll(order, -1))[turns]
        self.last = order[starts + counts - 1].repeat(counts)[turns]

        def so_far(marks: Flags) -> Int64s:
            """How many of its row's events are marked, up to each."""
            sums = marks[order].cumsum()
            return np.asarray((sums - (sums - marks[order])[starts].repeat(counts))[turns])

        before, has_previous = np.frombuffer(stored, "<i8").reshape(count, -1).copy(), self.previous >= 0
        #: The row's state after each.
        self.states = own = np.column_stack([versions, before[:, FLAGS]])
        deletes, tombstones = own[:, KIND] == DELETE, own[:, KIND] == TOMBSTONE
        before[has_previous] = own[self.previous[has_previous]]
        lone = tombstones & (before[:, KIND] != DELETE)
        own[tombstones, ID] = before[tombstones, ID]
        own[tombstones & ~lone, LOG:KIND] = before[tombstones & ~lone, LOG:KIND]
        before[has_previous] = own[self.previous[has_previous]]
        ahead, flags = own - before, own[:, FLAGS]
        #: Those that are behind the event before them or equal to it, and tombstones that may be repeats.
        self.unusual = (ahead[:, TIME] < 0) | (~tombstones & (ahead[:, ID] == 0))
        self.unusual |= (own[:, ORIGIN] ^ before[:, ORIGIN] < OFFSETS) & (ahead[:, ORIGIN] < 0)
        self.unusual |= (own[:, POSITION] > 0) & (
            np.where(ahead[:, POSITION], ahead[:, POSITION], ahead[:, STEP]) < 0
        )
        self.unusual |= lone & ((flags > 0) | (so_far(deletes | tombstones) > 1))
        self.unusual |= ~has_previous & (flags & REPEATING > 0)
        flags |= (so_far(deletes) > 0) * DELETED | (so_far(tombstones) > 0) * TOMBSTONED


def _hashes(values: Any) -> Int64s:
    """For an Arrow column of few distinct values. A null has 0."""
    distinct = values.dictionary_encode()
    hashes = np.array([*map(xxh3_64_intdigest, distinct.dictionary.to_pylist()), 0], np.uint64)
    return cast(Int64s, hashes.view(np.int64)[distinct.indices.fill_null(-1)])


def _mixed(*columns: Int64s) -> Int64s:
    """One hash for each row. Stored state depends on it."""
    mixed = np.ones(len(columns[0]), np.int64)
    for column in columns:
        mixed = (mixed ^ column) * 0x2545F4914F6CDD1D
        mixed ^= mixed >> 29 & 2**35 - 1
    return mixed
