"""Writes a draft's contract, schema and pipeline."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
from ruamel.yaml import YAML

from headrace.contracts.odcs.properties import FrameField, fitting_types
from headrace.core.errors import ConfigError
from headrace.ops.draft.profile import SampleProfile, home_field, key_candidate, profile_of
from headrace.ops.draft.sources import DraftSource
from headrace.schemas.model.types import within

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_OPENING = """\
# A draft: types, `required`, `partitioned` and the `pii` tags are guesses.
# To drop repeats, mark the field that identifies a record `primaryKey: true`.
"""


@dataclass(frozen=True)
class DraftResult:
    files: tuple[str, ...]
    partitioned: str
    personal: tuple[str, ...]
    #: How many records were read.
    records: int
    notes: tuple[str, ...]
    #: A field that could be the primary key. None is set, since a wrong one would hold records back.
    key_candidate: str | None


def draft(
    root: Path, name: str, source: DraftSource, *, owner: str | None = None, partitioned: str | None = None
) -> DraftResult:
    """Writes all of the files or none, and no record's value in any. Raises ConfigError."""
    if not _NAME.fullmatch(name):
        raise ConfigError(f"{name!r} cannot name a stream; use letters, digits, `.`, `_` and `-`")
    profile = profile_of(source)
    home = home_field(source, profile, partitioned)
    properties = _DraftProperties(source, profile, home)
    contract_file, own_schema = f"contracts/{name}.odcs.yaml", _schema_in(root, source)
    schema_file = own_schema or f"schemas/{name}{source.schema.format.suffix}"
    texts = {
        contract_file: _OPENING + _yaml(_contract(name, source, owner, properties)),
        schema_file: json.dumps(json.loads(source.schema.text), indent=2) + "\n",
        f"pipelines/{name}.yaml": _yaml(_pipeline(source, contract_file, schema_file, partitioned)),
    }
    texts.pop(own_schema, None)
    _write(root, texts, other_spelling=f"pipelines/{name}.yml")
    notes = (*source.notes, *_notes(name, profile, home, owner))
    candidate = key_candidate(source, profile)
    return DraftResult(tuple(texts), home, tuple(properties.tagged), profile.records, notes, candidate)


class _DraftProperties:
    """Builds the contract's `properties`, and lists the paths that it tags as personal."""

    def __init__(self, source: DraftSource, profile: SampleProfile, home: str) -> None:
        fields = (one for node in source.schema.root.walk() for one in node.fields)
        self._required = {one.type.path for one in fields if not one.type.nullable}
        self._personal, self._home = profile.personal, home
        self.tagged: list[str] = []

    def of(self, record: FrameField, covered: bool = False) -> list[dict[str, Any]]:
        return [{"name": name} | self._described(record.child(name), covered) for name in record.children]

    def _described(self, field: FrameField, covered: bool) -> dict[str, Any]:
        """A tag covers all beneath it. A map is described, and tagged, as a whole."""
        kind = fitting_types(field)[0]
        entry: dict[str, Any] = {} if kind in ("map", "null") else {"logicalType": kind}
        if field.path in self._required or field.path == self._home:
            entry["required"] = True
        if field.path == self._home:
            entry["partitioned"] = True
        inside = field.is_map and any(within(path, field.path) for path in self._personal)
        if not covered and (inside or field.path in self._personal):
            entry["tags"], covered = ["pii"], True
            self.tagged.append(field.path)
        if field.children:
            entry["properties"] = self.of(field, covered)
        elif field.dtype == pl.List and not field.is_map:
            entry["items"] = self._described(field.item(), covered)
        return entry


def _contract(
    name: str, source: DraftSource, owner: str | None, properties: _DraftProperties
) -> dict[str, Any]:
    record = {"name": source.schema.name.rpartition(".")[2], "physicalType": "topic"}
    return {
        "apiVersion": "v3.2.0",
        "kind": "DataContract",
        "id": name,
        "version": "1.0.0",
        "status": "draft",
        "team": {"name": owner or name},
        "schema": [record | {"properties": properties.of(FrameField.record(source.schema.columns))}],
    }


def _pipeline(source: DraftSource, contract: str, schema: str, home: str | None) -> dict[str, Any]:
    """A field that the user chose is the home even if it is a date, which `partitioned` alone is not."""
    chosen = {"home": [home] if home in ("key", "primaryKey") else home} if home else {}
    existing = {"topics": {"raw": source.topic}, "mode": "observe"} if source.topic else {}
    as_json = {"input": "json"} if source.is_json else {}
    return {"contract": contract, "schema": schema} | chosen | existing | as_json


def _notes(name: str, profile: SampleProfile, home: str, owner: str | None) -> Iterator[str]:
    if not owner:
        yield f"the owner is a team called {name}; put the real one under `team`"
    for reason, count in profile.invalid.most_common(5):
        yield f"{count:,} of {profile.records:,} records cannot be read: {reason}"
    if profile.nulls[home]:
        yield f"{profile.nulls[home]:,} records lack {home}, which a partitioned field must never be without"


def _schema_in(root: Path, source: DraftSource) -> str:
    """The path of the source's schema file if it is in the workspace already, else empty."""
    file = source.file and source.file.resolve()
    if file and file.is_relative_to(root.resolve() / "schemas"):
        return file.relative_to(root.resolve()).as_posix()
    return ""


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
