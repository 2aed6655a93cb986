"""For the dedupe stage: which change events are repeats, and which would follow a later version of their row.

The state holds each row's newest version that passed, and a mark for each event that came, quarantined or
not. Most events are new and follow their row's last one: `change_columns` finds those, and they are stored a
column at a time. The unusual ones are taken one by one.
"""

from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import repeat, takewhile
from struct import Struct
from typing import cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

from headrace.pipelines.gate.batch import ACCEPTED, DUPLICATE, QUARANTINED, Admit, GateBatch
from headrace.pipelines.gate.row_order import RowOrder, RowVersion
from headrace.pipelines.gate.stages.change_columns import (
    CHANGED,
    DELETED,
    FLAGS,
    KIND,
    LOG,
    NO_KIND,
    NO_STATE,
    REPEATING,
    STATE,
    TIME,
    TOMBSTONED,
    TOMBSTONED_AGAIN,
    UNREAD,
    ChangeEvents,
    EventsInTurn,
)
from headrace.pipelines.gate.stages.superseded import RULE, SUPERSEDED
from headrace.pipelines.gate.stages.transitions import BatchTransitions, SlotChecks
from headrace.pipelines.gate.stale_rows import HeldVersion, StaleRows
from headrace.pipelines.state.changes import state_key
from headrace.pipelines.state.entries import KEY_BYTES, Entries, Flags, key_array
from headrace.schemas.debezium.records import CREATE, DELETE, READ, TOMBSTONE, TRUNCATE
from headrace.schemas.model.violations import Violation

# No UTF-8 text holds this byte, so no home key gives such a state key.
_ROW = b"\xf7"

#: An event's mark: the run that last sent it, how often that run did, and how often any one run did.
_MARK = Struct("<IHH")
_FIRST_MARK = 1 << 32 | 1 << 48
#: In place of the position of a held version that may be an old repeat.
_IN_DOUBT = -1

#: On the create by which a row gets a new primary key.
_OLD_KEY = "__debezium.oldkey"

#: The kinds that a tombstone belongs to.
_DELETES = DELETE, UNREAD

PLACEHOLDER, _LOG_POSITION, OPEN_DELETE = "placeholder", "log_position", "open_delete"
#: These go by a row's other events, whatever the contract says.
ORDER_RULES = RULE, PLACEHOLDER, _LOG_POSITION, OPEN_DELETE
_BEHIND_DELETE = Violation(
    OPEN_DELETE,
    "",
    "this tombstone's delete is in quarantine; replay the two together, or discard that one and replay this",
)
_OLD_TRUNCATE = Violation(RULE, "", "a late truncate would delete newer rows; discard this one")
_DOUBTFUL = Violation(
    _LOG_POSITION,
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


def _may_repeat_delete(flags: int) -> bool:
    """Whether the row's old events are coming again, and a delete may be among them."""
    return bool(flags & REPEATING and flags & (DELETED | TOMBSTONED))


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
        #: The stored states of rows, and the marks of events.
        self._known = self._state.read(self._rows + self._marks)
        #: By mark: the index of a usual event that comes again in the batch.
        self._firsts: dict[bytes, int] = {}
        #: The indices of snapshot rows with no name, whose values an earlier run of the connector has sent.
        self._read_before = set[int]()
        #: The states of the rows that have an unusual event.
        self._taken: dict[bytes, tuple[RowVersion, int]] = {}
        self._stale = batch.stale[slot] = StaleRows(self._state, self._order, batch.records.time)
        self._stale.load(self._rows)
        kinds = self._versions[:, KIND].copy()
        kinds[(kinds == CREATE) & batch.headers.has(_OLD_KEY)[positions]] = READ  # It may be in any state.
        self._checks = SlotChecks(batch, transitions, positions, homes, self._state, admit, kinds)

    def run(self) -> None:
        """An event that leaves its row in another state than `turns` foresaw makes the next one unusual."""
        stored = b"".join(map(self._known.get, self._rows, repeat(NO_STATE)))
        turns, checks = EventsInTurn(self._versions, self._row_keys, stored), self._checks
        unusual, taken = turns.unusual | self._special(turns), set[int]()
        waiting = [*np.flatnonzero(unusual).tolist(), len(unusual)]
        checks.queue(~unusual)
        while (index := checks.until(waiting[0])) < len(unusual):
            if (previous := turns.previous.item(index)) >= 0 and previous not in taken:
                self._catch_up(turns, previous)
            if index == waiting[0]:
                self._take(heappop(waiting))
            else:  # A transition or a rate limit has rejected it.
                self._settle(index, self._event(index))
            taken.add(index)
            if (following := turns.following.item(index)) < 0 or unusual[following]:
                continue
            if not self._is_as_foreseen(index, RowVersion(*turns.states[index, :FLAGS].tolist())):
                unusual[following] = True
                heappush(waiting, following)
        checks.finish()
        for last in set(turns.last[list(taken)].tolist()) - taken:
            self._catch_up(turns, last)
        lasts, marks = turns.following < 0, self._events.runs[self._positions, None] | _FIRST_MARK
        self._state.insert(Entries.of_rows(self._mark_keys[~unusual], marks[~unusual]))
        self._state.insert(Entries.of_rows(self._row_keys[lasts], turns.states[lasts]))
        self._state.changes |= {row: STATE.pack(*one, flags) for row, (one, flags) in self._taken.items()}

    def _special(self, turns: EventsInTurn) -> Flags:
        """Rejected and replayed events, repeats, a stale row's first, and any up to a truncate."""
        positions, versions, count = self._positions, self._versions, len(self._positions)
        found = self._verdicts.outcomes[positions] != ACCEPTED
        found |= np.isin(positions, list(self._batch.replays))
        found |= np.fromiter(map(self._known.__contains__, self._marks), bool, count)
        halves = pl.Series(self._mark_keys[:, 0])
        found |= ~(firsts := halves.is_first_distinct().to_numpy())
        copied = np.flatnonzero(firsts & ~found & halves.is_duplicated().to_numpy())
        self._firsts = {self._marks[index]: index for index in copied.tolist()}
        if held := self._stale.held:
            found |= np.fromiter(map(held.__contains__, self._rows), bool, count) & (turns.previous < 0)
        if truncates := [*versions[versions[:, KIND] == TRUNCATE], *filter(None, [self._stale.truncate])]:
            time, changed = np.max(truncates, axis=0)[[TIME, CHANGED]]
            found |= (versions[:, TIME] <= time) | (
                (versions[:, CHANGED] <= changed) & (versions[:, CHANGED] > 0)
            )
        return np.asarray(found)

    def _catch_up(self, turns: EventsInTurn, index: int) -> None:
        """Takes the state that this event, a usual one, has left."""
        *version, flags = turns.states[index].tolist()
        self._taken[self._rows[index]] = RowVersion(*version), (flags | self._newest(index)[1]) & ~REPEATING

    def _is_as_foreseen(self, index: int, foreseen: RowVersion) -> bool:
        newest, flags = self._newest(index)
        if flags & REPEATING or self._stale.held.get(self._rows[index]) or newest[LOG:] != foreseen[LOG:]:
            return False
        return not self._order.arrived_later(newest, foreseen)

    def _newest(self, index: int) -> tuple[RowVersion, int]:
        if (row := self._rows[index]) not in self._taken:
            *version, flags = STATE.unpack(self._known.get(row, NO_STATE))
            self._taken[row] = RowVersion(*version), flags
        return self._taken[row]

    def _last(self, index: int) -> RowVersion:
        """The row's last event that was no repeat, whether it passed or not."""
        return self._stale.last(self._rows[index]) or self._newest(index)[0]

    def _last_certain(self, index: int) -> RowVersion:
        """As `_last`, but for those that are in doubt."""
        held = self._stale.held.get(self._rows[index])
        versions = (one.version for one in reversed(held.values())) if held else ()
        return next((one for one in versions if one.position != _IN_DOUBT), self._newest(index)[0])

    def _event(self, index: int) -> RowVersion:
        event = RowVersion(*self._versions[index].tolist())
        if event.kind != TOMBSTONE:
            return event
        if (last := self._last(index)).kind in _DELETES:
            return last._replace(time=event.time, origin=event.origin, kind=TOMBSTONE)
        return event._replace(id=last.id)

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
            first = self._stale.attempt(row, event, is_repeat)
            if is_repeat and not (first and first.position != _IN_DOUBT):
                return self._drop(index, event)
            if is_repeat and first:
                self._end_doubts(index, event)
            if first and first.kind != UNREAD:
                event = first
            if event.kind == TOMBSTONE and first and (newest := self._newest(index)[0]).kind == DELETE:
                event = newest._replace(time=event.time, origin=event.origin, kind=TOMBSTONE)
        if not (is_replay or (is_repeat and event.kind == TOMBSTONE)) and self._is_doubtful(index, event):
            event = event._replace(position=_IN_DOUBT)
            verdicts.reject(at, [_DOUBTFUL])
        elif verdicts.outcomes.item(at) == ACCEPTED:
            if is_replay and event.kind == TRUNCATE:
                verdicts.reject(at, [_OLD_TRUNCATE])
            elif self._is_old(index, event, lagging=not is_replay):
                verdicts.reject(at, [SUPERSEDED["yes"]])
            elif is_replay and event[LOG:] == self._newest(index)[0][LOG:]:
                verdicts.outcomes[at] = DUPLICATE
            elif not (lost := self._lost(index, event)) or verdicts.break_rules(at, lost):
                self._checks.accept(index)
        if is_repeat and verdicts.outcomes.item(at) != ACCEPTED:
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
        if not most and (first := self._firsts.get(key, index)) < index:
            earlier_run, times, most = self._events.runs.item(self._positions[first]), 1, 1
        times = min(times + 1, 0xFFFF) if run == earlier_run else 1
        self._known[key] = self._state.changes[key] = _MARK.pack(run, times, max(times, most))
        if event.kind == TRUNCATE:
            return bool(most) or (bool(self._stale.truncate) and self._is_old(index, event, lagging=False))
        if event.kind == TOMBSTONE:
            # Where deletes precede tombstones, a lone one is old, unless compaction took its delete.
            alone = (
                flags & DELETED and last.kind not in _DELETES and not self._batch.stream.pipeline.compacted
            )
            # A snapshot's row may not come again, and then nothing shows where the repeats end.
            amid_repeats = _may_repeat_delete(flags) and (last.kind != READ or flags & DELETED)
            return bool(most or (not named and (alone or amid_repeats or last.kind == TOMBSTONE)))
        is_later = self._order.arrived_later(event, last)
        if event.kind == READ and not named and is_later and (event.id, READ) != (last.id, last.kind):
            if most and (times <= most or not run):
                self._read_before.add(index)
            return False
        if event.id == last.id and last.kind == TOMBSTONE and event.kind != DELETE:
            # The tombstone before it may have been an old one, which nothing could show.
            return bool(most) and not (is_later and flags & TOMBSTONED_AGAIN)
        if event.id == last.id:
            return True
        # A row can change back at one place in the log. The run tells that from a repeat.
        in_place = event[LOG:KIND] == last[LOG:KIND] and event.kind != READ and last.kind != TOMBSTONE
        return bool(most) and not (in_place and is_later and (times > most or not event.position))

    def _is_doubtful(self, index: int, event: RowVersion) -> bool:
        (newest, flags), at = self._newest(index), self._positions.item(index)
        if event.kind == TOMBSTONE and not self._events.named[at]:
            alone = bool(flags & DELETED) and self._last(index).kind not in _DELETES
            return event.position == _IN_DOUBT or alone or _may_repeat_delete(flags)
        if index in self._read_before:  # Or a new snapshot has found the row changed back.
            return event[LOG:] != self._last_certain(index)[LOG:]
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
        return newest.kind != NO_KIND and order.follows(newest, event)

    def _lost(self, index: int, event: RowVersion) -> list[Violation]:
        """For what consumers would never get, since only an open record has it: a column, or a delete."""
        if not (held := self._stale.held.get(self._rows[index])):
            return []
        earlier = takewhile(lambda one: one.version.arrival != event.arrival, held.values())
        if event.kind == TOMBSTONE:
            return [
                _BEHIND_DELETE
                for one in list(earlier)[-1:]
                if one.version.kind in _DELETES and self._is_open(one)
            ]
        lacking, lost = self._events.lacking(self._positions.item(index)), set[str]()
        for one in earlier:
            if lost == lacking:
                break
            if self._is_open(one):
                lost |= lacking - one.lacking
        message = (
            "the value is in an earlier event of this row, which is in quarantine; replay the two together"
        )
        return [Violation(PLACEHOLDER, name, message) for name in sorted(lost)]

    def _is_open(self, held: HeldVersion) -> bool:
        return held.entry < 0 or bool(self._batch.open_sets[self._slot][held.entry])

    def _end_doubts(self, index: int, event: RowVersion) -> None:
        """If this repeat is of the row's latest event, what was in doubt came in the same redelivery."""
        held, newest = self._stale.held.get(row := self._rows[index]), self._newest(index)[0]
        if not held or event.kind == TOMBSTONE or (event.kind, newest.kind) == (READ, TOMBSTONE):
            return
        if event.id in (newest.id, self._last_certain(index).id):
            self._stale.supersede(row, (one for one in held.values() if one.version.position == _IN_DOUBT))

    def _drop(self, index: int, event: RowVersion) -> None:
        self._verdicts.outcomes[self._positions[index]] = DUPLICATE
        row, (newest, flags) = self._rows[index], self._newest(index)
        self._end_doubts(index, event)
        is_last = event.id == self._last(index).id
        if event.kind != TOMBSTONE and (is_last or event.kind != READ):
            flags = flags & ~REPEATING | REPEATING * (not is_last)
        self._taken[row] = newest, flags

    def _settle(self, index: int, event: RowVersion) -> None:
        """Stores what has become of an event that is no repeat."""
        at, row, (newest, flags) = self._positions.item(index), self._rows[index], self._newest(index)
        is_replay = at in self._batch.replays
        if self._verdicts.outcomes.item(at) != QUARANTINED:
            newest = event._replace(position=max(event.position, 0))
            self._stale.passed(row, event)
            if event.kind == TRUNCATE:
                self._stale.end_all(event)
            elif event.kind == TOMBSTONE:
                flags |= TOMBSTONED_AGAIN if flags & TOMBSTONED else TOMBSTONED
        elif self._is_old(index, event, lagging=False) or self._batch.found_later(at) == "yes":
            self._stale.refuse(at)
        elif event.kind != TRUNCATE and not self._batch.found_later(at):
            self._stale.hold(row, event, at, self._events.lacking(at))
        flags |= DELETED * (event.kind == DELETE)
        if not is_replay:  # An old delete may follow an old snapshot's row.
            may_repeat = event.kind == READ and event.position == _IN_DOUBT and newest.kind != TOMBSTONE
            flags = flags & ~REPEATING | REPEATING * may_repeat
        self._taken[row] = newest, flags
