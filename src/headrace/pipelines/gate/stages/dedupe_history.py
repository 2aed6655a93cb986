"""What is remembered of one identity, and how the next record of it is judged.

Taken in order of arrival, a sighting opens a window unless it repeats, within the window, the values of the
one that opened the last. Records need not be judged in that order, since partitions lag. So a record is a
duplicate when adding it opens no further window: equal records then give the same count in any order.

Knowing a record again when it is repeated under another schema, or in another major version.

A record is remembered by its fingerprint under its own schema, and each slot stores the bases of the
fingerprints that it holds. A record that does not match its identity's history is tried under each of those.

Across major versions, a lossy conversion could make two records look alike. So a repeat takes on the stored
fingerprint only if either record converts into the other.
"""

import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import lru_cache
from operator import attrgetter
from struct import Struct
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.contracts.pipeline import Dedupe
from headrace.core.stored import require_version
from headrace.kafka import headers as h
from headrace.kafka.records import OFFSET_BITS
from headrace.pipelines.gate.stages.forms import VersionRecords
from headrace.pipelines.state.changes import StateTransaction, state_key
from headrace.schemas.fingerprints import FingerprintArray, FingerprintBasis, Fingerprinter

_PACKED = Struct("<qQq")

#: How many sightings of one identity are kept: those that opened a window, and those that did not.
_MOST_OPENERS = 64
_MOST_REPEATS = 32


class _HistoryEntry(NamedTuple):
    time: int
    fingerprint: int
    origin: int


class DedupeOutcome(Enum):
    NEW = auto()
    DUPLICATE = auto()
    CONFLICT = auto()


def pack_each(
    times: NDArray[np.int64], fingerprints: NDArray[np.uint64], origins: NDArray[np.int64]
) -> list[bytes]:
    """The history that each record would have as the first of its identity."""
    rows = np.column_stack([times, fingerprints.view(np.int64), origins]).astype("<i8")
    packed: list[bytes] = rows.view(f"V{_PACKED.size}").ravel().tolist()
    return packed


def fingerprint_of(sighting: bytes) -> bytes:
    return sighting[8:16]


def fingerprints_in(history: bytes) -> list[bytes]:
    """The newest first."""
    return [history[at + 8 : at + 16] for at in reversed(range(0, len(history), _PACKED.size))]


def with_fingerprint(sighting: bytes, fingerprint: bytes) -> bytes:
    return sighting[:8] + fingerprint + sighting[16:]


def add_to_history(
    history: bytes, sighting: bytes, window_ms: int, updates: bool
) -> tuple[DedupeOutcome, bytes]:
    """Gives the history as it stands afterwards, too. A conflict leaves no trace in it."""
    seen = list(map(_HistoryEntry._make, _PACKED.iter_unpack(history)))
    new = _in_turn(_HistoryEntry._make(_PACKED.unpack(sighting)), seen)
    place = bisect_right(seen, new.time, key=attrgetter("time"))
    read_before = any(one[1:] == new[1:] for one in seen)
    if read_before or (place and seen[place - 1][:2] == new[:2]):
        return DedupeOutcome.DUPLICATE, history
    before = [seen[index] for index in _openers(seen, window_ms)]
    near = [one for one in before if abs(one.time - new.time) <= window_ms]
    # The window that it falls in decides; failing that, one that opens after it.
    if not updates and near and near[0].fingerprint != new.fingerprint:
        return DedupeOutcome.CONFLICT, history
    seen.insert(place, new)
    after = _openers(seen, window_ms)
    judgement = DedupeOutcome.NEW if len(after) > len(before) else DedupeOutcome.DUPLICATE
    return judgement, b"".join(_PACKED.pack(*one) for one in _bounded(seen, after))


def _in_turn(new: _HistoryEntry, seen: list[_HistoryEntry]) -> _HistoryEntry:
    """Within a raw partition, offsets say which came first, whatever producers' clocks say."""
    start = new.origin >> OFFSET_BITS << OFFSET_BITS
    return new._replace(time=max([new.time, *(one.time for one in seen if start <= one.origin < new.origin)]))


def _openers(seen: list[_HistoryEntry], window_ms: int) -> list[int]:
    openers: list[int] = []
    closes, values = 0, None
    for index, (time, fingerprint, _) in enumerate(seen):
        if fingerprint != values or time > closes:
            openers.append(index)
            closes, values = time + window_ms, fingerprint
    return openers


def _bounded(seen: list[_HistoryEntry], openers: list[int]) -> list[_HistoryEntry]:
    if len(seen) <= _MOST_REPEATS:
        return seen
    openers = openers[-_MOST_OPENERS:]
    repeats = sorted(set(range(openers[0], len(seen))).difference(openers))[-_MOST_REPEATS:]
    return [seen[index] for index in sorted(openers + repeats)]


# No UTF-8 text holds this byte, so these keys are no other state's.
_CONVERTED = b"\xfc"
_BASES = state_key(b"\xfcbases")
_BASES_VERSION = 1
#: How many bases a slot keeps. The one that was used longest ago goes first.
_MOST_BASES = 32


class DedupeHistory:
    def __init__(self, forms: Sequence[VersionRecords], dedupe: Dedupe, size: int) -> None:
        #: By position.
        self.own: NDArray[np.uint64] = np.zeros(size, dtype=np.uint64)
        self._converted: dict[int, bytes] = {}
        #: Conversions that do not show a repeat: one that lost something may have lost an update.
        self._doubtful: set[int] = set()
        self._forms = [(form, Fingerprinter(form.decoded, dedupe.ignore)) for form in forms]
        self._in_use: dict[FingerprintBasis, None] = {}
        #: For the slot in hand: its state, and the bases in it. None stands for version 1.
        self._state = StateTransaction(lambda _: {})
        self._bases: tuple[FingerprintBasis | None, ...] = ()
        self._others: dict[tuple[FingerprintBasis | None, ...], dict[int, list[bytes]]] = {}
        #: By position: the stored fingerprint that a duplicate matched under another basis.
        self._matched: dict[int, bytes] = {}
        self._migrated = any(form.version.manifest.since for form in forms)
        for form, printer in self._forms:
            for part, basis, prints in printer.own():
                self._in_use[basis] = None
                rows, prints = part.positions, _in_version(form, prints)
                if form.converted:
                    made = np.isin(rows, list(form.converted))
                    self._converted |= zip(rows[made].tolist(), _packed(prints[made]), strict=True)
                    rows, prints = rows[~made], prints[~made]
                self.own[rows] = prints
            if dedupe.updates == "accept":
                self._doubtful |= {at for at, labels in form.converted.items() if h.LOSSY in dict(labels)}

    def enter(self, state: StateTransaction) -> None:
        """Call before judging a slot's records. The bases are written each time, to outlast the records."""
        stored = _unpack(state.read([_BASES]).get(_BASES))
        bases = (*(basis for basis in stored if basis not in self._in_use), *self._in_use)
        state.changes[_BASES] = _pack(bases[-_MOST_BASES:])
        self._state, self._bases = state, (None, *bases)

    def judge(
        self, position: int, key: bytes, history: bytes, sighting: bytes, window_ms: int, updates: bool
    ) -> tuple[DedupeOutcome, bytes]:
        """As `sightings.judge`. A record that passes keeps its own fingerprint wherever it can."""
        verdict = add_to_history(history, sighting, window_ms, updates)
        if verdict[0] is DedupeOutcome.DUPLICATE:
            return verdict
        for other in filter(history.__contains__, self._under_other_bases(position, key)):
            found = add_to_history(history, with_fingerprint(sighting, other), window_ms, updates)
            if found[0] is DedupeOutcome.DUPLICATE:
                self._matched[position] = other
                return found
            if verdict[0] is DedupeOutcome.CONFLICT:
                verdict = found
        return verdict

    def aligned(
        self, positions: list[int], keys: list[bytes], firsts: list[bytes], state: StateTransaction
    ) -> Iterator[bytes]:
        """Each sighting, as its identity's history knows it. Judge one before taking the next."""
        owns, stored, changes = list(map(fingerprint_of, firsts)), state.read(keys), state.changes
        stored |= state.read([_alias(key, own) for key, own in zip(keys, owns, strict=True) if key in stored])
        for position, key, sighting, own in zip(positions, keys, firsts, owns, strict=True):
            converted, found = self._converted.get(position), own
            if history := changes.get(key) or stored.get(key):
                alias, trusted = _alias(key, own), None if position in self._doubtful else converted
                alike = (own, changes.get(alias) or stored.get(alias), trusted)
                found = next((one for one in fingerprints_in(history) if one in alike), own)
            yield with_fingerprint(sighting, found)
            # Written along with the history, so it lasts as long, and a refused record leaves none.
            if (other := converted if found == own else own) and changes.get(key, history) != history:
                changes[_alias(key, other)] = self._matched.get(position, found)

    def _under_other_bases(self, position: int, key: bytes) -> list[bytes]:
        if self._bases not in self._others:
            self._others[self._bases] = self._all_under(self._bases)
        others = self._others[self._bases].get(position, [])
        if self._migrated:
            return [*others, *self._state.read([_alias(key, other) for other in others]).values()]
        return others

    def _all_under(self, bases: Sequence[FingerprintBasis | None]) -> dict[int, list[bytes]]:
        found = defaultdict(list)
        for form, printer in self._forms:
            for part, prints in (each for basis in bases for each in printer.under(basis)):
                for at, other in zip(
                    part.positions.tolist(), _packed(_in_version(form, prints)), strict=True
                ):
                    if not (at in self._doubtful and at in form.converted):
                        found[at].append(other)
        return found


def _in_version(form: VersionRecords, prints: FingerprintArray) -> FingerprintArray:
    """The same numbers may mean something else in another version."""
    return prints ^ np.uint64(form.version.manifest.since)


def _packed(prints: FingerprintArray) -> list[bytes]:
    packed: list[bytes] = prints.astype("<u8").view("V8").tolist()
    return packed


def _alias(key: bytes, fingerprint: bytes) -> bytes:
    """Under this lies the fingerprint of the record that has that one in the other version."""
    return state_key(_CONVERTED + key + fingerprint)


@lru_cache(maxsize=64)
def _pack(bases: tuple[FingerprintBasis, ...]) -> bytes:
    """A version byte, then MessagePack under zlib."""
    return bytes([_BASES_VERSION]) + zlib.compress(msgspec.msgpack.encode(bases))


@lru_cache(maxsize=64)
def _unpack(packed: bytes | None) -> tuple[FingerprintBasis, ...]:
    if packed is None:
        return ()
    require_version(packed[0], _BASES_VERSION, "the list of fingerprint bases")
    return msgspec.msgpack.decode(zlib.decompress(packed[1:]), type=tuple[FingerprintBasis, ...])
