"""Stage: where rows change, keep an old version from following a later one, or a delete.

A replay can bring one, and so can a seek, after which the later version is dropped as a duplicate.
The state holds when each row's newest version arrived, for as long as the dedupe window. For older records,
the replay command searches the topics (ops/quarantine/later_versions.py), and tells the gate what it found.
"""

from bisect import bisect
from collections.abc import Sequence
from itertools import compress
from struct import Struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.catalog.manifest import Manifest
from headrace.contracts.home_key import key_of
from headrace.contracts.stream import Stream
from headrace.kafka.records import OFFSET_BITS
from headrace.pipelines.gate.batch import ACCEPTED, DUPLICATE, Admit, Arrivals, BatchVerdicts
from headrace.pipelines.gate.stages.forms import ServedVersion
from headrace.pipelines.state.changes import StateTransaction, state_key
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.violations import Violation

RULE = "superseded"
#: By what the replay command found.
SUPERSEDED = {
    "yes": Violation(RULE, "", "a later version of this row, or its deletion, has passed; discard this one"),
    "unknown": Violation(
        RULE,
        "",
        "the validated topic no longer shows whether a later version of this row has passed; "
        "discard this one, and send it again if it is still current",
    ),
}

# No UTF-8 text holds this byte, so these keys are no other state's.
_ROW = b"\xfarow"
_PACKED = Struct("<qq")


class RowArrival(NamedTuple):
    time: int
    #: The raw partition and offset, as one number.
    origin: int

    def shares_partition(self, other: "RowArrival") -> bool:
        return 0 < self.origin ^ other.origin < 1 << OFFSET_BITS


class ArrivalOrder:
    """Offsets decide within a raw partition, and else times. A raw topic that is made again starts at 0."""

    def __init__(self, manifest: Manifest) -> None:
        self._moves = [move.time for move in manifest.moves[1:]]

    def follows(self, later: RowArrival, earlier: RowArrival) -> bool:
        same_topic = bisect(self._moves, later.time) == bisect(self._moves, earlier.time)
        if same_topic and later.shares_partition(earlier):
            return later.origin > earlier.origin
        return later.time > earlier.time


def rows_change(stream: Stream) -> bool:
    """Whether records with one key are versions of a row, of which consumers keep the last."""
    pipeline = stream.pipeline
    return (
        pipeline.tombstones == "pass" or pipeline.dedupe.updates == "accept" or bool(pipeline.dedupe.version)
    )


def repeats_supersede(stream: Stream) -> bool:
    """After versions 1 and 2, a repeat of 1 says that the row changed back, even if 2 was quarantined."""
    return stream.pipeline.dedupe.updates == "accept" and not stream.pipeline.dedupe.version


def row_keys(stream: Stream, decoded: DecodedBatch, homes: Sequence[bytes | None]) -> list[bytes | None]:
    """By position: what names each record's row. With tombstones, the home key alone does."""
    if stream.pipeline.tombstones == "pass":
        return list(homes)
    rows: list[bytes | None] = [None] * len(homes)
    keys = key_of(decoded.frame, stream.contract.primary_key).to_list()
    for position, key in zip(decoded.rows.tolist(), keys, strict=True):
        if key is not None and (home := homes[position]) is not None:
            rows[position] = home + _ROW + key
    return rows


def reject_superseded(arrivals: Arrivals, verdicts: BatchVerdicts) -> None:
    """The replays for which the command found a later version."""
    for position, command in arrivals.replays.items():
        if command.superseded and verdicts.outcomes[position] == ACCEPTED:
            verdicts.reject(position, [SUPERSEDED[command.superseded]])


class NewestVersions:
    """For one slot's valid records, which stand at `places`."""

    def __init__(
        self,
        version: ServedVersion,
        arrivals: Arrivals,
        places: NDArray[np.intp],
        rows: Sequence[bytes | None],
        state: StateTransaction,
        verdicts: BatchVerdicts,
    ) -> None:
        self._order, self._replays = ArrivalOrder(version.manifest), arrivals.replays
        self._places, self._state, self._verdicts = places, state, verdicts
        self._counted = (ACCEPTED, DUPLICATE) if repeats_supersede(version.stream) else (ACCEPTED,)
        self._keys = [state_key((rows[position] or b"") + _ROW) for position in places.tolist()]
        pairs = np.column_stack([arrivals.times[places], arrivals.origins[places]]).astype("<i8")
        self._arrivals: list[bytes] = pairs.view(f"V{_PACKED.size}").ravel().tolist()
        self._stored = state.read(self._keys)
        moves = version.manifest.moves
        # With no primary key nothing is a duplicate, so after a seek the later version passes again too.
        rereads = len(moves) > 1 and self._stored and version.stream.contract.primary_key
        self._outdated = self._read_again(arrivals.times[places] <= moves[-1].time) if rereads else set()

    def guard(self, admit: Admit | None) -> Admit | None:
        """`admit`, preceded by a check for a later version. Ask it of positions in ascending order."""
        if not (self._replays or self._outdated):
            return admit
        newest, places, folded = dict(self._stored), self._places.tolist(), 0

        def guarded(position: int) -> bool:
            nonlocal folded
            if position in self._replays or position in self._outdated:
                while places[folded] < position:
                    if self._verdicts.outcomes[places[folded]] in self._counted:
                        self._keep_newer(newest, self._keys[folded], self._arrivals[folded])
                    folded += 1
                if self._is_newer(newest.get(self._keys[folded]), self._arrivals[folded]):
                    self._verdicts.reject(position, [SUPERSEDED["yes"]])
                    return False
            return not admit or admit(position)

        return guarded

    def remember(self) -> None:
        """Call it once the records have their verdicts."""
        counted = np.isin(self._verdicts.outcomes[self._places], self._counted).tolist()
        pairs = list(compress(zip(self._keys, self._arrivals, strict=True), counted))
        newest = dict(pairs)
        if len(newest) < len(pairs) or self._stored:
            newest |= {key: self._stored[key] for key in self._stored.keys() & newest.keys()}
            for key, arrival in pairs:
                self._keep_newer(newest, key, arrival)
        self._state.changes |= newest

    def _read_again(self, before_seek: NDArray[np.bool_]) -> set[int]:
        """The positions of records whose row has a version from further on in their own raw partition."""
        found = set()
        for index in np.flatnonzero(before_seek).tolist():
            if stored := self._stored.get(self._keys[index]):
                newest, own = _unpack(stored), _unpack(self._arrivals[index])
                if newest.shares_partition(own) and newest.origin > own.origin and newest.time >= own.time:
                    found.add(self._places.item(index))
        return found

    def _keep_newer(self, newest: dict[bytes, bytes], key: bytes, arrival: bytes) -> None:
        if newest.get(key) is not arrival and not self._is_newer(newest.get(key), arrival):
            newest[key] = arrival

    def _is_newer(self, one: bytes | None, other: bytes) -> bool:
        return one is not None and self._order.follows(_unpack(one), _unpack(other))


def _unpack(packed: bytes) -> RowArrival:
    return RowArrival._make(_PACKED.unpack(packed))
