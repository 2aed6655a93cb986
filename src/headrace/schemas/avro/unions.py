"""A schema whose top level is a union: each record starts with the index of its branch, its *tag*."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from headrace.schemas.avro.encoding import varint
from headrace.schemas.avro.parsing import qualified
from headrace.schemas.envelope import PackedValues, Positions
from headrace.schemas.format import RecordSchema, WriterGroup
from headrace.schemas.model.violations import Violation

_NO_MEMBER = Violation("decode", "", "the value does not start with the index of a record of its union")


def tag_of(schema: RecordSchema) -> bytes:
    """Empty for a record that is in no union."""
    return _tags(schema.text)[schema.name] if schema.in_union else b""


def by_member(
    members: Sequence[RecordSchema], start: int, batch: PackedValues, positions: Positions
) -> Iterator[WriterGroup]:
    begins = batch.offsets[positions] + start
    sizes, rest = batch.offsets[positions + 1] - begins, np.ones(len(positions), bool)
    for member in members:
        own = sizes >= len(tag := tag_of(member))
        for index, byte in enumerate(tag):
            own &= batch.data[begins + index] == byte
        if own.any():
            rest &= ~own
            yield WriterGroup(member, start, positions[own])
    if rest.any():
        yield WriterGroup(_NO_MEMBER, start, positions[rest])


@lru_cache(maxsize=256)
def _tags(union: str) -> dict[str, bytes]:
    names = (
        qualified(one.get("name", ""), one.get("namespace")) if isinstance(one, dict) else one
        for one in json.loads(union)
    )
    return {name: varint(index) for index, name in enumerate(names)}
