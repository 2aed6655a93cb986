"""Records that have passed the decoder, read one at a time and written again under one schema."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from headrace.schemas.envelope import PREFIX_BYTES, Framing, Headers, group_by_framing
from headrace.schemas.format import Codec, RecordSchema, SchemaLookup


def record_writer(schema: RecordSchema, schema_id: int) -> Callable[[Any], bytes]:
    """A function from a decoded value to a Kafka value, framed with that id."""
    prefix, write = schema.prefix(schema_id), schema.codec().write
    return lambda record: prefix + write(record)


class Transcoder:
    """Writes the records of any writer again under `schema`. Fields that it lacks are left out."""

    def __init__(self, schema: RecordSchema, schema_id: int, lookup: SchemaLookup) -> None:
        self.schema, self._own_framing = schema, Framing(schema_id, PREFIX_BYTES)
        self._lookup, self._write = lookup, record_writer(schema, schema_id)
        self._codec = cache(self._codec_for)
        self._to_python = schema.codec(PREFIX_BYTES).to_python

    def transcode(self, values: Sequence[bytes], headers: Sequence[Headers]) -> list[bytes]:
        """Each value with the schema's own id as its prefix. One that has it already is unchanged."""
        written = list(values)
        for framing, positions in group_by_framing(values, headers).framed:
            if framing != self._own_framing:
                records = self._codec(framing).read_all([values[at] for at in positions.tolist()])
                for position, record in zip(positions.tolist(), records, strict=True):
                    written[position] = self._write(record)
        return written

    def to_python(self, values: Sequence[bytes], headers: Sequence[Headers]) -> list[Any]:
        """Each record as an application gets it from a stock deserializer of the schema."""
        return list(map(self._to_python, self.transcode(values, headers)))

    def _codec_for(self, framing: Framing) -> Codec:
        writer, schema = self._lookup(framing.ref), self.schema
        return writer.format.codec(schema if writer == schema else writer, schema, framing.start)
