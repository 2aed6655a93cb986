"""The envelope: how a Kafka record names its writer's schema, by the rules of Confluent's deserializers.

It is the same for every format: byte 0 and an id, or byte 1 and a GUID, as the value's prefix or in a header.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple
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
    #: What that header holds after the id, such as Protobuf's message indexes.
    rest: bytes = b""


class FramingGroups(NamedTuple):
    """A batch's positions, by how each record is to be read."""

    framed: list[tuple[Framing, Positions]]
    json: list[int]
    #: Why each of the rest cannot be read at all.
    unframed: dict[int, str]


class PackedValues(Sequence[bytes]):
    """A batch's values, which are also in one buffer for whatever reads them all."""

    #: The zeros after the last value, so that a reader can load whole words.
    _PADDING = bytes(64)

    def __init__(self, values: Sequence[bytes]) -> None:
        self._values = values

    @classmethod
    def of(cls, values: Sequence[bytes]) -> "PackedValues":
        return values if isinstance(values, PackedValues) else cls(values)

    @cached_property
    def data(self) -> NDArray[np.uint8]:
        return np.frombuffer(b"".join([*self._values, self._PADDING]), np.uint8)

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """Where each value starts in `data`, and where the last one ends."""
        return np.fromiter(chain([0], map(len, self._values)), np.int64, len(self) + 1).cumsum()

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._values)

    def __getitem__(self, position: Any) -> Any:
        return self._values[position]


def frame(schema_id: int, payload: bytes) -> bytes:
    return b"\0" + schema_id.to_bytes(4) + payload


def group_by_framing(
    values: Sequence[bytes], headers: Sequence[Headers], unframed_id: int | None = None
) -> FramingGroups:
    """Groups a batch by writer. No Python runs per record for those with an id prefix or a header.

    With `unframed_id`, each value that is not JSON is taken to be a bare record of that schema.
    """
    json, named = _by_header(headers)
    groups = FramingGroups([], json, {})
    rest = np.ones(len(values), bool)
    rest[json] = False
    if unframed_id is not None:
        groups.framed.extend([(Framing(unframed_id, 0), np.flatnonzero(rest))] if rest.any() else [])
        return groups
    for header, positions in named.items():
        rest[positions] = False
        if framing := _framing(header):
            groups.framed.append((Framing(framing.ref, 0, header[framing.start :]), positions))
        else:
            groups.unframed.update(
                dict.fromkeys(positions.tolist(), f"the {SCHEMA_HEADER} header holds no schema id")
            )
    if rest.any():
        _by_prefix(PackedValues.of(values), rest, groups)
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


def _by_prefix(values: PackedValues, rest: NDArray[np.bool_], groups: FramingGroups) -> None:
    words = np.ndarray(len(values.data) - 7, ">i8", values.data, strides=(1,))
    # With byte 0 first, a prefix is its id.
    prefixes = words[values.offsets[:-1]] >> 8 * (8 - PREFIX_BYTES)
    usual = rest & (prefixes >> 32 == 0) & (np.diff(values.offsets) >= PREFIX_BYTES)
    if len(positions := np.flatnonzero(usual)):
        ids = prefixes[positions]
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
