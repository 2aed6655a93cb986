"""An Avro record schema, with its references resolved."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import fastavro
import polars as pl
from fastavro.schema import SchemaParseException, UnknownType

from headrace.config.documents import MAX_FILE_BYTES
from headrace.schemas.avro.parsing import parse_type, self_contained
from headrace.schemas.model.columns import build, to_frame, visible
from headrace.schemas.model.types import Type


class NotARecord(ValueError):
    """An Avro schema whose top level is not a record."""


@dataclass(frozen=True)
class RecordSchema:
    #: Self-contained JSON, fit to register.
    text: str = field(repr=False)
    name: str
    #: fastavro's parsed form.
    parsed: Any = field(repr=False, compare=False)
    root: Type = field(repr=False, compare=False)

    @classmethod
    def parse(cls, text: str, references: Sequence[str] = ()) -> RecordSchema:
        """`references` are the schemas that it names, in any order. Raises ValueError, saying why."""
        if len(text) + sum(map(len, references)) > MAX_FILE_BYTES:
            raise ValueError(f"the schema is larger than {MAX_FILE_BYTES // 2**20} MiB; make it smaller")
        try:
            schema = self_contained(json.loads(text), map(json.loads, references))
            parsed, root = fastavro.parse_schema(schema), parse_type(schema)
        except json.JSONDecodeError as error:
            raise ValueError(f"the schema is not JSON: {error}") from None
        except UnknownType as error:
            raise ValueError(f"the schema is not complete: {error}") from None
        except KeyError as error:
            raise ValueError(f"the schema is not valid Avro: a type or field lacks {error}") from None
        except (
            SchemaParseException,
            ValueError,
            TypeError,
            AttributeError,
            RecursionError,
            OverflowError,
        ) as error:
            raise ValueError(f"the schema is not valid Avro: {error}") from None
        if root.kind != "record":
            raise NotARecord(f"the schema's top level must be a record, not {root}")
        return cls(json.dumps(schema, separators=(",", ":")), root.name, parsed, root)

    @property
    def columns(self) -> pl.Schema:
        """The dtypes of a frame of these records."""
        return self.empty_frame.schema

    @cached_property
    def empty_frame(self) -> pl.DataFrame:
        return to_frame(visible(self.root, self.root, build(self.root, [])))

    @cached_property
    def paths(self) -> frozenset[str]:
        """Every field's path, and those of arrays' items, maps' values and unions' branches."""
        return frozenset(node.path for node in self.root.walk()) - {""}

    @cached_property
    def outline(self) -> frozenset[tuple[str, str, tuple[str, ...]]]:
        """Each path with its type. Docs, defaults and the order of fields make no difference to it."""
        return frozenset((node.path, str(node), node.symbols) for node in self.root.walk())

    @property
    def recursions(self) -> dict[str, str]:
        """For each path at which a type recurs, the path of the record that it repeats."""
        return {node.path: node.target.path for node in self.root.walk() if node.target}
