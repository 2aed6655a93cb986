"""Knowing a record again when it is repeated under another schema, or in another major version.

A record is remembered by its fingerprint under its own schema, and each slot stores the bases of the
fingerprints that it holds. A record that does not match its identity's history is tried under each of those.

Across major versions, a lossy conversion could make two records look alike. So a repeat takes on the stored
fingerprint only if either record converts into the other.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.client import headers as h
from headrace.contracts.pipeline import Dedupe
from headrace.formats import require_version
from headrace.pipelines.gate import sightings
from headrace.pipelines.gate.forms import Form
from headrace.pipelines.gate.sightings import Judgement
from headrace.pipelines.state.overlay import Overlay, state_key
from headrace.schemas.fingerprints import Basis, Fingerprinter, Prints

# No UTF-8 text holds this byte, so these keys are no other state's.
_CONVERTED = b"\xfc"
_BASES = state_key(b"\xfcbases")
_BASES_VERSION = 1
#: How many bases a slot keeps. The one that was used longest ago goes first.
_MOST_BASES = 32


class Fingerprints:
    def __init__(self, forms: Sequence[Form], dedupe: Dedupe, size: int) -> None:
        #: By position.
        self.own: NDArray[np.uint64] = np.zeros(size, dtype=np.uint64)
        self._converted: dict[int, bytes] = {}
        #: Conversions that do not show a repeat: one that lost something may have lost an update.
        self._doubtful: set[int] = set()
        self._forms = [(form, Fingerprinter(form.decoded, dedupe.ignore)) for form in forms]
        self._in_use: dict[Basis, None] = {}
        #: For the slot in hand: its state, and the bases in it. None stands for version 1.
        self._state = Overlay(lambda _: {})
        self._bases: tuple[Basis | None, ...] = ()
        self._others: dict[tuple[Basis | None, ...], dict[int, list[bytes]]] = {}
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

    def enter(self, state: Overlay) -> None:
        """Call before judging a slot's records. The bases are written each time, to outlast the records."""
        stored = _unpack(state.read([_BASES]).get(_BASES))
        bases = (*(basis for basis in stored if basis not in self._in_use), *self._in_use)
        state.changes[_BASES] = _pack(bases[-_MOST_BASES:])
        self._state, self._bases = state, (None, *bases)

    def judge(
        self, position: int, key: bytes, history: bytes, sighting: bytes, window_ms: int, updates: bool
    ) -> tuple[Judgement, bytes]:
        """As `sightings.judge`. A record that passes keeps its own fingerprint wherever it can."""
        verdict = sightings.judge(history, sighting, window_ms, updates)
        if verdict[0] is Judgement.DUPLICATE:
            return verdict
        for other in filter(history.__contains__, self._under_other_bases(position, key)):
            found = sightings.judge(history, sightings.with_fingerprint(sighting, other), window_ms, updates)
            if found[0] is Judgement.DUPLICATE:
                self._matched[position] = other
                return found
            if verdict[0] is Judgement.CONFLICT:
                verdict = found
        return verdict

    def aligned(
        self, positions: list[int], keys: list[bytes], firsts: list[bytes], state: Overlay
    ) -> Iterator[bytes]:
        """Each sighting, as its identity's history knows it. Judge one before taking the next."""
        owns, stored, changes = list(map(sightings.fingerprint_of, firsts)), state.read(keys), state.changes
        stored |= state.read([_alias(key, own) for key, own in zip(keys, owns, strict=True) if key in stored])
        for position, key, sighting, own in zip(positions, keys, firsts, owns, strict=True):
            converted, found = self._converted.get(position), own
            if history := changes.get(key) or stored.get(key):
                alias, trusted = _alias(key, own), None if position in self._doubtful else converted
                alike = (own, changes.get(alias) or stored.get(alias), trusted)
                found = next((one for one in sightings.fingerprints_in(history) if one in alike), own)
            yield sightings.with_fingerprint(sighting, found)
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

    def _all_under(self, bases: Sequence[Basis | None]) -> dict[int, list[bytes]]:
        found = defaultdict(list)
        for form, printer in self._forms:
            for part, prints in (each for basis in bases for each in printer.under(basis)):
                for at, other in zip(
                    part.positions.tolist(), _packed(_in_version(form, prints)), strict=True
                ):
                    if not (at in self._doubtful and at in form.converted):
                        found[at].append(other)
        return found


def _in_version(form: Form, prints: Prints) -> Prints:
    """The same numbers may mean something else in another version."""
    return prints ^ np.uint64(form.version.manifest.since)


def _packed(prints: Prints) -> list[bytes]:
    packed: list[bytes] = prints.astype("<u8").view("V8").tolist()
    return packed


def _alias(key: bytes, fingerprint: bytes) -> bytes:
    """Under this lies the fingerprint of the record that has that one in the other version."""
    return state_key(_CONVERTED + key + fingerprint)


@lru_cache(maxsize=64)
def _pack(bases: tuple[Basis, ...]) -> bytes:
    """A version byte, then MessagePack under zlib."""
    return bytes([_BASES_VERSION]) + zlib.compress(msgspec.msgpack.encode(bases))


@lru_cache(maxsize=64)
def _unpack(packed: bytes | None) -> tuple[Basis, ...]:
    if packed is None:
        return ()
    require_version(packed[0], _BASES_VERSION, "the list of fingerprint bases")
    return msgspec.msgpack.decode(zlib.decompress(packed[1:]), type=tuple[Basis, ...])
