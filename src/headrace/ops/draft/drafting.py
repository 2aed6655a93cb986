"""Writes a draft's contract, schema and pipeline."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from ruamel.yaml import YAML

from headrace.contracts.odcs.properties import FrameField, fitting_types
from headrace.contracts.validation import no_schema_lookup
from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError
from headrace.ops.draft.heuristics import words
from headrace.ops.draft.profile import SampleProfile, home_field, key_candidate, primary_key, profile_of
from headrace.ops.draft.sources import DraftSource
from headrace.ops.draft.tables import ChangeSample
from headrace.schemas.format import SchemaReference
from headrace.schemas.model.types import Type, within
from headrace.schemas.reader_types import short_name

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_OPENING = "# A draft: types, `required`, keys and the `pii` tags are guesses.\n"
_NO_KEY = "# To drop repeats, mark the field that identifies a record `primaryKey: true`.\n"


@dataclass(frozen=True)
class DraftResult:
    files: tuple[str, ...]
    partitioned: str
    personal: tuple[str, ...]
    #: How many records were read.
    records: int
    notes: tuple[str, ...]
    #: Only a table's, whose Kafka key names it.
    primary_key: tuple[str, ...]
    #: A field that could be the primary key. It is not set, since a wrong one would hold records back.
    key_candidate: str | None
    format: str
    #: The names of the record types.
    types: tuple[str, ...]


def draft(
    root: Path, name: str, source: DraftSource, *, owner: str | None = None, partitioned: str | None = None
) -> DraftResult:
    """Writes all of the files or none, and no record's value in any. Raises ConfigError."""
    if not _NAME.fullmatch(name):
        raise ConfigError(f"{name!r} cannot name a stream; use letters, digits, `.`, `_` and `-`")
    if not source.topic and (row := ChangeSample([], [], no_schema_lookup).framed([source.types[0].schema])):
        source = replace(source, types=[row], is_cdc=True)
    profiles, is_table = list(map(profile_of, source.types)), source.is_cdc or source.is_compacted
    if is_table and partitioned:
        raise ConfigError("the rows of a table go by their key; leave out --partitioned")
    home = "" if is_table else home_field(profiles, partitioned)
    keys = [primary_key(one, source.key_fields) if is_table else () for one in profiles]
    properties = [
        _DraftProperties(one, home, source, own.properties, key)
        for one, own, key in zip(profiles, source.types, keys, strict=True)
    ]
    contract_file, (schema_files, schemas) = f"contracts/{name}.odcs.yaml", _schema_files(root, name, source)
    texts = {
        contract_file: _OPENING + _NO_KEY * (not keys[0]) + _yaml(_contract(name, source, owner, properties)),
        **schemas,
        f"pipelines/{name}.yaml": _yaml(_pipeline(source, contract_file, schema_files, partitioned)),
    }
    _write(root, texts, other_spelling=f"pipelines/{name}.yml")
    notes = (*source.notes, *_notes(name, profiles, home, owner))
    try:
        Workspace(root).stream(name)
    except ConfigError as error:
        notes += (f"the draft needs mending: {error}",)
    tagged = tuple(dict.fromkeys(path for one in properties for path in one.tagged))
    first, *others = map(key_candidate, profiles)
    candidate = first if set(others) <= {first} else None
    records, types = sum(one.records for one in profiles), tuple(one.schema.name for one in source.types)
    form = "plain JSON" if source.input == "json" else source.types[0].schema.format.name
    form += ", from Debezium" * source.is_cdc + ", compacted" * source.is_compacted
    return DraftResult(tuple(texts), home, tagged, records, notes, keys[0], candidate, form, types)


class _DraftProperties:
    """Builds the contract's `properties`, and lists the paths that it tags as personal."""

    def __init__(
        self,
        profile: SampleProfile,
        home: str,
        source: DraftSource,
        more: dict[str, dict[str, Any]],
        key: tuple[str, ...],
    ) -> None:
        self._more, self._key, self._is_cdc, has_schema = more, key, source.is_cdc, source.has_schema
        fields = [one for node in profile.root.walk() for one in node.fields]
        #: The JSON keys that no field can be named for.
        self._keys = {} if has_schema else {one.type.path: one.aliases[0] for one in fields if one.aliases}
        #: The types that only the contract will state.
        self._declared = {} if has_schema else {node.path: node for node in profile.root.walk()}
        self._required = {one.type.path for one in fields if not one.type.nullable}
        self._personal, self._home = profile.personal, home
        self.tagged: list[str] = []

    def of(self, record: FrameField, covered: bool = False) -> list[dict[str, Any]]:
        """Leaves out what Debezium adds to a flattened row."""
        names = (name for name in record.children if not (self._is_cdc and name.startswith("__")))
        fields = ((name, record.child(name)) for name in names)
        return [
            {"name": self._keys.get(one.path, name)} | self._described(one, covered) for name, one in fields
        ]

    def _described(self, field: FrameField, covered: bool) -> dict[str, Any]:
        """A tag covers all beneath it. A map is described, and tagged, as a whole."""
        kind = fitting_types(field)[0]
        entry: dict[str, Any] = {} if kind in ("map", "null") else {"logicalType": kind}
        if node := self._declared.get(field.path):
            kind = "array" if node.kind == "array" else kind  # Its items may look like a map's entries.
            entry = _declaration(node, kind)
        entry |= self._more.get(field.path, {})
        if field.path in (*self._required, self._home, *self._key):
            entry["required"] = True
        if field.path in self._key:
            entry["primaryKey"] = True
            entry |= {"primaryKeyPosition": self._key.index(field.path) + 1} if len(self._key) > 1 else {}
        if field.path == self._home:
            entry["partitioned"] = True
        inside = field.is_map and any(within(path, field.path) for path in self._personal)
        if not covered and (inside or field.path in self._personal):
            entry["tags"], covered = ["pii"], True
            self.tagged.append(field.path)
        if field.children:
            entry["properties"] = self.of(field, covered)
        elif kind == "array":
            entry["items"] = self._described(field.item(), covered)
        return entry


def _declaration(node: Type, kind: str) -> dict[str, Any]:
    """The keys from which a contract alone gives that type back."""
    if node.symbols:
        return {"logicalType": kind, "enum": [{"value": symbol} for symbol in node.symbols]}
    if node.meaning == "local-timestamp":
        return {"logicalType": kind, "logicalTypeOptions": {"timezone": False}}
    return {} if node.is_text else {"logicalType": "object" if kind == "map" else kind}


def _contract(
    name: str, source: DraftSource, owner: str | None, properties: list[_DraftProperties]
) -> dict[str, Any]:
    schemas = [one.schema for one in source.types]
    names = {one.name for own in schemas if not source.is_cdc for one in own.format.records(own)}
    uses, objects = Counter(short_name(one).lower() for one in names), []
    for schema, own in zip(schemas, properties, strict=True):
        is_plain = source.has_schema and uses[short_name(schema.name).lower()] == 1
        record = {"name": short_name(schema.name) if is_plain else schema.name, "physicalType": "topic"}
        record |= {"name": name, "physicalType": "table"} if source.is_cdc else {}
        objects.append(record | {"properties": own.of(FrameField.record(schema.columns))})
    return {
        "apiVersion": "v3.2.0",
        "kind": "DataContract",
        "id": name,
        "version": "1.0.0",
        "status": "draft",
        "team": {"name": owner or name},
        "schema": objects,
    }


def _pipeline(source: DraftSource, contract: str, schemas: list[str], home: str | None) -> dict[str, Any]:
    """A field that the user chose is the home even if it is a date, which `partitioned` alone is not."""
    chosen = {"home": [home] if home in ("key", "primaryKey") else home} if home else {}
    existing = {"topics": {"raw": source.topic}, "mode": "observe"} if source.topic else {}
    named = {"schema": schemas if len(schemas) > 1 else schemas[0]} if schemas else {}
    given = {"input": source.input} if schemas and source.input != "framed" else {}
    table = ({"cdc": "debezium"} if source.is_cdc else {}) | (
        {"compacted": True} if source.is_compacted else {}
    )
    return {"contract": contract} | named | table | chosen | existing | given


def _notes(name: str, profiles: list[SampleProfile], home: str, owner: str | None) -> Iterator[str]:
    if not owner:
        yield f"the owner is a team called {name}; put the real one under `team`"
    records = sum(one.records for one in profiles)
    for reason, count in sum((one.invalid for one in profiles), Counter[str]()).most_common(5):
        yield f"{count:,} of {records:,} records cannot be read: {reason}"
    if lacking := sum(one.nulls[home] for one in profiles):
        yield f"{lacking:,} records lack {home}, which a partitioned field must never be without"


def _schema_files(root: Path, name: str, source: DraftSource) -> tuple[list[str], dict[str, str]]:
    """The files that the pipeline names, and the texts to write. Several go in a folder of their own."""
    file = source.file and source.file.resolve()
    if file and file.is_relative_to(root.resolve() / "schemas"):
        return [file.relative_to(root.resolve()).as_posix()], {}
    schemas = {one.schema.text: one.schema for one in source.types if source.has_schema}.values()
    named, texts = [], dict[str, str]()
    for schema in schemas:
        form, files = schema.format, _imported(schema.references)
        stem = name if len(schemas) == 1 else "_".join(words(schema.name)) or name
        folder = "schemas" if len(schemas) == 1 and not files else f"schemas/{name}"
        while stem + form.suffix in files or f"{folder}/{stem}{form.suffix}" in texts:
            stem += "_"
        if any(texts.get(f"{folder}/{path}", text) != text for path, text in files.items()):
            folder += f"/{stem}"  # It imports another version of a file than an earlier schema does.
        files[stem + form.suffix] = _laid_out(schema.text)
        texts |= {f"{folder}/{path}": text for path, text in files.items()}
        named.append(f"{folder}/{stem}{form.suffix}")
    return named, texts


def _laid_out(text: str) -> str:
    """A registry keeps JSON on one line."""
    return msgspec.json.format(text, indent=2) + "\n" if text.startswith(("{", "[")) else text


def _imported(references: Iterable[SchemaReference]) -> dict[str, str]:
    texts: dict[str, str] = {}
    waiting = list(references)
    for one in waiting:  # The list grows.
        if one.name not in texts:
            texts[one.name] = one.text
            waiting += one.references
    return texts


def _yaml(data: dict[str, Any]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.indent(sequence=4, offset=2)
    yaml.dump(data, text)
    return text.getvalue()


def _write(root: Path, texts: dict[str, str], other_spelling: str) -> None:
    if taken := [file for file in (*texts, other_spelling) if (root / file).exists()]:
        raise ConfigError(f"{taken[0]} exists already, and a draft overwrites nothing; choose another name")
    written: list[Path] = []
    try:
        for file, text in texts.items():
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            with (root / file).open("x", encoding="utf-8") as target:
                written.append(root / file)
                target.write(text)
    except OSError as error:
        for path in written:
            path.unlink()
        raise ConfigError(f"cannot write {error.filename}: {error.strerror}") from None
