"""The rows that the next pass will read again, so that it delivers only those that changed."""

import math
import struct
from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

from headrace.connectors.items import Item

CAPACITY = 8_000
ROW = struct.Struct("<QdQ")  # digest of the id, mark, digest of the item


class Seen:
    """Forgetting a row can only deliver it again, never lose it."""

    def __init__(self, packed: bytes) -> None:
        self._rows = {id: (mark, digest) for id, mark, digest in ROW.iter_unpack(packed)}

    def fresh(self, items: Iterable[Item]) -> list[Item]:
        """Those of `items` that are new or changed. Remembers them, by content where they have no id."""
        rows, fresh = self._rows, []
        for item in items:
            id = item.digest if item.id is None else xxh3_64_intdigest(item.id)
            if (known := rows.get(id)) and known[1] == item.digest:
                continue
            rows[id] = (-math.inf if item.mark is None else float(item.mark), item.digest)
            fresh.append(item)
        return fresh

    def trim(self, since: int | None) -> None:
        """Forgets rows before `since`, then the oldest of those over the capacity."""
        rows = list(self._rows.items())
        if since is not None:
            floor = float(since)
            rows = [row for row in rows if not -math.inf < row[1][0] < floor]
        if len(rows) > CAPACITY:
            rows = sorted(rows, key=lambda row: row[1][0], reverse=True)[:CAPACITY]
        self._rows = dict(rows)

    @property
    def oldest(self) -> float | None:
        return min((mark for mark, _ in self._rows.values() if mark > -math.inf), default=None)

    @property
    def is_full(self) -> bool:
        return len(self._rows) >= CAPACITY

    def pack(self) -> bytes:
        return b"".join([ROW.pack(id, *row) for id, row in self._rows.items()])
