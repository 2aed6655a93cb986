"""Stage: a copy of each accepted record with nothing personal in it, for the masked topic."""

import hmac
from collections.abc import Callable
from functools import cache
from uuid import UUID

import numpy as np

from headrace.catalog.manifest import MaskedTopic
from headrace.contracts.stream import Stream
from headrace.kafka import headers as h
from headrace.kafka.records import OutputRecord, usable_bytes
from headrace.pipelines.gate.batch import ACCEPTED, Arrivals, BatchVerdicts
from headrace.schemas.avro.encoding import encoder
from headrace.schemas.avro.reference import ReferenceReader
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.envelope import Framing, frame, group_by_framing
from headrace.schemas.format import RecordSchema
from headrace.schemas.model.resolution import resolver
from headrace.schemas.model.violations import Violation

#: Room for the key and the headers.
_BESIDE = 64 * 1024
_TOO_BIG = Violation("size", "", "with its personal fields hashed, it is too big for the masked topic")


class Masker:
    def __init__(
        self, stream: Stream, masked: MaskedTopic, secret: bytes, lookup: Callable[[int | UUID], RecordSchema]
    ) -> None:
        assert stream.mask is not None
        self.topic, self._secret = masked.topic, secret
        self._shown = {h.CONTRACT, h.DEGRADED, h.OBSERVED, h.OVERRIDDEN, h.CONVERTED, h.LOSSY, h.REPLAYED}
        self._shown |= set() if stream.has_personal_position else {h.GEOHASH}
        prefix, encode = frame(masked.schema_id, b""), encoder(stream.mask.schema.root)
        convert, reader = stream.mask.converter(self._digest), stream.schema.root

        @cache
        def rewriter(framing: Framing | None) -> Callable[[bytes], bytes]:
            """None stands for a record that the gate has rewritten."""
            writer, start = (lookup(framing.ref).root, framing.start) if framing else (reader, len(prefix))
            read, resolve = ReferenceReader(writer).read, resolver(writer, reader)
            return lambda value: prefix + encode(convert(resolve(read(value, start))))

        self._rewriter = rewriter

    def mask(
        self, limit: int, arrivals: Arrivals, decoded: DecodedBatch, verdicts: BatchVerdicts
    ) -> dict[int, bytes]:
        """The masked values of the records that are valid so far. Refuses those that have grown too big."""
        values, accepted = arrivals.batch.values, verdicts.having(ACCEPTED)
        valid = accepted[np.isin(accepted, decoded.rows)].tolist()
        masked = {at: self._rewriter(None)(decoded.encoded[at]) for at in valid if at in decoded.encoded}
        rest = [at for at in valid if at not in masked]
        written = [values[at] or b"" for at in rest]
        for framing, indices in group_by_framing(written, [arrivals.headers[at] for at in rest]).framed:
            masked |= {rest[index]: self._rewriter(framing)(written[index]) for index in indices.tolist()}
        most = usable_bytes(limit) - _BESIDE
        verdicts.reject_all({at: (_TOO_BIG,) for at, value in masked.items() if len(value) > most})
        return masked

    def outputs(
        self, masked: dict[int, bytes], validated: list[OutputRecord], positions: list[int]
    ) -> list[OutputRecord]:
        """A key, a timestamp or a producer's header may hold anything, so none passes as it is."""
        accepted = zip(positions, validated, strict=True)
        return [
            (
                masked.get(at),
                None if key is None else self._digest(key).encode(),
                partition,
                0,
                [pair for pair in headers if pair[0] in self._shown],
            )
            for at, (_, key, partition, _, headers) in accepted
        ]

    def _digest(self, data: bytes) -> str:
        return hmac.digest(self._secret, data, "sha256").hex()
