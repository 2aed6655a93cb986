"""The envelope: how a Kafka record names its writer's schema, by the rules of Confluent's deserializers.

It is the same for every format: byte 0 and an id, or byte 1 and a GUID, as the value's prefix or in a header.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from headrace.kafka.header_table import HeaderTable

SCHEMA_HEADER = "__value_schema_id"
Headers = list[tuple[str, bytes | None]] | None
Positions = NDArray[np.intp]

PREFIX_BYTES, _GUID_PREFIX_BYTES = 5, 17
_JSON_TYPE = re.compile(rb"\s*application/json\s*(;|$)", re.IGNORECASE)


class Framing(NamedTuple):
    #: The id or GUID of the writer's schema.
    ref: int | UUID
    #: Where in the value the record starts: 0 if a header names the schema.
    start: int


class FramingGroups(NamedTuple):
    """A batch's positions, by how each record is to be read."""

    framed: list[tuple[Framing, Positions]]
    json: list[int]
    #: Why each of the rest cannot be read at all.
    unframed: dict[int, str]


def frame(schema_id: int, payload: bytes) -> bytes:
    return b"\0" + schema_id.to_bytes(4) + payload


def group_by_framing(values: Sequence[bytes], headers: Sequence[Headers]) -> FramingGroups:
    """Groups a batch by writer. No Python runs per record for those with an id prefix or a header."""
    json, named = _by_header(headers)
    groups = FramingGroups([], json, {})
    rest = np.ones(len(values), bool)
    rest[json] = False
    for header, positions in named.items():
        rest[positions] = False
        if framing := _framing(header):
            groups.framed.append((Framing(framing.ref, 0), positions))
        else:
            groups.unframed.update(
                dict.fromkeys(positions.tolist(), f"the {SCHEMA_HEADER} header holds no schema id")
            )
    if rest.any():
        _by_prefix(values, rest, groups)
    return groups


def _by_header(headers: Sequence[Headers]) -> tuple[list[int], dict[bytes, Positions]]:
    """The JSON records, and the others by their schema header. The last counts, as in Java's deserializer."""
    table, is_json = HeaderTable.of(headers), np.zeros(len(headers), bool)
    if types := {name for name in table.names if name.lower() == "content-type"}:
        positions, values = table.every(types)
        coded = values.fill_null(b"").dictionary_encode()
        matches = np.array([bool(_JSON_TYPE.match(one)) for one in coded.dictionary.to_pylist()])
        is_json[positions[matches[np.asarray(coded.indices)]]] = True
    named: dict[bytes, Positions] = {}
    if SCHEMA_HEADER in table.names:
        ids = table.last(SCHEMA_HEADER, for_null=None)
        positions = np.flatnonzero(np.asarray(ids.is_valid()) & ~is_json)
        coded = ids.take(positions).dictionary_encode()
        codes = np.asarray(coded.indices)
        groups = np.split(positions[np.argsort(codes, kind="stable")], np.bincount(codes).cumsum())
        named = dict(zip(coded.dictionary.to_pylist(), groups, strict=False))
    return np.flatnonzero(is_json).tolist(), named


def _by_prefix(values: Sequence[bytes], rest: NDArray[np.bool_], groups: FramingGroups) -> None:
    prefixes = np.array(values, f"S{PREFIX_BYTES}").view([("magic", "u1"), ("id", ">u4")])
    sizes = np.fromiter(map(len, values), np.intp, len(values))
    usual = rest & (prefixes["magic"] == 0) & (sizes >= PREFIX_BYTES)
    positions = np.flatnonzero(usual)
    if len(positions):
        ids = prefixes["id"][positions].astype(np.int64)
        order = np.argsort(ids, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(ids[order])) + 1):
            groups.framed.append((Framing(int(ids[group[0]]), PREFIX_BYTES), positions[group]))
    by_guid = defaultdict(list)
    for position in np.flatnonzero(rest & ~usual).tolist():
        if framing := _framing(values[position]):
            by_guid[framing].append(position)
        else:
            groups.unframed[position] = _why_unframed(values[position])
    groups.framed.extend((framing, np.array(group)) for framing, group in by_guid.items())


def _framing(data: bytes) -> Framing | None:
    if len(data) >= PREFIX_BYTES and data[0] == 0:
        return Framing(int.from_bytes(data[1:PREFIX_BYTES]), PREFIX_BYTES)
    if len(data) >= _GUID_PREFIX_BYTES and data[0] == 1:
        return Framing(UUID(bytes=data[1:_GUID_PREFIX_BYTES]), _GUID_PREFIX_BYTES)
    return None


def _why_unframed(value: bytes) -> str:
    if not value:
        return "the value is empty"
    if value.lstrip().startswith(b"{"):
        return "the value looks like JSON; send it with the header content-type: application/json"
    return "the value does not start with a schema id; write it with a Schema Registry serializer"
