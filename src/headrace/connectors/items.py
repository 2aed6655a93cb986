"""An API's rows as items: mapped by `fields`, encoded as JSON, and given an id, a mark and a digest."""

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from headrace.connectors.config.connector import Connector
from headrace.connectors.config.paths import MISSING, find, getter
from headrace.connectors.config.sections import IncrementalSection
from headrace.connectors.errors import BadReply, ReplyTooLarge

encode = msgspec.json.Encoder(decimal_format="number").encode
#: A page may hold an item for every so many bytes that a reply may have, and this many whatever that limit.
_BYTES_PER_ITEM, _MAX_ITEMS = 16, 2**20
_decode = msgspec.json.Decoder(float_hook=Decimal).decode


class Item(msgspec.Struct, frozen=True, gc=False):
    #: The record's key, if the connector names one and the item has it.
    key: bytes | None
    #: JSON, with every digit that the API sent.
    value: bytes
    #: The id as JSON; a compound one is a list.
    id: bytes | None
    #: The item's place on the watermark's scale.
    mark: int | None
    #: A hash of id, mark and value, which changes when the row does.
    digest: int

    def json(self) -> Any:
        """The value as Python objects, with Decimal for fractions."""
        return _decode(self.value)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else encode(value).decode()


class ItemMapper:
    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._id = _compound(connector.id)
        self._key = connector.key and _compound(connector.key)
        self._fields = connector.fields and _mapping(connector.fields)
        polls = connector.incremental is not None or connector.interval is not None
        self._needs_id = polls or "id" in connector.model_fields_set

    def items(self, rows: Sequence[Any]) -> list[Item]:
        """Raises BadReply when a page is too long, or all of it lacks what the connector relies on."""
        if len(rows) > (most := max(_MAX_ITEMS, self._connector.limits.reply_bytes // _BYTES_PER_ITEM)):
            raise ReplyTooLarge(
                f"the page has over {most:,} items; ask for smaller pages, or raise limits.replyBytes"
            )
        ids = [None if found is None else encode(found) for found in map(self._id, rows)]
        if rows and self._needs_id and not any(ids):
            names = " and ".join(self._connector.id)
            raise BadReply(f"no item has {names}; set id to what identifies an item")
        values = list(map(encode, map(self._fields, rows) if self._fields else rows))
        incremental = self._connector.incremental
        marks = _marks(rows, incremental) if incremental else [None] * len(rows)
        if self._fields:  # which may leave the id and the mark out of the value
            digests = map(xxh3_64_intdigest, map(b"%a %a %b".__mod__, zip(ids, marks, values, strict=True)))
        else:
            digests = map(xxh3_64_intdigest, values)
        keys: Sequence[bytes | None] = [None] * len(rows)
        if self._key:
            keys = [None if found is None else as_text(found).encode() for found in map(self._key, rows)]
        return list(map(Item, keys, values, ids, marks, digests))


def _compound(paths: Sequence[str]) -> Callable[[Any], Any]:
    getters = [getter(path) for path in paths]
    if len(getters) == 1:
        return getters[0]
    return lambda row: None if None in (parts := [get(row) for get in getters]) else parts


def _mapping(fields: Mapping[str, Any]) -> Callable[[Any], Any]:
    getters = [(name, getter(how) if isinstance(how, str) else _mapping(how)) for name, how in fields.items()]
    return lambda row: {name: get(row) for name, get in getters}


def _marks(rows: Sequence[Any], incremental: IncrementalSection) -> Sequence[int | None]:
    found = list(map(getter(incremental.field), rows))
    if rows and all(find(row, incremental.field, MISSING) is MISSING for row in rows):
        raise BadReply(f"no item has {incremental.field}; correct incremental.field")
    try:
        marks = [None if value is None else incremental.mark(value) for value in found]
    except ValueError as error:
        raise BadReply(f"an item's {incremental.field} {error}; correct incremental.format") from None
    _check_order([mark for mark in marks if mark is not None], incremental)
    return marks


def _check_order(marks: list[int], incremental: IncrementalSection) -> None:
    """Checks `incremental.order`, but only where a wrong one would lose rows."""
    if incremental.order == "newest_first" and incremental.param is None:
        marks = marks[::-1]
    elif incremental.order != "oldest_first":
        return
    if any(earlier > later for earlier, later in pairwise(marks)):
        raise BadReply(
            f"the items are not {incremental.order} by {incremental.field}; "
            "ask the API for that order, or remove incremental.order"
        )
