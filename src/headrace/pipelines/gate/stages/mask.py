"""Stage: make a copy of each valid record with no personal data in it, for the masked topic."""

import hashlib
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from headrace.catalog.manifest import MaskedTopic
from headrace.contracts.stream import Stream, is_plain
from headrace.kafka import headers as h
from headrace.kafka.records import usable_bytes
from headrace.pipelines.gate.batch import ACCEPTED, GateBatch, lengths, stored_records
from headrace.schemas.envelope import frame
from headrace.schemas.model.columns import Array
from headrace.schemas.model.violations import Violation

_KEY_AND_HEADER_BYTES = 64 * 1024
#: Masking makes several copies, so only about this many masked bytes are made at a time.
_SLICE_BYTES = 2**22
_HASH_BYTES = 64
_TOO_BIG = Violation("size", "", "with its personal fields hashed, it is too big for the masked topic")


def mask(batch: GateBatch, maskers: Mapping[int, "Masker"]) -> None:
    """Fills each version's `masked`, and rejects records that hashing makes too big."""
    for version in batch.versions:
        if masker := maskers.get(version.stream.major):
            positions, records = stored_records(version.decoded, batch.verdicts.outcomes == ACCEPTED)
            slices = masker.most_bytes(batch.records.value_sizes[positions]).cumsum() // _SLICE_BYTES
            values: list[bytes] = []
            for count in np.unique(slices, return_counts=True)[1].tolist():
                values += masker.values(records.slice(len(values), count))
            version.masked = dict(zip(positions.tolist(), values, strict=True))
            most = usable_bytes(batch.manifest.limits.inbox_bytes) - _KEY_AND_HEADER_BYTES
            batch.verdicts.reject_each(positions[lengths(values) > most].tolist(), _TOO_BIG)


class Masker:
    """Masks the records of one major version."""

    def __init__(self, stream: Stream, masked: MaskedTopic, secret: bytes) -> None:
        assert stream.mask is not None
        self.topic, self._prefix = masked.topic, frame(masked.schema_id, b"")
        self._mask, self._codec = stream.mask, stream.mask.schema.codec()
        #: The headers that the masked topic gets. A producer's may hold anything.
        self.shown = {h.CONTRACT, h.DEGRADED, h.OBSERVED, h.OVERRIDDEN, h.CONVERTED, h.LOSSY, h.REPLAYED}
        self.shown |= set() if stream.has_personal_position else {h.GEOHASH}
        # HMAC by RFC 2104. Hashing the padded key only once takes a third of the time of `hmac.digest`.
        key = (secret if len(secret) <= 64 else hashlib.sha256(secret).digest()).ljust(64, b"\0")
        self._inner, self._outer = (hashlib.sha256(bytes(byte ^ pad for byte in key)) for pad in (0x36, 0x5C))

    def most_bytes(self, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
        """What records of those sizes may grow to. In an array or a map, each byte may become a hash."""
        paths = self._mask.hashable
        return sizes + _HASH_BYTES * (len(paths) if all(map(is_plain, paths)) else sizes)

    def keys(self, keys: list[bytes | None]) -> list[bytes | None]:
        digests = {key: None if key is None else self.digest(key).encode() for key in set(keys)}
        return list(map(digests.__getitem__, keys))

    def values(self, records: Array) -> list[bytes]:
        return self._codec.write_columns(self._prefix, self._mask.masked(records, self.digest))

    def digest(self, data: bytes) -> str:
        inner, outer = self._inner.copy(), self._outer.copy()
        inner.update(data)
        outer.update(inner.digest())
        return outer.hexdigest()
