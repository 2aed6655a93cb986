"""Items' keys and home partitions. Decoding whole items to find them would take most of a walk's time.

A batch of items as records for a stream's raw topic, and what happens to those that are too big.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from headrace.catalog.catalog import Catalog
from headrace.catalog.partitioner import JSON_HEADER, HomePartitioner
from headrace.connectors.config.connector import Connector
from headrace.connectors.errors import PermanentError, one_line
from headrace.connectors.items import Item
from headrace.connectors.paging.cursor import MAX_GAPS, Cursor, Gap
from headrace.connectors.paging.reader import Batch
from headrace.connectors.runtime.cursor_store import SourceRecord
from headrace.contracts.home_key import home_partitions
from headrace.contracts.stream import Stream
from headrace.kafka import headers as h
from headrace.kafka.records import record_bytes, usable_bytes

_PLAIN: dict[str, Any] = {"string": str | int, "int": int, "long": int}


class ItemPartitioner:
    """Reads the home field alone where it is plain text or a whole number, and otherwise asks the inlet."""

    def __init__(self, stream: Stream, partitioner: HomePartitioner, partitions: int) -> None:
        self._inlet, self._partitions = partitioner, partitions
        self._partitioned = bool(partitioner.home.fields)
        self._decoder = _home_decoder(stream, partitioner.home.fields or partitioner.home.primary_key)

    def of(self, items: Sequence[Item]) -> Sequence[tuple[bytes | None, int]]:
        values, keys = [item.value for item in items], [item.key for item in items]
        if (homes := self._homes(values, keys)) is None:
            return self._inlet.address(values, keys)
        size, partitions = self._inlet.topic.size, home_partitions(homes, self._partitions)
        return [
            (home if key is None else key, partition % size)
            for key, home, partition in zip(keys, homes, partitions, strict=True)
        ]

    def _homes(self, values: list[bytes], keys: list[bytes | None]) -> list[bytes] | None:
        if self._decoder is None or not (self._partitioned or keys.count(None) == len(keys)):
            return None
        try:
            return [str(one.home).encode() for one in map(self._decoder.decode, values)]
        except (msgspec.DecodeError, RecursionError):
            return None


def _home_decoder(stream: Stream, paths: tuple[str, ...]) -> msgspec.json.Decoder[Any] | None:
    for field in stream.schema.root.fields:
        node = field.type.inner if field.type.kind == "optional" else field.type
        if paths == (field.name,) and node.kind in _PLAIN and not node.logical:
            shape = msgspec.defstruct("Home", [("home", _PLAIN[node.kind])], rename={"home": field.name})
            return msgspec.json.Decoder(shape)
    return None


class ItemsTooBig(PermanentError):
    def __init__(self, message: str, tags: tuple[str, ...]) -> None:
        super().__init__(message)
        self.tags = tags


class ItemConverter:
    def __init__(self, name: str, connector: Connector, stream: Stream, catalog: Catalog) -> None:
        partitioner = HomePartitioner(stream, catalog)
        self._name, self.topic, self.limit = name, partitioner.topic, partitioner.limit
        self._addresses = ItemPartitioner(stream, partitioner, catalog.get(stream.name).partitions)
        self.headers: h.Headers = [JSON_HEADER, (h.PRODUCER, name.encode()), h.version_header(stream.major)]
        self._room = usable_bytes(self.limit) - record_bytes(None, None, self.headers)
        sources = dict(_sources(connector.fields or {}))
        self._personal_id = any(sources.get(path, path) in connector.id for path in stream.contract.personal)

    def records(self, batch: Batch, excused: Mapping[str, str]) -> tuple[list[SourceRecord], Cursor]:
        """The cursor gets a gap for each item that is too big. Raises ItemsTooBig unless all are excused."""
        items = batch.items
        addresses = self._addresses.of(items) if items else []
        records = [(item.value, key, home) for item, (key, home) in zip(items, addresses, strict=True)]
        big = {n for n, (value, key, _) in enumerate(records) if len(value) + len(key or b"") > self._room}
        if not big:
            return records, batch.cursor
        gaps = self._gaps([items[n] for n in sorted(big)], excused)
        return [record for n, record in enumerate(records) if n not in big], _less(batch.cursor, gaps)

    def _gaps(self, items: list[Item], excused: Mapping[str, str]) -> list[Gap]:
        if refused := [item for item in items if _tag(item) not in excused]:
            more = f" and {len(refused) - 1:,} more" if refused[1:] else ""
            raise ItemsTooBig(
                f"{self.topic.name} is too small for {self._shown(refused[0])}{more}; raise its "
                f"max.message.bytes, send less with `fields`, or run `headrace connector skip {self._name}` "
                "to leave out just that",
                tuple(map(_tag, refused[:1_000])),
            )
        reasons = (f"{self._shown(item)} was too big: {excused[_tag(item)]}" for item in items)
        return [Gap(time.time(), reason, None, 0, None) for reason in reasons]

    def _shown(self, item: Item) -> str:
        which = (
            "an item" if item.id is None or self._personal_id else f"item {one_line(item.id.decode()[:100])}"
        )
        return f"{which} ({len(item.value):,} bytes)"


def _tag(item: Item) -> str:
    """By id where there is one, since a big item may differ at each reading."""
    return xxh3_64_hexdigest(item.id or item.value)


def _less(cursor: Cursor, gaps: list[Gap]) -> Cursor:
    return replace(
        cursor,
        items=cursor.items - len(gaps),
        gaps=(*cursor.gaps, *gaps)[-MAX_GAPS:],
        gap_count=cursor.gap_count + len(gaps),
    )


def _sources(fields: Mapping[str, Any], stem: str = "") -> Iterator[tuple[str, str]]:
    for name, how in fields.items():
        yield from [(stem + name, how)] if isinstance(how, str) else _sources(how, f"{stem}{name}.")
