"""One difference between a base and a candidate.

One version of a stream, with what it takes to point at its files.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from headrace.config.documents import Document
from headrace.contracts.contract import Contract
from headrace.contracts.odcs.properties import Property
from headrace.contracts.pipeline import Pipeline
from headrace.contracts.stream import Stream
from headrace.core.errors import Finding
from headrace.schemas.format import RecordSchema
from headrace.schemas.model.types import Field, Type

PRODUCERS, CONSUMERS, BOTH = ("producers",), ("consumers",), ("producers", "consumers")


class ChangeRating(IntEnum):
    #: Passes, at a low risk.
    SAFE = 0
    #: Passes, at a high risk.
    RISKY = 1
    #: Passes only in a new major version that stands beside the old.
    BREAKING = 2
    #: Never passes.
    REFUSED = 3


@dataclass(frozen=True)
class ContractChange:
    weight: ChangeRating
    kind: str
    #: A file and line of the candidate.
    place: Finding
    message: str
    fix: str = ""
    breaks: tuple[str, ...] = ()
    field: str = ""
    #: The declared consumers among those whom it breaks.
    consumers: tuple[str, ...] = ()


_NUMBER = re.compile(r"v?(\d{1,9})(?:\.(\d{1,9}))?(?:\.(\d{1,9}))?(?:[-+].*)?")


class SemanticVersion(NamedTuple):
    major: int
    minor: int
    patch: int


def parse_version(text: str) -> SemanticVersion | None:
    match = _NUMBER.fullmatch(text.strip())
    return SemanticVersion(*map(int, match.groups("0"))) if match else None


def parent_of(path: str) -> str:
    """The record that holds a field. An element of an array or map stands by itself."""
    return path if path.endswith(("]", "}")) else path.rpartition(".")[0]


@dataclass(frozen=True)
class ComparedVersion:
    stream: Stream
    schema_text: str
    #: The earlier schemas of this major version, by file.
    kept: Mapping[str, RecordSchema] = field(default_factory=dict)

    @property
    def contract(self) -> Contract:
        return self.stream.contract

    @property
    def number(self) -> SemanticVersion | None:
        return parse_version(self.contract.version)

    @property
    def major(self) -> int | None:
        return self.number.major if self.number else None

    @cached_property
    def properties(self) -> dict[str, Property]:
        return {prop.field.path: prop for prop in self.contract.layout.properties}

    @cached_property
    def fields(self) -> dict[str, Field]:
        return {one.type.path: one for node in self.stream.schema.root.walk() for one in node.fields}

    @cached_property
    def types(self) -> dict[str, Type]:
        """Of fields, items and map values, and of the record itself."""
        root = self.stream.schema.root
        inner = {node.inner.path: node.inner for node in root.walk() if node.kind in ("array", "map")}
        return {"": root} | {path: one.type for path, one in self.fields.items()} | inner

    def place(self, path: str) -> Finding:
        """In the contract if it lists the field, else in the schema."""
        return self.properties[path].part.place if path in self.properties else self.schema_place(path)

    def schema_place(self, path: str) -> Finding:
        at = 0
        for name in re.findall(r"\w+", path):
            if found := re.compile(rf'"name"\s*:\s*"{name}"').search(self.schema_text, at):
                at = found.end()
        return Finding(self.stream.pipeline.schema_file, self.schema_text.count("\n", 0, at) + 1, "")


@dataclass(frozen=True)
class ComparedStream:
    """A stream as one workspace has it."""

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
