"""Writing records of any version again under one schema."""

from collections.abc import Callable, Sequence
from functools import cache
from uuid import UUID

from headrace.schemas.avro.encoding import encoder
from headrace.schemas.avro.reference import ReferenceReader
from headrace.schemas.envelope import Framing, Headers, frame, group_by_framing
from headrace.schemas.format import RecordSchema
from headrace.schemas.model.resolution import resolver


class Transcoder:
    def __init__(
        self, reader: RecordSchema, reader_id: int, lookup: Callable[[int | UUID], RecordSchema]
    ) -> None:
        self._prefix = frame(reader_id, b"")
        self._usual = Framing(reader_id, len(self._prefix))
        encode = encoder(reader.root)

        @cache
        def rewriter(framing: Framing) -> Callable[[bytes], bytes]:
            writer = lookup(framing.ref).root
            read, resolve = ReferenceReader(writer).read, resolver(writer, reader.root)
            return lambda value: self._prefix + encode(resolve(read(value, framing.start)))

        self._rewriter = rewriter

    def transcode(self, values: Sequence[bytes], headers: Sequence[Headers]) -> list[bytes]:
        """Avro records that the reader can decode, each with the reader's own five-byte prefix.

        One that has it already stays as it is. Fields that the reader lacks are left out.
        """
        written = list(values)
        for framing, positions in group_by_framing(values, headers).framed:
            if framing != self._usual:
                for position in positions.tolist():
                    written[position] = self._rewriter(framing)(values[position])
        return written
