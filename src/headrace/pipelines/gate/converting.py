"""Writing records of one major version as the other, and finding what that loses."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from headrace.client import headers as h
from headrace.contracts.conversion import Conversion
from headrace.pipelines.gate.arrivals import Arrivals
from headrace.pipelines.gate.forms import Lookup, Version
from headrace.pipelines.gate.verdicts import ACCEPTED, Verdicts
from headrace.schemas.decoder import Decoded
from headrace.schemas.encoding import encoder
from headrace.schemas.framing import Framing, frame, sort_batch
from headrace.schemas.reference import ReferenceReader
from headrace.schemas.resolution import resolver
from headrace.schemas.types import UNKNOWN_KEYS, Misfit
from headrace.schemas.unknown import from_json, to_json
from headrace.schemas.violation import Violation

#: Within the room that every record has for our headers.
_MOST_LOSSY_BYTES = 300


class Converter:
    def __init__(
        self, source: Version, target: Version, there: Conversion, back: Conversion, lookup: Lookup
    ) -> None:
        self._there, self._back, self._into = there, back, target.stream.contract.label
        self._drops_unknown = target.stream.contract.drops_unknown
        self._label = h.CONVERTED, source.stream.contract.label.encode()
        schema, reader = target.stream.schema, source.stream.schema.root
        self._prefix, self._encode = frame(target.manifest.schema_id, b""), encoder(schema.root)
        self._decoder = target.stream.decoder(target.manifest.schema_id, lambda _: schema, raw=False)

        @cache
        def reading(framing: Framing | None) -> Callable[[bytes], Any]:
            """None stands for a record that the gate has rewritten."""
            written = lookup(framing.ref) if framing else source.stream.schema
            writer = reader if written.text == source.stream.schema.text else written.root
            read, resolve = ReferenceReader(writer).read, resolver(writer, reader)
            return lambda value: resolve(read(value, framing.start if framing else len(self._prefix)))

        self._reading = reading

    def convert(
        self, own: Decoded, absent: frozenset[int], arrivals: Arrivals, verdicts: Verdicts
    ) -> tuple[Decoded, dict[int, h.Headers]]:
        """The conversions of the records that are valid so far, and the headers that label each."""
        wanted = (verdicts.outcomes[own.rows] == ACCEPTED) & ~np.isin(own.rows, list(absent))
        positions = own.rows[wanted].tolist()
        records, made = dict(self._records(positions, own, arrivals)), {}
        results = self._there.convert([records[at] for at in positions], own.resolved.filter(wanted))
        for position, result in zip(positions, results, strict=True):
            if isinstance(result, Misfit):
                message = f"converted to {self._into}, the field {result}"
                verdicts.refuse(position, [Violation("migration", result.path, message)])
            else:
                made[position] = result
        values = {at: self._prefix + self._encode(record) for at, record in made.items()}
        decoded = self._decoder.decode(list(values.values()), [None] * len(values)).placed(list(values))
        verdicts.refuse_all(decoded.violations)
        decoded.encoded.update(values)
        done = decoded.rows.tolist()
        decoded.marks.update({at: own.marks[at] for at in done if at in own.marks})
        if not self._drops_unknown:
            decoded.kept.update({at: own.kept[at] for at in done if at in own.kept})
            decoded.cut.update({at: own.cut[at] for at in done if at in own.cut})
            for at, kept in decoded.kept.items():
                times = dict(own.cut.get(at, ()))
                keys = {key: value for key, value in from_json(kept).items() if key not in times}
                decoded.whole[at] = made[at] | {UNKNOWN_KEYS: to_json(keys)}
        returned = self._back.convert([made[at] for at in done], decoded.frame)
        return decoded, {
            at: self._labels(records[at], back, own.has_more(at) and at not in own.encoded)
            for at, back in zip(done, returned, strict=True)
        }

    def _records(self, positions: list[int], own: Decoded, arrivals: Arrivals) -> Iterator[tuple[int, Any]]:
        yield from ((at, self._reading(None)(own.encoded[at])) for at in positions if at in own.encoded)
        rest = [at for at in positions if at not in own.encoded]
        values = [arrivals.batch.values[at] or b"" for at in rest]
        for framing, indices in sort_batch(values, [arrivals.headers[at] for at in rest]).avro:
            yield from ((rest[index], self._reading(framing)(values[index])) for index in indices.tolist())

    def _labels(self, record: dict[str, Any], back: Any, has_more: bool) -> h.Headers:
        """`*` stands for fields or symbols that only the writer's schema has, or for too many to name."""
        if isinstance(back, Misfit):
            lost = [back.path]
        else:  # NaN differs from itself.
            lost = [
                name for name, was in record.items() if was != back[name] and repr(was) != repr(back[name])
            ]
        names = ",".join(lost + ["*"] * has_more).encode()
        if not names:
            return [self._label]
        return [self._label, (h.LOSSY, names if len(names) <= _MOST_LOSSY_BYTES else b"*")]
