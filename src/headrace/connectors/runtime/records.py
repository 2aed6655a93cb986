"""Converts a batch of items to records for the stream's raw topic, and handles items that are too big."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from headrace.catalog.catalog import Catalog
from headrace.catalog.partitioner import HomePartitioner
from headrace.connectors import Batch, Connector, Cursor, Gap, Item
from headrace.connectors.errors import PermanentError, one_line
from headrace.connectors.items import encode
from headrace.contracts.json_input import kept_nulls, type_named, without_nulls
from headrace.contracts.stream import Stream
from headrace.kafka import headers as h
from headrace.kafka.records import OutputRecord, record_bytes, usable_bytes


class ItemsTooBig(PermanentError):
    def __init__(self, message: str, hashes: tuple[str, ...]) -> None:
        super().__init__(message)
        self.hashes = hashes


class ItemConverter:
    def __init__(self, name: str, connector: Connector, stream: Stream, catalog: Catalog) -> None:
        self._name, self.partitioner = name, HomePartitioner(stream, catalog, connector.type)
        self._headers = [
            *self.partitioner.headers,
            (h.PRODUCER, name.encode()),
            h.version_header(stream.major),
        ]
        self._values = partial(sent_values, connector, kept_nulls(type_named(stream, connector.type)))
        self._room = usable_bytes(self.partitioner.limit) - record_bytes(None, None, self._headers)
        sources = dict(_source_paths(connector.fields or {}))
        self._personal_id = any(sources.get(path, path) in connector.id for path in stream.contract.personal)

    def records(self, batch: Batch, excused: Mapping[str, str]) -> tuple[list[OutputRecord], Cursor]:
        """The cursor gets a gap for each item that is too big. Raises ItemsTooBig unless all are excused."""
        records: list[OutputRecord] = []
        too_big, headers, room = [], self._headers, self._room
        values = self._values(batch.items)
        places = self.partitioner.assign(values, [one.key for one in batch.items])
        for item, value, (key, partition) in zip(batch.items, values, places, strict=True):
            if len(value) + len(key or b"") > room:
                too_big.append(item)
            else:
                records.append((value, key, partition, 0, headers))
        if stuck := [item for item in too_big if _hash(item) not in excused]:
            more = f" and {len(stuck) - 1:,} more" if stuck[1:] else ""
            raise ItemsTooBig(
                f"{self.partitioner.topic.name} is too small for {self._describe(stuck[0])}{more}; raise its "
                f"max.message.bytes, send less with `fields`, or run `headrace connector skip {self._name}` "
                "to leave out just that",
                tuple(map(_hash, stuck[:1_000])),
            )
        reasons = (f"{self._describe(item)} was too big: {excused[_hash(item)]}" for item in too_big)
        cursor = batch.cursor.with_gaps(*(Gap(time.time(), reason, None, 0, None) for reason in reasons))
        return records, replace(cursor, items=cursor.items - len(too_big))

    def _describe(self, item: Item) -> str:
        which = f"item {one_line(item.id.decode()[:100])}" if item.id and not self._personal_id else "an item"
        return f"{which} ({len(item.value):,} bytes)"


def sent_values(connector: Connector, nulls: Collection[str] | None, items: Sequence[Item]) -> list[bytes]:
    """`fields` gives null for what an item lacks, and that is left out but at the paths `nulls`."""
    if nulls is None or not connector.fields:
        return [one.value for one in items]
    return [encode(without_nulls(one.json(), nulls)) if b"null" in one.value else one.value for one in items]


def _hash(item: Item) -> str:
    """By id where there is one, since a big item may differ at each reading."""
    return xxh3_64_hexdigest(item.id or item.value)


def _source_paths(fields: Mapping[str, Any], stem: str = "") -> Iterator[tuple[str, str]]:
    """Each output path of `fields`, with the path in the API's item that it comes from."""
    for name, how in fields.items():
        yield from [(stem + name, how)] if isinstance(how, str) else _source_paths(how, f"{stem}{name}.")
