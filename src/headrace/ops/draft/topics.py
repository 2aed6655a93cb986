"""Recognises the format and the record types of a topic's recent records."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from headrace.catalog.topic_configs import is_compacted
from headrace.config.settings import Environment
from headrace.core.errors import ConfigError
from headrace.kafka import headers as h
from headrace.kafka.cluster import Cluster
from headrace.ops.check.live import recent
from headrace.ops.draft.json_inference import infer_types
from headrace.ops.draft.sources import DraftSource, DraftType, from_schema_file
from headrace.ops.draft.tables import ChangeSample, key_fields
from headrace.schemas.decoder import Decoder
from headrace.schemas.envelope import Headers, PackedValues, group_by_framing
from headrace.schemas.format import RecordSchema, SchemaLookup
from headrace.schemas.key_decoder import KeyDecoder
from headrace.schemas.model.violations import UnknownSchema
from headrace.schemas.registry import Registry

_TOMBSTONES = "the topic has tombstones, which are quarantined unless the pipeline says `tombstones: pass`"
_OTHER_TYPES = "a type that the sample lacks is quarantined unless the pipeline says `otherTypes: pass`"


def from_topic(
    env: Environment, topic: str, stream: str, count: int, file: Path | None = None
) -> DraftSource:
    """`file` is the schema of records that name none. Joins no consumer group, and writes nothing."""
    messages = recent(cluster := Cluster(env), topic, count)
    if not (filled := [one for one in messages if one.value() is not None]):
        raise ConfigError(f"the topic {topic} is missing or has no records; try its subject, with --subject")
    values, keys = [one.value() or b"" for one in filled], [one.key() for one in filled]
    headers = h.read_headers(filled)[0]
    source = TopicSample(values, keys, headers, Registry(env.registry).schema).source(topic, stream, file)
    notes = [*source.notes, *[_OTHER_TYPES] * (len(source.types) > 1)]
    source = replace(source, topic=topic, notes=notes, is_compacted=is_compacted(cluster.config(topic)))
    if not (source.is_cdc or source.is_compacted):
        return replace(source, notes=notes + [_TOMBSTONES] * (len(filled) < len(messages)))
    names = KeyDecoder(env.registry, topic, lambda frame: [dict.fromkeys(frame.columns)] * len(frame))
    framed = names.decode(keys, headers)
    return replace(source, key_fields=key_fields([framed.get(at, key) for at, key in enumerate(keys)]))


class TopicSample:
    def __init__(
        self, values: list[bytes], keys: list[bytes | None], headers: Sequence[Headers], lookup: SchemaLookup
    ) -> None:
        self._values, self._keys, self._headers, self._lookup = PackedValues(values), keys, headers, lookup
        self._groups = group_by_framing(self._values, self._headers)

    def source(self, topic: str, stream: str, file: Path | None) -> DraftSource:
        """Goes by what most of the records are. Raises ConfigError."""
        written = list(self._written())
        framed = sum(len(positions) for _, positions in written)
        json = [at for at in self._groups.unframed if self._values[at].lstrip().startswith(b"{")]
        is_framed = framed > len(json) or (framed and not json)
        if is_framed and file:
            raise ConfigError(f"the records of {topic} name their schemas; leave out {file}")
        changes = ChangeSample(self._values, self._headers, self._lookup)
        if is_framed and (row := changes.framed([writer for writer, _ in written])):
            return DraftSource([row], is_cdc=True, notes=changes.notes)
        if not (is_framed or file) and (row := changes.plain(stream)):
            return DraftSource([row], input="json", has_schema=False, is_cdc=True, notes=changes.notes)
        if is_framed:
            source = DraftSource(list(self._framed_types(written)))
        elif file:
            source = self._under(
                from_schema_file(file), 2 * len(json + self._groups.json) > len(self._values)
            )
        elif json or self._groups.json:
            inferred = infer_types(self._values, stream)
            types = [self._read(schema, positions, "json") for schema, positions in inferred]
            source = DraftSource(types, input="json", has_schema=False)
        else:
            raise ConfigError(
                f"the records of {topic} are not JSON objects, and name no schema that the registry has. "
                "If they are Avro or Protobuf with no framing, give their .avsc or .proto file too: "
                f"`headrace contract draft {stream} FILE --topic {topic}`"
            )
        covered = sum(len(one.keys) for one in source.types) + len(self._groups.json) * (
            source.input == "framed"
        )
        if (rest := len(self._values) - covered) > 0:
            source.notes.append(
                f"{rest:,} of {len(self._values):,} records are in another format, or damaged"
            )
        return source

    def _written(self) -> Iterator[tuple[RecordSchema, list[int]]]:
        """Each registered record type with its positions, the most recently used schema first."""
        for framing, positions in sorted(self._groups.framed, key=lambda group: -group[1][-1]):
            with suppress(UnknownSchema):
                schema = self._lookup(framing.ref)
                records = schema.format.records(schema)
                for writer, _, own in schema.format.by_record(
                    schema, framing, self._values, positions, records
                ):
                    if isinstance(writer, RecordSchema):
                        yield writer, own.tolist()

    def _framed_types(self, written: list[tuple[RecordSchema, list[int]]]) -> Iterator[DraftType]:
        """Of the versions of a schema, takes the one that has the most types and reads them best."""
        counts = Counter(writer.format for writer, positions in written for _ in positions)
        written = [one for one in written if one[0].format is counts.most_common(1)[0][0]]
        former = {alias: writer.name for writer, _ in written for alias in writer.root.aliases}
        left: dict[str, list[int]] = defaultdict(list)
        for writer, positions in written:
            left[former.get(writer.name, writer.name)] += positions
        while left:
            choices = [
                [self._read(one, sorted(left.get(one.name, ())), "framed") for one in _siblings(writer, left)]
                for writer, _ in written
                if writer.name in left
            ]
            for one in min(choices, key=lambda types: (-sum(bool(t.keys) for t in types), *_misfit(types))):
                left.pop(one.schema.name, None)
                yield one

    def _under(self, given: DraftSource, is_json: bool) -> DraftSource:
        """Outside a union, a record with no framing does not tell its type, so the best fit is taken."""
        form = "json" if is_json or given.types[0].schema.format.is_json else "unframed"
        readings = [self._read(one.schema, range(len(self._values)), form) for one in given.types]
        if all(_misfit([one])[0] == len(self._values) for one in readings):
            raise ConfigError(
                f"none of the topic's records fits {given.file}; give the schema that wrote them"
            )
        if not given.types[0].schema.in_union:
            return replace(given, types=[min(readings, key=lambda one: _misfit([one]))], input=form)
        fitting = (
            [at for one in own.batches for at in one.rows.tolist() if at not in one.violations]
            for own in readings
        )
        readings = [self._read(own.schema, at, form) for own, at in zip(readings, fitting, strict=True)]
        return replace(given, types=readings, input=form)

    def _read(self, schema: RecordSchema, positions: Sequence[int], form: str) -> DraftType:
        decoder = Decoder(schema, 0, self._lookup, always_json=form == "json", unframed=form == "unframed")
        values, headers = [self._values[at] for at in positions], [self._headers[at] for at in positions]
        keys = [self._keys[at] for at in positions]
        return DraftType(schema, [decoder.decode(values, headers)] if values else [], keys)


def _siblings(writer: RecordSchema, wanted: dict[str, list[int]]) -> list[RecordSchema]:
    """The wanted types of the writer's schema. Of a union, every member."""
    records = [one for one in writer.format.records(writer) if one.in_union == writer.in_union]
    return [
        one for one in records if (one.selector == writer.selector if one.in_union else one.name in wanted)
    ]


def _misfit(types: list[DraftType]) -> tuple[int, int]:
    batches = [batch for one in types for batch in one.batches]
    return sum(len(one.violations) for one in batches), sum(len(one.unknown) for one in batches)
