"""A proximity join: its pipeline file, and the two streams that it reads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property, lru_cache
from itertools import product
from typing import Annotated

from pydantic import AfterValidator, Field, StrictInt

from headrace.config.documents import Location, Section
from headrace.config.units import Distance, Duration
from headrace.contracts.stream import Stream
from headrace.schemas.format import RecordSchema
from headrace.schemas.model.types import Type
from headrace.schemas.supported import formats

SIDES = ("left", "right")


def _not_too_far(metres: float) -> float:
    if metres > 2_000_000:
        raise ValueError("a radius is at most 2000km")
    return metres


class Proximity(Section):
    left: str
    right: str
    radius: Annotated[Distance, AfterValidator(_not_too_far)]
    within: Duration
    grace: Duration = timedelta(minutes=10)


class JoinPipeline(Section):
    join: Proximity
    partitions: StrictInt = Field(4, ge=1, le=256)


@dataclass(frozen=True)
class Join:
    name: str
    pipeline: JoinPipeline
    #: Left, then right. They may be the same stream.
    sides: tuple[Stream, Stream]

    @cached_property
    def side_schemas(self) -> list[dict[str, RecordSchema]]:
        """By side and by the name of each type that has a time and a place: its schema within a match."""
        is_mixed = (
            held_schema(self.sides[0].types[0]).format is not held_schema(self.sides[1].types[0]).format
        )

        def within_match(schema: RecordSchema) -> RecordSchema:
            return _as_json(schema.root) if is_mixed and not schema.format.is_json else schema

        return [
            {one.type_name: within_match(held_schema(one)) for one in _located(side)} for side in self.sides
        ]

    @cached_property
    def schemas(self) -> dict[tuple[str, str], RecordSchema]:
        """The schema of the matches, by the names of their left and right types."""
        lefts, rights = map(_name_parts, self.side_schemas)
        return {
            (left_name, right_name): left.format.pair_schema(self.name + first + second, left, right)
            for (left_name, left, first), (right_name, right, second) in product(lefts, rights)
        }

    @property
    def schema(self) -> RecordSchema:
        """The first of `schemas`, and the only one unless a side has several types."""
        return next(iter(self.schemas.values()))

    @property
    def distinct_schemas(self) -> list[RecordSchema]:
        return list({one.name: one for one in self.schemas.values()}.values())

    def faults(self) -> Iterator[tuple[Location, str]]:
        for side, stream in zip(SIDES, self.sides, strict=True):
            for key, value in ("geohash", stream.pipeline.geohash), ("eventTime", stream.pipeline.event_time):
                if value is None:
                    fix = f"set `{key}` for {stream.name}"
                    yield ["join", side], f"a join needs to know when and where: {fix}"
            if stream.pipeline.geohash and stream.pipeline.event_time and not _located(stream):
                yield ["join", side], f"no type of {stream.name} has both its `geohash` and its `eventTime`"


def held_schema(own: Stream) -> RecordSchema:
    """That of one type's records in a join. A table's rows have no bytes of their own, so they are JSON."""
    return _as_json(own.schema.root) if own.pipeline.cdc else own.schema


@lru_cache(maxsize=64)
def _as_json(root: Type) -> RecordSchema:
    return next(one for one in formats() if one.is_json).declare(_nullable_floats(root, {}))


def _located(stream: Stream) -> list[Stream]:
    return [one for one in stream.types if one.pipeline.geohash and one.pipeline.event_time]


def _nullable_floats(node: Type, copies: dict[Type, Type]) -> Type:
    """JSON has no NaN or infinity, so those are null in it."""
    copy = copies[node] = replace(node, target=node.target and copies[node.target])
    copy.members = tuple(_nullable_floats(one, copies) for one in node.members)
    copy.fields = tuple(replace(one, type=_nullable_floats(one.type, copies)) for one in node.fields)
    is_float = node.kind in ("float", "double")
    return Type("optional", node.path, members=(Type("null", node.path), copy)) if is_float else copy


def _name_parts(schemas: dict[str, RecordSchema]) -> list[tuple[str, RecordSchema, str]]:
    """Each type's name and schema, and what it adds to the name of a match. A union is one schema."""
    is_one = len({(one.text, one.selector) for one in schemas.values()}) == 1
    return [(name, one, "" if is_one else f"_{name}") for name, one in schemas.items()]
