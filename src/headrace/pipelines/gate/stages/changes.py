"""For the dedupe stage: which change events are repeats, and which would follow a later version of their row.

The state holds each row's newest version that passed, and a mark for each event that came, quarantined or
not. Most events are new and follow their row's last one: those are found, and stored, a column at a time. A
row with any other event in the batch is taken event by event.
"""

from collections.abc import Sequence
from itertools import repeat
from struct import Struct
from typing import Any, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from headrace.core.kernels import Int64s, Table
from headrace.pipelines.gate.batch import ACCEPTED, DUPLICATE, QUARANTINED, Admit, GateBatch
from headrace.pipelines.gate.row_order import OFFSETS, RowOrder, RowVersion
from headrace.pipelines.gate.stages.superseded import RULE, SUPERSEDED
from headrace.pipelines.gate.stages.transitions import BatchTransitions, SlotChecks
from headrace.pipelines.gate.stale_rows import StaleRows
from headrace.pipelines.state.changes import state_key
from headrace.pipelines.state.entries import KEY_BYTES, Entries, Flags, key_array
from headrace.schemas.debezium.records import DELETE, READ, TOMBSTONE, TRUNCATE, UPDATE, ChangeBatch
from headrace.schemas.model.violations import Violation

#: Names one run of a connector, from its start to its end.
_RUN_HEADER = "__debezium.context.runId"
# No UTF-8 text holds this byte, so no home key gives such a state key.
_ROW = b"\xf7"

#: A row's state is a RowVersion and then flags.
_TIME, _ORIGIN, _LOG, _POSITION, _STEP, _CHANGED, _KIND, _ID, _FLAGS = range(9)
_STATE = Struct("<9q")
_NO_KIND = -1
_NO_STATE = _STATE.pack(*RowVersion(0, 0, kind=_NO_KIND), 0)
#: The flags: the row has had a delete; a tombstone; several tombstones; its last event was an old repeat.
_DELETED, _TOMBSTONED, _TOMBSTONED_AGAIN, _REPEATING = 1, 2, 4, 8
#: An event's mark: the run that last sent it, how often that run did, and how often any one run did.
_MARK = Struct("<IHH")
_FIRST_MARK = 1 << 32 | 1 << 48
#: In place of the position of a held version that may be an old repeat.
_IN_DOUBT = -1

_OLD_TRUNCATE = Violation(RULE, "", "a late truncate would delete newer rows; discard this one")
DOUBTFUL = Violation(
    "log_position",
    "",
    "this event is either an old one sent again, or a change that the log's positions do not show to be new; "
    "replay it if the database has it",
)


def order_changes(batch: GateBatch, admit: Admit | None, transitions: Sequence[BatchTransitions]) -> None:
    """Takes the place of `dedupe` for change events. It looks at quarantined ones too."""
    positions = np.flatnonzero((batch.verdicts.outcomes <= QUARANTINED) & batch.at_home)
    if len(positions):
        events, slots = ChangeEvents(batch), batch.slots[positions]
        for slot in np.flatnonzero(np.bincount(slots)).tolist():
            _SlotChanges(batch, events, slot, positions[slots == slot], transitions, admit).run()


class ChangeEvents:
    """A batch's events, by position. One that did not decode counts as an update with no place in the log."""

    def __init__(self, batch: GateBatch) -> None:
        self._decoded = decoded = cast(ChangeBatch, batch.decoded)
        changes, rows = decoded.changes, decoded.rows
        #: A RowVersion for each.
        self.versions = versions = np.zeros((len(batch), _FLAGS), np.int64)
        versions[:, _TIME], versions[:, _ORIGIN], versions[:, _KIND] = batch.times, batch.origins, UPDATE
        versions[rows, _LOG] = _hashes(changes["log"].cast(pl.Binary).to_arrow())
        for column, name in {_POSITION: "position", _STEP: "index", _CHANGED: "time", _KIND: "kind"}.items():
            versions[rows, column] = changes[name].to_physical().fill_null(0).to_numpy()
        versions[rows, _ID] = decoded.fingerprints(batch.stream.pipeline.dedupe.ignore).view(np.int64)
        for at in np.setdiff1d(batch.verdicts.having(QUARANTINED), rows).tolist():
            versions[at, _ID] = xxh3_64_intdigest(batch.records.values[at] or b"") >> 1
        #: Whether a repeat can be told from a change back to the same values.
        self.named = (versions[:, _POSITION] > 0) | (versions[:, _CHANGED] > 0)
        # A flattened delete that is only JSON's null says no more than a tombstone.
        versions[(versions[:, _KIND] == DELETE) & (versions[:, _ID] == 0) & ~self.named, _KIND] = TOMBSTONE
        versions[:, _ID] = _mixed(*versions[:, _LOG:].T)
        #: What its mark goes by. With no name, only the same record is known again, after a seek.
        self.names = np.where(
            self.named, versions[:, _ID], _mixed(versions[:, _ID], batch.origins, batch.records.stamps)
        )
        self.runs = _hashes(batch.headers.last(_RUN_HEADER)) % 2**32
        self._lacking: pl.DataFrame | None = None

    def lacking(self, position: int) -> frozenset[str]:
        """The columns in which it has a placeholder."""
        frame, rows = self._placeholders, self._decoded.rows
        if not frame.width or position not in rows[(row := rows.searchsorted(position)) : row + 1]:
            return frozenset()
        return frozenset(name for name, lacks in frame.row(int(row), named=True).items() if lacks)

    def lack_any(self, positions: NDArray[np.intp]) -> Flags:
        if not self._placeholders.width:
            return np.zeros(len(positions), bool)
        return np.isin(positions, self._decoded.rows[self._placeholders.to_numpy().any(axis=1)])

    @property
    def _placeholders(self) -> pl.DataFrame:
        if self._lacking is None:
            every = self._decoded.placeholders(self._decoded.reader.columns)
            self._lacking = pl.DataFrame([column for column in every if column.any()])
        return self._lacking


class _SlotChanges:
    """One slot's events, by index in `positions`."""

    def __init__(
        self,
        batch: GateBatch,
        events: ChangeEvents,
        slot: int,
        positions: NDArray[np.intp],
        transitions: Sequence[BatchTransitions],
        admit: Admit | None,
    ) -> None:
        self._batch, self._events, self._slot, self._positions = batch, events, slot, positions
        self._state, self._verdicts, self._order = (
            batch.states[slot],
            batch.verdicts,
            RowOrder(batch.manifest),
        )
        self._versions = events.versions[positions]
        homes = cast(list[bytes], list(map(batch.homes.__getitem__, positions.tolist())))
        self._rows = list(map(state_key, map(_ROW.__add__, homes)))
        self._row_keys = key_array(self._rows)
        self._mark_keys = self._row_keys ^ events.names[positions, None]
        self._marks: list[bytes] = self._mark_keys.view(f"V{KEY_BYTES}").ravel().tolist()
        #: Rows' states and events' marks, as stored and then as changed one by one.
        self._known = self._state.read(self._rows + self._marks)
        self._stale = batch.stale[slot] = StaleRows(self._state, self._order, batch.records.time)
        self._stale.load(self._rows)
        kinds = self._versions[:, _KIND]
        self._checks = SlotChecks(batch, transitions, positions, homes, self._state, admit, kinds)

    def run(self) -> None:
        positions, order = self._positions, np.lexsort(self._row_keys.T)
        begins = np.append(True, np.diff(self._row_keys[order], axis=0).any(axis=1))
        starts, rows = np.flatnonzero(begins), np.empty(len(order), np.intp)
        rows[order] = begins.cumsum() - 1
        states, unusual = self._in_turn(order, starts)
        slow = np.logical_or.reduceat(unusual, starts)
        self._checks.queue(~slow[rows])
        for index in np.flatnonzero(slow[rows]).tolist():
            self._take(index)
        self._checks.finish()
        # A transition or a rate limit may have rejected some of the others.
        failed = np.isin(rows, rows[~slow[rows] & (self._verdicts.outcomes[positions] != ACCEPTED)])
        for index in np.flatnonzero(failed).tolist():
            self._settle(index, self._event(index))
        quick, marks = ~slow[rows], self._events.runs[positions, None] | _FIRST_MARK
        self._state.insert(Entries.of_rows(self._mark_keys[quick], marks[quick]))
        slow[rows[failed]] = True
        self._state.insert(Entries.of_rows(self._row_keys[order[starts[~slow]]], states[~slow]))

    def _in_turn(self, order: NDArray[np.intp], starts: NDArray[np.intp]) -> tuple[Table, Flags]:
        """For events sorted by row: each row's state if they all pass, and those that need a closer look."""
        firsts = map(self._rows.__getitem__, order[starts].tolist())
        packed = b"".join(map(self._known.get, firsts, repeat(_NO_STATE)))
        stored, own = np.frombuffer(packed, "<i8").reshape(-1, _FLAGS + 1), self._versions[order]
        counts, kinds = np.diff(starts, append=len(own)), own[:, _KIND]

        def earlier() -> Table:
            shifted = np.roll(own, 1, axis=0)
            shifted[starts] = stored[:, :_FLAGS]
            return shifted

        before, tombstones = earlier(), kinds == TOMBSTONE
        announced = tombstones & (before[:, _KIND] == DELETE)
        own[tombstones, _ID], own[announced, _LOG:_KIND] = (
            before[tombstones, _ID],
            before[announced, _LOG:_KIND],
        )
        before = earlier()
        ahead, position = own - before, own[:, _POSITION]
        unusual = (ahead[:, _TIME] < 0) | (
            (own[:, _ORIGIN] ^ before[:, _ORIGIN] < OFFSETS) & (ahead[:, _ORIGIN] < 0)
        )
        unusual |= (position > 0) & (np.where(ahead[:, _POSITION], ahead[:, _POSITION], ahead[:, _STEP]) < 0)
        unusual |= ~tombstones & (ahead[:, _ID] == 0)
        ends = np.add.reduceat((kinds == DELETE) | (tombstones & ~announced), starts, dtype=np.int64)
        unusual |= tombstones & ~announced & ((ends > 1) | (stored[:, _FLAGS] > 0)).repeat(counts)
        unusual |= (stored[:, _FLAGS] & _REPEATING > 0).repeat(counts) | self._special()[order]
        if self._checks.may_reject:  # What it lacks may be in an event that they reject.
            unusual |= self._events.lack_any(self._positions[order]) & (counts > 1).repeat(counts)
        flags = np.bitwise_or.reduceat((kinds == DELETE) * _DELETED | tombstones * _TOMBSTONED, starts)
        return np.column_stack([own[starts + counts - 1], stored[:, _FLAGS] | flags]), unusual

    def _special(self) -> Flags:
        """Rejected and replayed events, repeats, those of stale rows, and any up to a truncate."""
        positions, versions, count = self._positions, self._versions, len(self._positions)
        found = (self._verdicts.outcomes[positions] != ACCEPTED) | np.isin(
            positions, list(self._batch.replays)
        )
        found |= np.fromiter(map(self._known.__contains__, self._marks), bool, count)
        found |= pl.Series(self._mark_keys[:, 0]).is_duplicated().to_numpy()
        if self._stale.held:
            found |= np.fromiter(map(self._stale.held.__contains__, self._rows), bool, count)
        truncates = [*versions[versions[:, _KIND] == TRUNCATE], *filter(None, [self._stale.truncate])]
        if truncates:
            time, changed = np.max(truncates, axis=0)[[_TIME, _CHANGED]]
            found |= (versions[:, _TIME] <= time) | (
                (versions[:, _CHANGED] <= changed) & (versions[:, _CHANGED] > 0)
            )
        return np.asarray(found)

    # One event at a time.

    def _newest(self, index: int) -> tuple[RowVersion, int]:
        *version, flags = _STATE.unpack(self._known.get(self._rows[index], _NO_STATE))
        return RowVersion(*version), flags

    def _last(self, index: int) -> RowVersion:
        """The row's last event that was no repeat, whether it passed or not."""
        held = self._stale.held.get(self._rows[index])
        return held[-1].version if held else self._newest(index)[0]

    def _event(self, index: int) -> RowVersion:
        event = RowVersion(*self._versions[index].tolist())
        if event.kind != TOMBSTONE:
            return event
        if (last := self._last(index)).kind == DELETE:
            return last._replace(time=event.time, origin=event.origin, kind=TOMBSTONE)
        return event._replace(id=last.id)

    def _write(self, key: bytes, value: bytes) -> None:
        self._known[key] = self._state.changes[key] = value

    def _take(self, index: int) -> None:
        at, row, event, verdicts = (
            self._positions.item(index),
            self._rows[index],
            self._event(index),
            self._verdicts,
        )
        is_replay = at in self._batch.replays
        is_repeat = not is_replay and self._is_repeat(index, event)
        if is_replay or is_repeat:  # If it is held, this is another attempt, in the place of the first.
            held = (one.version for one in self._stale.held.get(row, ()))
            alike = (
                one
                for one in held
                if one.arrival == event.arrival or (is_repeat and one[_KIND:] == event[_KIND:])
            )
            first = next(alike, None)
            if is_repeat and not (first and first.position != _IN_DOUBT):
                return self._drop(index, event)
            event = first or event
        if not is_replay and self._is_doubtful(index, event):
            event = event._replace(position=_IN_DOUBT)
            verdicts.reject(at, [DOUBTFUL])
        elif verdicts.outcomes[at] == ACCEPTED:
            if is_replay and event.kind == TRUNCATE:
                verdicts.reject(at, [_OLD_TRUNCATE])
            elif self._is_old(index, event, lagging=not is_replay):
                verdicts.reject(at, [SUPERSEDED["yes"]])
            elif is_replay and event[_LOG:] == self._newest(index)[0][_LOG:]:
                verdicts.outcomes[at] = DUPLICATE
            elif not (lost := self._lost(index, event)) or verdicts.break_rules(at, lost):
                self._checks.accept(index)
        if is_repeat and verdicts.outcomes[at] != ACCEPTED:
            return self._drop(index, event)
        return self._settle(index, event)

    def _is_repeat(self, index: int, event: RowVersion) -> bool:
        """Also marks the event."""
        at, key, (_, flags), last = (
            self._positions.item(index),
            self._marks[index],
            self._newest(index),
            self._last(index),
        )
        run, named = self._events.runs.item(at), self._events.named.item(at)
        earlier_run, times, most = _MARK.unpack(self._known.get(key, bytes(_MARK.size)))
        times = min(times + 1, 0xFFFF) if run == earlier_run else 1
        self._write(key, _MARK.pack(run, times, max(times, most)))
        if event.kind == TRUNCATE:
            return bool(most) or (bool(self._stale.truncate) and self._is_old(index, event, lagging=False))
        if event.kind == TOMBSTONE:
            # Where deletes precede tombstones, one that comes alone is old, unless compaction took its delete.
            alone = flags & _DELETED and last.kind != DELETE and not self._batch.stream.pipeline.compacted
            return bool(most or (not named and (alone or flags & _REPEATING or last.kind == TOMBSTONE)))
        is_later = self._order.arrived_later(event, last)
        if event.id == last.id and last.kind == TOMBSTONE and event.kind != DELETE:
            # The tombstone before it may have been an old one, which nothing could show.
            return bool(most) and not (is_later and flags & _TOMBSTONED_AGAIN)
        if event.id == last.id:
            return True
        # A row can change back at one place in the log. The run tells that from a repeat.
        in_place = event[_LOG:_KIND] == last[_LOG:_KIND] and event.kind != READ and last.kind != TOMBSTONE
        return bool(most) and not (in_place and is_later and (times > most or not event.position))

    def _is_doubtful(self, index: int, event: RowVersion) -> bool:
        (newest, flags), at = self._newest(index), self._positions.item(index)
        if event.kind == TOMBSTONE and not self._events.named[at]:
            return event.position == _IN_DOUBT or bool(flags & _DELETED and self._last(index).kind != DELETE)
        is_timed, order = event.changed and newest.changed, self._order
        return not is_timed and order.follows(newest, event) and order.arrived_later(event, newest)

    def _is_old(self, index: int, event: RowVersion, lagging: bool) -> bool:
        """With `lagging`, an event that only a faster partition has put behind a truncate is not."""
        newest, truncate, order, moves = (
            self._newest(index)[0],
            self._stale.truncate,
            self._order,
            self._batch.manifest.moves,
        )
        if truncate and (order.follows(truncate, event) or truncate.id == event.id):
            is_read_again = len(moves) > 1 and truncate.time <= moves[-1].time
            if not lagging or is_read_again or order.arrived_later(event, truncate):
                return True
        return newest.kind != _NO_KIND and order.follows(newest, event)

    def _lost(self, index: int, event: RowVersion) -> list[Violation]:
        """For each column that consumers would never get, since only an open record has its value."""
        held, lost = self._stale.held.get(self._rows[index], ()), set[str]()
        lacking = self._events.lacking(self._positions.item(index)) if held else frozenset()
        for one in held:
            if lost == lacking or one.version.arrival == event.arrival:
                break
            if one.entry < 0 or self._batch.open_sets[self._slot][one.entry]:
                lost |= lacking - one.lacking
        message = (
            "the value is in an earlier event of this row, which is in quarantine; replay the two together"
        )
        return [Violation("placeholder", name, message) for name in sorted(lost)]

    def _drop(self, index: int, event: RowVersion) -> None:
        self._verdicts.outcomes[self._positions[index]] = DUPLICATE
        newest, flags = self._newest(index)
        if event.kind != TOMBSTONE and event.id == newest.id:  # So what came before it was a redelivery too.
            self._stale.supersede(self._rows[index], lambda held: held.position == _IN_DOUBT)
        if event.kind not in (READ, TOMBSTONE):
            flags = flags & ~_REPEATING | _REPEATING * (event.id != self._last(index).id)
        self._write(self._rows[index], _STATE.pack(*newest, flags))

    def _settle(self, index: int, event: RowVersion) -> None:
        """Stores what has become of an event that is no repeat."""
        at, row, (newest, flags) = self._positions.item(index), self._rows[index], self._newest(index)
        is_replay = at in self._batch.replays
        if self._verdicts.outcomes[at] != QUARANTINED:
            newest = event._replace(position=max(event.position, 0))
            self._stale.passed(row, event)
            if event.kind == TRUNCATE:
                self._stale.end_all(event)
            elif event.kind == TOMBSTONE:
                flags |= _TOMBSTONED_AGAIN if flags & _TOMBSTONED else _TOMBSTONED
        elif self._is_old(index, event, lagging=False) or self._batch.is_superseded(at):
            self._stale.refuse(at)
        else:
            self._stale.hold(row, event, at, self._events.lacking(at))
        flags |= _DELETED * (event.kind == DELETE)
        self._write(row, _STATE.pack(*newest, flags if is_replay else flags & ~_REPEATING))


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
