"""Which message a record is: by the message indexes in its framing, and by the member of a wrapper."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from headrace.core.kernels import ReadOnlyBytes, Table, kernel
from headrace.schemas.envelope import Framing, PackedValues, Positions
from headrace.schemas.format import RecordSchema, WriterGroup
from headrace.schemas.model.violations import Violation
from headrace.schemas.protobuf import wire as w
from headrace.schemas.protobuf.messages import parsed
from headrace.schemas.protobuf.rows import spans_of

_NO_INDEXES = Violation(
    "framing",
    "",
    "the schema id is not followed by the indexes of one of its messages; "
    "write the value with a Schema Registry serializer",
)
_NO_MEMBER = Violation("wrong_schema", "", "the record holds no member of its oneof that the schema has")
_NO_MESSAGE = Violation("decode", "", "the record is not a valid message")


def by_record(
    writer: RecordSchema,
    framing: Framing,
    batch: PackedValues,
    positions: Positions,
    readers: Sequence[RecordSchema],
) -> Iterator[WriterGroup]:
    messages, tree, members = _records(writer)
    if framing.start:
        found = _followed(batch, positions, framing.start, tree)
    elif framing.rest:
        found = np.repeat(
            _followed(PackedValues([framing.rest]), np.zeros(1, np.intp), 0, tree), len(positions), 0
        )
        found[:, 1] = 0
    else:  # Unframed, or a header with only the id.
        found = np.full((len(positions), 2), (messages.index(writer.selector), 0))
    for (index, size), own in _groups(found, positions):
        start, named = framing.start + size, members.get(messages[index], {})
        if not named:
            yield WriterGroup(_NO_INDEXES, start, own)
        elif len(named) > 1 and any(reader.in_union for reader in readers):
            yield from _by_member(named, batch, own, start)
        else:
            yield WriterGroup(named[0], start, own)


def _by_member(
    members: dict[int, RecordSchema], batch: PackedValues, positions: Positions, start: int
) -> Iterator[WriterGroup]:
    """A serializer writes just one member. In any other record the library finds the one that counts."""
    found = spans_of(batch, positions, start)
    _only_fields(batch.data, found)
    for row in np.flatnonzero(~np.isin(found[:, 0], [number for number in members if number])).tolist():
        found[row, 0] = _member(members[0].parsed, batch[positions[row]][start:])
    for (number, _), own in _groups(found, positions):
        yield WriterGroup(
            members[number] if number and number in members else _NO_MEMBER if number >= 0 else _NO_MESSAGE,
            start,
            own,
        )


def _member(wrapper: Any, data: bytes) -> int:
    message = parsed(wrapper, data)
    return -1 if message is None else int(next((one.number for one, _ in message.ListFields()), 0))


def _groups(pairs: Table, positions: Positions) -> Iterator[tuple[list[int], Positions]]:
    order = np.argsort(keys := pairs[:, 0] << 32 | pairs[:, 1], kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(order) else ():
        yield pairs[group[0]].tolist(), positions[group]


@lru_cache(256)
def _records(schema: RecordSchema) -> tuple[list[bytes], Table, dict[bytes, dict[int, RecordSchema]]]:
    """The messages' selectors; their tree for `_follow`; and by selector, a message at 0 and its members."""
    members: dict[bytes, dict[int, RecordSchema]] = {}
    for one in schema.format.records(schema):
        members.setdefault(one.selector, {})[one.parsed.number if one.in_union else 0] = one
    by_name = {named[0].name: selector for selector, named in members.items() if 0 in named}
    file = schema.parsed.file
    nodes, tree = list[Any]([None]), []
    for node in nodes:  # The list grows.
        inside = list(node.nested_types if node else file.message_types_by_name.values())
        tree.append((len(nodes), len(inside)))
        nodes += inside
    return [by_name.get(node.full_name, b"") if node else b"" for node in nodes], np.array(tree), members


def _followed(values: PackedValues, positions: Positions, start: int, tree: Table) -> Table:
    _follow(values.data, spans := spans_of(values, positions, start), tree)
    return spans


@kernel
def _follow(data: ReadOnlyBytes, spans: Table, tree: Table) -> None:
    """Each span becomes the row of `tree` that its indexes lead to, and their size; or zeros.

    They are a count and then the indexes, in zigzag form. A count of 0 stands for the first message.
    """
    for span in spans:
        count, at = w.read_varint(data, span[0], span[1], 5)
        node = int(count == 0)
        for _ in range(0 if count & 1 else count >> 1):
            index, at = w.read_varint(data, at, span[1], 5)
            if at < 0 or index & 1 or index >> 1 >= tree[node, 1]:
                node = 0
                break
            node = tree[node, 0] + (index >> 1)
        span[0], span[1] = (node, at - span[0]) if node and at >= 0 else (0, 0)


@kernel
def _only_fields(data: ReadOnlyBytes, spans: Table) -> None:
    """Each span becomes the number of its field and 0, if it is just one sized field; or zeros."""
    for span in spans:
        number, wire, at = w.read_tag(data, span[0], span[1])
        whole = at >= 0 and wire == w.SIZED and w.read_value(data, at, span[1], wire)[1] == span[1]
        span[0], span[1] = number * whole, 0
