"""What a draft starts from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from headrace.catalog.partitioner import no_schema_lookup
from headrace.schemas.decoder import DecodedBatch, Decoder
from headrace.schemas.format import RecordSchema

_BATCH = 5_000


@dataclass(frozen=True)
class DraftSource:
    schema: RecordSchema
    #: The records as that schema reads them, if there are any. May be gone through once.
    batches: Iterable[DecodedBatch] = ()
    #: The schema's own file, if it has one.
    file: Path | None = None
    topic: str | None = None
    #: The Kafka keys of the first batch.
    keys: list[bytes | None] = field(default_factory=list)
    is_json: bool = False
    #: For the user. They quote no value.
    notes: list[str] = field(default_factory=list)


def json_batches(schema: RecordSchema, values: Iterable[bytes]) -> Iterator[DecodedBatch]:
    decoder, rest = Decoder(schema, 0, no_schema_lookup, always_json=True), iter(values)
    while batch := list(islice(rest, _BATCH)):
        yield decoder.decode(batch, [None] * len(batch))
