"""For the dedupe stage: what is stored about one identity, and whether a further record of it is a duplicate.

A history is a run of entries, each the time, fingerprint and origin of one arrival. In order of arrival, an
entry opens a window unless it repeats, within the window, the values of the entry that opened the last.
Records may be processed in another order, since partitions lag. So a record is a duplicate when adding it
opens no further window: equal records then give the same count in any order.
"""

import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from functools import lru_cache
from operator import attrgetter
from struct import Struct
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.config.units import milliseconds
from headrace.core.stored import require_version
from headrace.kafka import headers as h
from headrace.kafka.records import OFFSET_BITS
from headrace.pipelines.gate.batch import GateBatch, VersionRecords
from headrace.pipelines.state.changes import StateTransaction, state_key
from headrace.schemas.fingerprints import FingerprintArray, FingerprintBasis, Fingerprinter

_ENTRY = Struct("<qQq")
#: How many entries of one identity are kept: those that opened a window, and those that did not.
_MAX_OPENERS, _MAX_REPEATS = 64, 32

# No UTF-8 text holds this byte, so no home key gives such a state key.
_CONVERTED = b"\xfc"
_BASES_KEY = state_key(b"\xfcbases")
_BASES_VERSION = 1
#: How many bases a slot keeps. The least recently used goes first.
_MAX_BASES = 32


class DedupeOutcome(Enum):
    NEW = auto()
    DUPLICATE = auto()
    CONFLICT = auto()


class _HistoryEntry(NamedTuple):
    time: int
    fingerprint: int
    origin: int


def entry_rows(
    times: NDArray[np.int64], fingerprints: NDArray[np.uint64], origins: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Each record's entry, which is also its history if it is the first of its identity."""
    return np.column_stack([times, fingerprints.view(np.int64), origins]).astype("<i8", copy=False)


def add_to_history(
    history: bytes, entry: bytes, window_ms: int, updates: bool
) -> tuple[DedupeOutcome, bytes]:
    """The outcome, and the history afterwards. A conflict leaves the history as it was."""
    seen = list(map(_HistoryEntry._make, _ENTRY.iter_unpack(history)))
    new = _HistoryEntry._make(_ENTRY.unpack(entry))
    # Within a raw partition, offsets say which came first, whatever producers' clocks say.
    start = new.origin >> OFFSET_BITS << OFFSET_BITS
    new = new._replace(time=max([new.time, *(one.time for one in seen if start <= one.origin < new.origin)]))
    index = bisect_right(seen, new.time, key=attrgetter("time"))
    read_before = any(one[1:] == new[1:] for one in seen)
    if read_before or (index and seen[index - 1][:2] == new[:2]):
        return DedupeOutcome.DUPLICATE, history
    before = [seen[at] for at in _openers(seen, window_ms)]
    near = [one for one in before if abs(one.time - new.time) <= window_ms]
    # The window that it falls in decides; failing that, one that opens after it.
    if not updates and near and near[0].fingerprint != new.fingerprint:
        return DedupeOutcome.CONFLICT, history
    seen.insert(index, new)
    openers = _openers(seen, window_ms)
    outcome = DedupeOutcome.NEW if len(openers) > len(before) else DedupeOutcome.DUPLICATE
    if len(seen) > _MAX_REPEATS:
        openers = openers[-_MAX_OPENERS:]
        repeats = sorted(set(range(openers[0], len(seen))).difference(openers))[-_MAX_REPEATS:]
        seen = [seen[at] for at in sorted(openers + repeats)]
    return outcome, b"".join(_ENTRY.pack(*one) for one in seen)


def _openers(seen: list[_HistoryEntry], window_ms: int) -> list[int]:
    """The indices of the entries that open a window."""
    openers: list[int] = []
    closes, values = 0, None
    for index, (time, fingerprint, _) in enumerate(seen):
        if fingerprint != values or time > closes:
            openers.append(index)
            closes, values = time + window_ms, fingerprint
    return openers


class DedupeHistory:
    """Matches one batch against histories, also where a record is repeated under another schema or version.

    A record is stored with its fingerprint under its own schema, and each slot stores the bases of the
    fingerprints that it holds. A record that does not match its history is tried under each of those.

    Across major versions, a lossy conversion could make two records look alike. So a record takes on a stored
    fingerprint only if either record converts into the other.
    """

    def __init__(self, batch: GateBatch) -> None:
        settings = batch.stream.pipeline.dedupe
        self._batch, self._window_ms = batch, milliseconds(settings.window)
        self._versions = [(one, Fingerprinter(one.decoded, settings.ignore)) for one in batch.versions]
        self.migrated = any(one.manifest.since for one in batch.versions)
        #: By position: the fingerprint in the record's own major version, and in the other.
        self._own: NDArray[np.uint64] = np.zeros(len(batch), dtype=np.uint64)
        self._converted: dict[int, bytes] = {}
        #: The positions whose conversion proves no repeat: what it lost may have been an update.
        self._lossy: set[int] = set()
        self._in_use: dict[FingerprintBasis, None] = {}
        #: For the slot in hand: its state, and the bases in it. None stands for journal format 1.
        self._state = StateTransaction(lambda _: {})
        self._bases: tuple[FingerprintBasis | None, ...] = ()
        self._under_bases: dict[tuple[FingerprintBasis | None, ...], dict[int, list[bytes]]] = {}
        #: By position: the stored fingerprint that a duplicate matched under another basis.
        self._matched: dict[int, bytes] = {}
        for version, printer in self._versions:
            for part, basis, prints in printer.own():
                self._in_use[basis] = None
                rows, prints = part.positions, _in_version(version, prints)
                if version.converted:
                    made = np.isin(rows, list(version.converted))
                    self._converted |= zip(rows[made].tolist(), _packed(prints[made]), strict=True)
                    rows, prints = rows[~made], prints[~made]
                self._own[rows] = prints
            if settings.updates == "accept":
                self._lossy |= {at for at, labels in version.converted.items() if h.LOSSY in dict(labels)}

    def start_slot(self, positions: NDArray[np.intp], state: StateTransaction) -> NDArray[np.int64]:
        """Gives the `entry_rows` of one slot's records."""
        stored = _unpack_bases(state.read([_BASES_KEY]).get(_BASES_KEY))
        bases = (*(basis for basis in stored if basis not in self._in_use), *self._in_use)
        state.changes[_BASES_KEY] = _pack_bases(bases[-_MAX_BASES:])  # Each time, to outlast the records.
        self._state, self._bases, batch = state, (None, *bases), self._batch
        return entry_rows(batch.window_times[positions], self._own[positions], batch.origins[positions])

    def entries(
        self, positions: list[int], keys: list[bytes], rows: NDArray[np.int64], stored: Mapping[bytes, bytes]
    ) -> Iterable[bytes]:
        """The rows as entries. `stored` are the keys' histories. Process each before taking the next."""
        entries: list[bytes] = rows.view(f"V{_ENTRY.size}").ravel().tolist()
        return self._aligned(positions, keys, entries, dict(stored)) if self.migrated else entries

    def add(
        self, position: int, key: bytes, history: bytes, entry: bytes, updates: bool
    ) -> tuple[DedupeOutcome, bytes]:
        """As `add_to_history`. A record that passes keeps its own fingerprint wherever it can."""
        result = add_to_history(history, entry, self._window_ms, updates)
        if result[0] is DedupeOutcome.DUPLICATE:
            return result
        for other in filter(history.__contains__, self._other_fingerprints(position, key)):
            found = add_to_history(history, _with_fingerprint(entry, other), self._window_ms, updates)
            if found[0] is DedupeOutcome.DUPLICATE:
                self._matched[position] = other
                return found
            if result[0] is DedupeOutcome.CONFLICT:
                result = found
        return result

    def _aligned(
        self, positions: list[int], keys: list[bytes], entries: list[bytes], stored: dict[bytes, bytes]
    ) -> Iterator[bytes]:
        """Each entry with the fingerprint that its history has for that record, in either major version."""
        state, changes, owns = self._state, self._state.changes, [entry[8:16] for entry in entries]
        stored |= state.read([_alias(key, own) for key, own in zip(keys, owns, strict=True) if key in stored])
        for position, key, entry, own in zip(positions, keys, entries, owns, strict=True):
            converted, found = self._converted.get(position), own
            if history := changes.get(key) or stored.get(key):
                alias, trusted = _alias(key, own), None if position in self._lossy else converted
                alike = (own, changes.get(alias) or stored.get(alias), trusted)
                starts = reversed(range(0, len(history), _ENTRY.size))
                newest_first = (history[at + 8 : at + 16] for at in starts)
                found = next(filter(alike.__contains__, newest_first), own)
            yield _with_fingerprint(entry, found)
            # Written along with the history, so it lasts as long, and a rejected record leaves none.
            if (other := converted if found == own else own) and changes.get(key, history) != history:
                changes[_alias(key, other)] = self._matched.get(position, found)

    def _other_fingerprints(self, position: int, key: bytes) -> list[bytes]:
        """The record's fingerprints under the slot's bases, computed for the whole batch on first need."""
        if self._bases not in self._under_bases:
            found = self._under_bases[self._bases] = defaultdict(list)
            for version, printer in self._versions:
                for part, prints in (each for basis in self._bases for each in printer.under(basis)):
                    packed = _packed(_in_version(version, prints))
                    for at, other in zip(part.positions.tolist(), packed, strict=True):
                        if not (at in self._lossy and at in version.converted):
                            found[at].append(other)
        others = self._under_bases[self._bases].get(position, [])
        if self.migrated:
            return [*others, *self._state.read([_alias(key, other) for other in others]).values()]
        return others


def _with_fingerprint(entry: bytes, fingerprint: bytes) -> bytes:
    return entry[:8] + fingerprint + entry[16:]


def _in_version(version: VersionRecords, prints: FingerprintArray) -> FingerprintArray:
    """The same values may mean something else in another major version."""
    return prints ^ np.uint64(version.manifest.since)


def _packed(prints: FingerprintArray) -> list[bytes]:
    packed: list[bytes] = prints.astype("<u8").view("V8").tolist()
    return packed


def _alias(key: bytes, fingerprint: bytes) -> bytes:
    """The state key of the stored fingerprint of the record that has this one in the other major version."""
    return state_key(_CONVERTED + key + fingerprint)


@lru_cache(maxsize=64)
def _pack_bases(bases: tuple[FingerprintBasis, ...]) -> bytes:
    """A version byte, then MessagePack under zlib."""
    return bytes([_BASES_VERSION]) + zlib.compress(msgspec.msgpack.encode(bases))


@lru_cache(maxsize=64)
def _unpack_bases(packed: bytes | None) -> tuple[FingerprintBasis, ...]:
    if packed is None:
        return ()
    require_version(packed[0], _BASES_VERSION, "the list of fingerprint bases")
    return msgspec.msgpack.decode(zlib.decompress(packed[1:]), type=tuple[FingerprintBasis, ...])
