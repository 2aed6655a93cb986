"""For the dedupe stage: what a tombstone does to the state of records that are no change events."""

from itertools import compress
from struct import Struct

import numpy as np
import polars as pl
from numpy.typing import NDArray

from headrace.pipelines.gate.batch import DUPLICATE, Admit, GateBatch
from headrace.pipelines.state.changes import StateTransaction, state_key
from headrace.pipelines.state.entries import KEY_BYTES, Entries, key_array
from headrace.schemas.model.keys import column_at
from headrace.schemas.model.types import overlaps

# No UTF-8 text holds these bytes, so they separate a home key from what follows it without ambiguity.
LIFE, _DELETIONS, _TURN = b"\xfe", b"\xf6", b"\xf6turn"
#: For a row: how often it was deleted, and the timestamps of its last tombstone and of a record since, or -1.
_ROW = Struct("<qqq")
#: For a row's values: after how many deletions they last came, under what timestamp, and their first arrival.
_VALUES = Struct("<qqqq")


def apply_tombstones(
    batch: GateBatch,
    positions: NDArray[np.intp],
    homes: list[bytes],
    state: StateTransaction,
    admit: Admit | None,
) -> tuple[NDArray[np.intp], list[bytes]]:
    """A tombstone starts a new life for its key, in which no earlier record counts, of whatever version.

    Gives the records that are not tombstones, and for each its home key joined with the id of its life.
    """
    keys, values = [state_key(home + LIFE) for home in homes], batch.records.values
    lives, records, owners = state.read(keys), [], []
    for position, home, key in zip(positions.tolist(), homes, keys, strict=True):
        if values[position] is None:
            if admit and not admit.ask(position):
                continue
            lives[key] = _arrival_id(batch, position)
        else:
            records.append(position)
            owners.append(home + LIFE + lives[key] if key in lives else home)
        if key in lives:  # Written again with each record, so that it expires no sooner than they do.
            state.changes[key] = lives[key]
    return np.array(records, dtype=np.intp), owners


def turns_of(
    batch: GateBatch, positions: NDArray[np.intp], ids: pl.Series, state: StateTransaction
) -> dict[int, bytes]:
    """In a compacted topic, a record replaces one of any type or primary key, which may then come back.

    So each change of id under a home key starts a *turn*, and a record repeats only those of its own turn.
    Gives each position's turn. A key's first has no name.
    """
    keys = [state_key((batch.homes[position] or b"") + _TURN) for position in positions.data]
    lasts, turns = state.read(keys), {}
    for position, key, own in zip(
        positions.data, keys, map(state_key, ids.gather(positions).to_list()), strict=True
    ):
        if not lasts.setdefault(key, own).startswith(own):
            lasts[key] = own + _arrival_id(batch, position)
        turns[position] = lasts[key][KEY_BYTES:]
    state.changes |= lasts
    return turns


def _arrival_id(batch: GateBatch, position: int) -> bytes:
    return state_key(f"{batch.source(position)}@{batch.times[position]}".encode())


class RepeatsOfDeleted:
    """In a compacted topic: finds the records that repeat one from before their row's tombstone.

    Equal values are a repeat if they hold a version or an event time, or come under their old timestamp. Any
    others may be the row coming back, and pass. A rejected record is a repeat in the same way, and also if
    its `dedupe.version` came before with those values: it would otherwise count as its row's latest.
    A valid one may repeat one that was quarantined, so it is ordered by the arrival of that one.
    """

    def __init__(self, batch: GateBatch) -> None:
        self._batch, ignore = batch, batch.stream.pipeline.dedupe.ignore
        self._stamps, self._rejected = batch.records.stamps.clip(0), batch.rejected
        #: By position: the fingerprint, or a tombstone's timestamp; and whether the values name one version.
        self._ids, self._named = self._stamps.copy(), np.zeros(len(batch), bool)
        self._is_versioned = bool(batch.stream.pipeline.dedupe.version)
        #: By position, for a version that has come before: the time and origin of its first arrival.
        self.first_arrivals: dict[int, tuple[int, int]] = {}
        self._ids[batch.decoded.rows] = batch.decoded.fingerprints(ignore).view(np.int64)
        for own, decoded in batch.versions[0].types:
            time = own.pipeline.event_time
            paths = own.pipeline.dedupe.version, time if time and own.dtype(time) == pl.Datetime else None
            for path in (one for one in paths if one and not overlaps(one, ignore)):
                given = decoded.columns([path]).select(column_at(path).is_not_null())
                self._named[decoded.rows] |= given.to_series().to_numpy()

    def drop(self, positions: NDArray[np.intp], state: StateTransaction) -> None:
        """Makes duplicates of them."""
        batch, values, at = self._batch, self._batch.records.values, positions.tolist()
        rows = list(map(state_key, map(_DELETIONS.__add__, map(batch.homes.__getitem__, at))))  # type: ignore[arg-type]
        keys, known = key_array(rows) ^ (self._ids[positions, None] | 1), state.read(rows)
        looked_up = {*known, *(row for row, one in zip(rows, at, strict=True) if values[one] is None)}
        looked_up.update(compress(rows, self._rejected[positions].tolist()))
        if self._is_versioned:
            seen = state.read(marks := keys.view(f"V{KEY_BYTES}").ravel().tolist())
            looked_up.update(compress(rows, map(seen.__contains__, marks)))
            looked_up.update(compress(rows, pl.Series(keys[:, 0]).is_duplicated().to_list()))
        slow = np.fromiter(map(looked_up.__contains__, rows), bool, len(rows))
        known |= state.read(marks := keys[slow].view(f"V{KEY_BYTES}").ravel().tolist())
        firsts = np.column_stack(
            [
                np.zeros_like(positions),
                self._stamps[positions],
                batch.times[positions],
                batch.origins[positions],
            ]
        )
        state.insert(Entries.of_rows(keys[~slow], firsts[~slow]))
        for index, mark in zip(np.flatnonzero(slow).tolist(), marks, strict=True):
            if at[index] not in batch.replays and self._is_repeat(at[index], rows[index], mark, known):
                batch.verdicts.outcomes[at[index]] = DUPLICATE
        state.changes |= known

    def _is_repeat(self, position: int, row: bytes, mark: bytes, known: dict[bytes, bytes]) -> bool:
        stamp = self._stamps.item(position)
        deletions, deleted, since = _ROW.unpack(known[row]) if row in known else (0, 0, 0)
        then, first, time, origin = _VALUES.unpack(known[mark]) if mark in known else (deletions, -1, 0, 0)
        arrival = self._batch.times.item(position), self._batch.origins.item(position)
        if self._batch.records.values[position] is None:
            if 0 < stamp == first < since:
                return True
            deletions, deleted, since = deletions + (since >= 0), max(stamp, deleted), -1
        else:
            # A tombstone but the first may itself be a repeat, and what it deleted must then come back.
            is_old = self._named[position] and then < max(deletions - 1, min(deletions, 1))
            if self._is_versioned and self._named[position] and mark in known and then == deletions:
                is_old |= self._rejected[position]
                arrival = self.first_arrivals[position] = time, origin
            if is_old or (then < deletions and 0 < stamp == first < deleted):
                return True
            since = max(stamp, since)
        known[row], known[mark] = (
            _ROW.pack(deletions, deleted, since),
            _VALUES.pack(deletions, stamp, *arrival),
        )
        return False
