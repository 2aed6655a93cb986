"""What a draft can start from: a schema file, a file of records, a subject or a topic."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from headrace.config.settings import Environment
from headrace.contracts.validation import no_schema_lookup
from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError
from headrace.kafka import headers as h
from headrace.kafka.cluster import Cluster
from headrace.ops.check.live import recent
from headrace.ops.draft.csv_inference import InferredFile, infer_from_csv
from headrace.ops.draft.json_inference import infer_from_json
from headrace.ops.publish import FileOptions, read_rows
from headrace.ops.publish.json_file import ROOT, read_items
from headrace.ops.publish.rows import format_of
from headrace.ops.publish.source import PASS_1, TextFile, open_text_file
from headrace.schemas.decoder import DecodedBatch, Decoder
from headrace.schemas.envelope import FramingGroups, group_by_framing
from headrace.schemas.format import RecordSchema
from headrace.schemas.model.violations import UnknownSchema
from headrace.schemas.registry import Registry
from headrace.schemas.supported import SCHEMA_SUFFIXES

_BATCH = 5_000


@dataclass(frozen=True)
class DraftSource:
    schema: RecordSchema
    #: The records as that schema reads them, if there are any. It can be iterated only once.
    batches: Iterable[DecodedBatch] = ()
    #: The schema's own file, if it has one.
    file: Path | None = None
    topic: str | None = None
    #: The Kafka keys of the first batch.
    keys: list[bytes | None] = field(default_factory=list)
    is_json: bool = False
    #: Remarks for the user. They quote no value.
    notes: list[str] = field(default_factory=list)


def from_file(path: Path, stream: str, options: FileOptions, *, header: bool = False) -> DraftSource:
    """An Avro schema, or records as `publish` takes them. Raises ConfigError.

    `header` says that a CSV file's first line names its columns, for a file where that cannot be told.
    """
    if path.suffix.lower() in (*SCHEMA_SUFFIXES, ".proto"):
        return DraftSource(Workspace(Path()).schema(str(path)), file=path)
    if not path.is_file():
        raise ConfigError(f"{path} is read more than once, so it cannot be a pipe; save it as a file")
    with open_text_file(path, options.codec, lambda _: None) as source:
        if (form := format_of(source, options)) == "csv":
            schema, values, notes = infer_from_csv(source, stream, options, header)
        else:
            schema, values, notes = _infer_from_json_file(source, stream, options, form)
    return DraftSource(schema, _json_batches(schema, values), notes=notes)


def from_subject(env: Environment, subject: str) -> DraftSource:
    registry = Registry(env.registry)
    if not (latest := registry.latest(subject)):
        hint = "" if subject.endswith("-value") else f"; a topic's subject is usually {subject}-value"
        raise ConfigError(f"the registry of {env.name} has no subject {subject}{hint}")
    try:
        return DraftSource(registry.schema(latest.id))
    except UnknownSchema as error:
        raise ConfigError(f"the subject {subject} cannot be used: {error}") from None


def from_topic(env: Environment, topic: str, stream: str, count: int) -> DraftSource:
    """Joins no consumer group, and writes nothing."""
    messages, registry = recent(Cluster(env), topic, count), Registry(env.registry)
    if not (filled := [one for one in messages if one.value() is not None]):
        raise ConfigError(f"the topic {topic} is missing or has no records; try its subject, with --subject")
    values, headers = [one.value() or b"" for one in filled], h.read_headers(filled)[0]
    schemas = list(_writers(group_by_framing(values, headers), registry))
    is_json = not schemas
    readings = [
        (schema, Decoder(schema, 0, registry.schema, always_json=is_json).decode(values, headers))
        for schema in schemas or [infer_from_json(values, stream)]
    ]
    schema, decoded = min(readings, key=lambda one: (len(one[1].violations), len(one[1].unknown)))
    note = "the topic has tombstones, which are quarantined unless the pipeline says `tombstones: pass`"
    keys, notes = [one.key() for one in filled], [note] if len(filled) < len(messages) else []
    return DraftSource(schema, [decoded], topic=topic, keys=keys, is_json=is_json, notes=notes)


def _writers(batch: FramingGroups, registry: Registry) -> Iterator[RecordSchema]:
    """The registered schemas that the records name, the most recently used first."""
    for framing, _ in sorted(batch.framed, key=lambda group: -group[1][-1]):
        with suppress(UnknownSchema):
            yield registry.schema(framing.ref)


def _infer_from_json_file(source: TextFile, stream: str, options: FileOptions, form: str) -> InferredFile:
    notes = []
    if form == "json" and not options.items and (items := _items_key(source)):
        options = replace(options, items=items)
        notes.append(f"took the records at {items!r}; --items names others")
    if form == "jsonl" and not options.items:
        texts = source.lines(None)
    else:
        texts = (text for _, text in read_items(source, options.items or ROOT, PASS_1))
    schema = infer_from_json((text.encode() for text in texts), stream)
    rows = read_rows(source.path, schema.columns, options, lambda _: None)
    return schema, (value for _, value in rows if value), notes


def _items_key(source: TextFile) -> str | None:
    """The key of the longest list of objects, if the file is one object that has such a list."""
    documents = read_items(source, ROOT, PASS_1)
    _, text = next(documents, (0, ""))
    if next(documents, None) or not text.startswith("{"):
        return None
    with suppress(ValueError, RecursionError):
        lists = {key: one for key, one in json.loads(text).items() if isinstance(one, list) and len(one) > 1}
        objects = [key for key, one in lists.items() if all(isinstance(item, dict) for item in one)]
        return max(objects, key=lambda key: len(lists[key]), default=None)
    return None


def _json_batches(schema: RecordSchema, values: Iterable[bytes]) -> Iterator[DecodedBatch]:
    decoder, rest = Decoder(schema, 0, no_schema_lookup, always_json=True), iter(values)
    while batch := list(islice(rest, _BATCH)):
        yield decoder.decode(batch, [None] * len(batch))
