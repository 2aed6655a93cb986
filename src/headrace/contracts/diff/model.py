"""The two sides of a comparison, and the changes that it finds."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property, partial
from typing import NamedTuple

from headrace.config.documents import Document
from headrace.contracts.contract import Contract
from headrace.contracts.odcs.properties import Property
from headrace.contracts.pipeline import Pipeline
from headrace.contracts.stream import Stream
from headrace.core.errors import Finding
from headrace.schemas.debezium.rows import RowSchema
from headrace.schemas.format import RecordSchema
from headrace.schemas.model.types import Field, Type, within

PRODUCERS, CONSUMERS, BOTH = ("producers",), ("consumers",), ("producers", "consumers")
_VERSION = re.compile(r"v?(\d{1,9})(?:\.(\d{1,9}))?(?:\.(\d{1,9}))?(?:[-+].*)?")


class ChangeRating(IntEnum):
    SAFE = 0  # passes, at a low risk
    RISKY = 1  # passes, at a high risk
    BREAKING = 2  # passes only in a new major version that runs beside the old
    REFUSED = 3  # never passes


@dataclass(frozen=True)
class ContractChange:
    """One difference between the base and the candidate."""

    rating: ChangeRating
    kind: str
    #: A file and line of the candidate.
    place: Finding
    message: str
    fix: str = ""
    #: Whom it breaks or affects, such as PRODUCERS.
    breaks: tuple[str, ...] = ()
    field: str = ""
    #: The declared consumers among them.
    consumers: tuple[str, ...] = ()


Changes = Iterator[ContractChange]

safe = partial(ContractChange, ChangeRating.SAFE)
risky = partial(ContractChange, ChangeRating.RISKY)
breaking = partial(ContractChange, ChangeRating.BREAKING)
refused = partial(ContractChange, ChangeRating.REFUSED)


class SemanticVersion(NamedTuple):
    major: int
    minor: int
    patch: int


@dataclass(frozen=True)
class ComparedVersion:
    """One major version of a stream, or one of its record types, indexed by field path."""

    stream: Stream
    #: Its schema files and those that they import, by path.
    texts: Mapping[str, str]
    #: The earlier schemas of this major version, by file.
    kept: Mapping[str, RecordSchema] = field(default_factory=dict)

    @property
    def contract(self) -> Contract:
        return self.stream.contract

    @property
    def major(self) -> int | None:
        return number.major if (number := parse_version(self.contract.version)) else None

    @cached_property
    def members(self) -> list["ComparedVersion"]:
        """Each record type, with its own record of each kept file. A lone type's may have another name."""
        found = []
        for own in self.stream.types:
            kept = {}
            imported = {one for schema in self.kept.values() for one in schema.imports}
            for file, first in self.kept.items():
                named = [one for one in first.format.records(first) if one.name == own.schema.name]
                if named if own.is_member else file not in imported:
                    kept[file] = named[0] if named else first
            found.append(replace(self, stream=own, kept=kept))
        return found

    @cached_property
    def properties(self) -> dict[str, Property]:
        return {prop.field.path: prop for prop in self.contract.layout.properties}

    @cached_property
    def fields(self) -> dict[str, Field]:
        return {one.type.path: one for node in self.stream.schema.root.walk() for one in node.fields}

    @cached_property
    def types(self) -> dict[str, Type]:
        """The types of fields, array items and map values, and of the record itself."""
        root = self.stream.schema.root
        inner = {node.inner.path: node.inner for node in root.walk() if node.kind in ("array", "map")}
        return {"": root} | {path: one.type for path, one in self.fields.items()} | inner

    @cached_property
    def written_types(self) -> dict[str, Type]:
        """As `types`, and as consumers read them: a row's own types are wider than those of its events."""
        if not isinstance(row := self.stream.schema, RowSchema) or not row.form:
            return self.types
        return {
            at: (at and row.event.root.at(row.event_paths(at)[-1])) or one for at, one in self.types.items()
        }

    @property
    def enums(self) -> list[Type]:
        return [node for node in self.stream.schema.root.walk() if node.kind == "enum"]

    def place(self, path: str) -> Finding:
        """A field's line: in the contract if that lists it, else in the schema."""
        return self.properties[path].node.place if path in self.properties else self.schema_place(path)

    def schema_place(self, path: str) -> Finding:
        schema, pipeline = self.stream.schema, self.stream.pipeline
        if not pipeline.has_schema:
            listed = [prop for at, prop in self.properties.items() if within(path, at)]
            return listed[-1].node.place if listed else self.key_place("schema")
        if isinstance(schema, RowSchema):
            path, schema = path and schema.event_paths(path)[0], schema.event
        for other in schema.format.records(schema) if path.partition(".")[0] not in self.fields else ():
            if path.startswith(f"{other.name}."):  # A format may judge the file's other records too.
                schema, path = other, path.removeprefix(f"{other.name}.")
        texts = {file: self.texts[file] for file in (pipeline.schema_file, *self.stream.schema.imports)}
        return Finding(*schema.format.locate(schema, path, texts), "")

    def key_place(self, key: str) -> Finding:
        """The line of one of the contract's top-level keys."""
        return self.contract.source[key].place


@dataclass(frozen=True)
class ComparedStream:
    """A stream as one workspace has it. `document` is its pipeline file."""

    document: Document
    current: ComparedVersion
    previous: ComparedVersion | None

    @property
    def pipeline(self) -> Pipeline:
        return self.current.stream.pipeline

    @property
    def versions(self) -> list[ComparedVersion]:
        return [self.current, self.previous] if self.previous else [self.current]

    @property
    def consumers(self) -> tuple[str, ...]:
        return tuple(sorted({one.name for version in self.versions for one in version.contract.consumers}))


def parse_version(text: str) -> SemanticVersion | None:
    match = _VERSION.fullmatch(text.strip())
    return SemanticVersion(*map(int, match.groups("0"))) if match else None


def parent_of(path: str) -> str:
    """The path of the record that holds a field. An element of an array or map is its own parent."""
    return path if path.endswith(("]", "}")) else path.rpartition(".")[0]
