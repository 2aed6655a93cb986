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
    """Groups a batch by writer. No Python runs per record for those with an id prefix and no headers."""
    json, named = _by_header(headers)
    groups = FramingGroups([], json, {})
    rest = np.ones(len(values), bool)
    rest[json] = False
    for header, positions in named.items():
        rest[positions] = False
        if framing := _framing(header):
            groups.framed.append((Framing(framing.ref, 0), np.array(positions)))
        else:
            groups.unframed.update(dict.fromkeys(positions, f"the {SCHEMA_HEADER} header holds no schema id"))
    if rest.any():
        _by_prefix(values, rest, groups)
    return groups


def _by_header(headers: Sequence[Headers]) -> tuple[list[int], dict[bytes, list[int]]]:
    json: list[int] = []
    named: dict[bytes, list[int]] = defaultdict(list)
    names = {name for each in headers if each for name, _ in each} if any(headers) else ()
    types = {name for name in names if name.lower() == "content-type"}
    if types or SCHEMA_HEADER in names:
        for position, each in enumerate(headers):
            if not each:
                continue
            if types and _has_json_content_type(each, types):
                json.append(position)
            elif (header := _schema_header(each)) is not None:
                named[header].append(position)
    return json, named


def _has_json_content_type(headers: list[tuple[str, bytes | None]], names: set[str]) -> bool:
    return any(name in names and value and _JSON_TYPE.match(value) for name, value in headers)


def _schema_header(headers: list[tuple[str, bytes | None]]) -> bytes | None:
    """The last schema header counts, as in Java's deserializer."""
    for name, value in reversed(headers):
        if name == SCHEMA_HEADER:
            return value
    return None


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
