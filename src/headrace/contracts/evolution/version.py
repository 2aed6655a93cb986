"""One version of a stream, with what it takes to point at its files."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from headrace.contracts.contract import Contract
from headrace.contracts.properties import Property
from headrace.contracts.stream import Stream
from headrace.errors import Finding
from headrace.schemas.avro import AvroSchema
from headrace.schemas.types import Field, Type

_NUMBER = re.compile(r"v?(\d{1,9})(?:\.(\d{1,9}))?(?:\.(\d{1,9}))?(?:[-+].*)?")


class Number(NamedTuple):
    major: int
    minor: int
    patch: int


def number_of(text: str) -> Number | None:
    match = _NUMBER.fullmatch(text.strip())
    return Number(*map(int, match.groups("0"))) if match else None


def parent_of(path: str) -> str:
    """The record that holds a field. An element of an array or map stands by itself."""
    return path if path.endswith(("]", "}")) else path.rpartition(".")[0]


@dataclass(frozen=True)
class Version:
    stream: Stream
    schema_text: str
    #: The earlier schemas of this major version, by file.
    kept: Mapping[str, AvroSchema] = field(default_factory=dict)

    @property
    def contract(self) -> Contract:
        return self.stream.contract

    @property
    def number(self) -> Number | None:
        return number_of(self.contract.version)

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
