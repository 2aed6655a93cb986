"""What a draft starts from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from headrace.client.inlet import never
from headrace.schemas.avro import AvroSchema
from headrace.schemas.decoder import Decoded, Decoder

_BATCH = 5_000


@dataclass(frozen=True)
class Origin:
    schema: AvroSchema
    #: The records as that schema reads them, if there are any. May be gone through once.
    batches: Iterable[Decoded] = ()
    #: The schema's own file, if it has one.
    file: Path | None = None
    topic: str | None = None
    #: The Kafka keys of the first batch.
    keys: list[bytes | None] = field(default_factory=list)
    is_json: bool = False
    #: For the user. They quote no value.
    notes: list[str] = field(default_factory=list)


def json_batches(schema: AvroSchema, values: Iterable[bytes]) -> Iterator[Decoded]:
    decoder, rest = Decoder(schema, 0, never, always_json=True), iter(values)
    while batch := list(islice(rest, _BATCH)):
        yield decoder.decode(batch, [None] * len(batch))
