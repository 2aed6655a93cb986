"""Finding the original of a record whose last attempt was a repair that failed."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from headrace.client import headers as h
from headrace.ops.quarantine.held import Held, portions

_NAMED = "SELECT id, packed FROM repairs WHERE id IN (SELECT value FROM json_each(?))"
_decode = msgspec.msgpack.Decoder(Held).decode


class FailedRepairs:
    """Kept in a nameless file until their originals are found, so that memory stays flat."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript("CREATE TABLE repairs (id, packed); CREATE INDEX by_id ON repairs (id);")
        self.count = 0

    def add(self, records: Sequence[Held]) -> None:
        self.count += len(records)
        rows = ((held.id, msgspec.msgpack.encode(held)) for held in records)
        self._db.executemany("INSERT INTO repairs VALUES (?, ?)", rows)

    def restored(self, topic: Iterable[list[Held]]) -> Iterator[list[Held]]:
        """Each as it first came. One whose original is no longer in `topic` stays `repaired`."""
        for portion in topic:
            originals = {held.id: held for held in portion if not held.repaired}
            found = self._db.execute(_NAMED, (msgspec.json.encode(list(originals)).decode(),)).fetchall()
            self._db.executemany("DELETE FROM repairs WHERE id = ?", ((id,) for id, _ in found))
            yield [_restored(_decode(packed), originals[id]) for id, packed in found]
        yield from portions(_decode(packed) for (packed,) in self._db.execute("SELECT packed FROM repairs"))

    def close(self) -> None:
        self._db.close()


def _restored(attempt: Held, original: Held) -> Held:
    """The attempt's entry and evidence, with the original's key, value and headers."""
    return replace(
        attempt,
        key=original.key,
        value=original.value,
        headers=original.headers,
        whole=original.whole,
        named={name: value for name, value in attempt.named.items() if name != h.REPAIRED},
        original=original,
    )
