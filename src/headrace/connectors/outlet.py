"""A batch of items as records for a stream's raw topic, and what happens to those that are too big."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from headrace.client import headers as h
from headrace.client.catalog import Catalog
from headrace.client.inlet import JSON, Inlet
from headrace.client.sizes import record_bytes, room
from headrace.connectors.addresses import Addresses
from headrace.connectors.checkpoint import MAX_GAPS, Gap
from headrace.connectors.connector import Connector
from headrace.connectors.cursor import Cursor
from headrace.connectors.errors import PermanentError, one_line
from headrace.connectors.items import Item
from headrace.connectors.reader import Batch
from headrace.connectors.writer import Record
from headrace.contracts.stream import Stream


class ItemsTooBig(PermanentError):
    def __init__(self, message: str, tags: tuple[str, ...]) -> None:
        super().__init__(message)
        self.tags = tags


class Outlet:
    def __init__(self, name: str, connector: Connector, stream: Stream, catalog: Catalog) -> None:
        inlet = Inlet(stream, catalog)
        self._name, self.topic, self.limit = name, inlet.topic, inlet.limit
        self._addresses = Addresses(stream, inlet, catalog.get(stream.name).partitions)
        self.headers: h.Headers = [JSON, (h.PRODUCER, name.encode()), h.version_header(stream.major)]
        self._room = room(self.limit) - record_bytes(None, None, self.headers)
        sources = dict(_sources(connector.fields or {}))
        self._personal_id = any(sources.get(path, path) in connector.id for path in stream.contract.personal)

    def records(self, batch: Batch, excused: Mapping[str, str]) -> tuple[list[Record], Cursor]:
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
