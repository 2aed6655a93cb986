"""Knowing a record again when it is repeated in another major version.

A record is remembered by the fingerprint of its own version, since a lossy conversion could make two records
look alike. A repeat takes on that fingerprint if either record converts into the other.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.client import headers as h
from headrace.contracts.pipeline import Dedupe
from headrace.pipelines.gate import sightings
from headrace.pipelines.gate.forms import Form
from headrace.pipelines.state.overlay import Overlay, state_key

# No UTF-8 text holds this byte, so these keys are no other state's.
_CONVERTED = b"\xfc"


class Fingerprints:
    def __init__(self, forms: Sequence[Form], dedupe: Dedupe, size: int) -> None:
        #: By position.
        self.own: NDArray[np.uint64] = np.zeros(size, dtype=np.uint64)
        self._converted: dict[int, bytes] = {}
        #: Conversions that do not show a repeat: one that lost something may have lost an update.
        self._doubtful: set[int] = set()
        for form in forms:
            rows = form.decoded.rows
            # The same numbers may mean something else in another version.
            prints = form.decoded.fingerprints(dedupe.ignore) ^ np.uint64(form.version.manifest.since)
            if form.converted:
                made = np.isin(rows, list(form.converted))
                packed = prints[made].astype("<u8").view("V8").tolist()
                self._converted |= zip(rows[made].tolist(), packed, strict=True)
                rows, prints = rows[~made], prints[~made]
            self.own[rows] = prints
            if dedupe.updates == "accept":
                self._doubtful |= {at for at, labels in form.converted.items() if h.LOSSY in dict(labels)}

    def enter(self, state: Overlay) -> None:
        """Call before judging a slot's records."""

    def judge(
        self, position: int, key: bytes, history: bytes, sighting: bytes, window_ms: int, updates: bool
    ) -> tuple[sightings.Judgement, bytes]:
        return sightings.judge(history, sighting, window_ms, updates)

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
                changes[_alias(key, other)] = found


def _alias(key: bytes, fingerprint: bytes) -> bytes:
    """Under this lies the fingerprint of the record that has that one in the other version."""
    return state_key(_CONVERTED + key + fingerprint)
