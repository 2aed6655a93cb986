"""Stage: make a copy of each valid record with no personal data in it, for the masked topic."""

import hmac
from collections.abc import Mapping

import numpy as np

from headrace.catalog.manifest import MaskedTopic
from headrace.contracts.stream import Stream
from headrace.kafka import headers as h
from headrace.kafka.records import usable_bytes
from headrace.pipelines.gate.batch import ACCEPTED, GateBatch
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.format import SchemaLookup
from headrace.schemas.model.violations import Violation
from headrace.schemas.records import RecordReader, record_writer

_KEY_AND_HEADER_BYTES = 64 * 1024
_TOO_BIG = Violation("size", "", "with its personal fields hashed, it is too big for the masked topic")


def mask(batch: GateBatch, maskers: Mapping[int, "Masker"]) -> None:
    """Fills each version's `masked`, and rejects records that hashing makes too big. May ask the registry."""
    for version in batch.versions:
        if masker := maskers.get(version.stream.major):
            version.masked = masker.values(batch, version.decoded)
            most = usable_bytes(batch.manifest.limits.inbox_bytes) - _KEY_AND_HEADER_BYTES
            too_big = [position for position, value in version.masked.items() if len(value) > most]
            batch.verdicts.reject_each(too_big, _TOO_BIG)


class Masker:
    """Masks the records of one major version."""

    def __init__(self, stream: Stream, masked: MaskedTopic, secret: bytes, lookup: SchemaLookup) -> None:
        assert stream.mask is not None
        self.topic, self._secret = masked.topic, secret
        #: The headers that the masked topic gets. A producer's may hold anything.
        self.shown = {h.CONTRACT, h.DEGRADED, h.OBSERVED, h.OVERRIDDEN, h.CONVERTED, h.LOSSY, h.REPLAYED}
        self.shown |= set() if stream.has_personal_position else {h.GEOHASH}
        self._reader, self._convert = RecordReader(stream.schema, lookup), stream.mask.converter(self._digest)
        self._write = record_writer(stream.mask.schema, masked.schema_id)

    def values(self, batch: GateBatch, decoded: DecodedBatch) -> dict[int, bytes]:
        """By position, for the records that are valid so far."""
        accepted = batch.verdicts.having(ACCEPTED)
        valid = accepted[np.isin(accepted, decoded.rows)].tolist()
        records = self._reader.read(valid, batch.records.values, batch.headers, decoded.encoded)
        return {position: self._write(self._convert(record)) for position, record in records}

    def keys(self, keys: list[bytes | None]) -> list[bytes | None]:
        """A key may hold anything, so each is hashed."""
        return [None if key is None else self._digest(key).encode() for key in keys]

    def _digest(self, data: bytes) -> str:
        return hmac.digest(self._secret, data, "sha256").hex()
