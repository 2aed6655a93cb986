"""Random faults, changes and resume points. Seeded; only how far a prefetch got varies."""

import random
import threading
from contextlib import suppress
from itertools import islice

import pytest

from headrace.connectors import Api, Cursor, ItemIterator, Reader
from headrace.connectors.errors import ApiUnavailable, TokenExpired
from tests.connectors.loopback import Answer, by_offset, by_token, ids, rows

FAULTS = [
    Answer(status=500),
    Answer(status=429, headers={"Retry-After": "0.001"}),
    Answer(b'{"rows": [{"id"'),
    lambda socket: None,
]


def unreliable(pages, seed, faults=FAULTS):
    """Fails at random, and gives pages of a random size."""
    chance, lock = random.Random(seed), threading.Lock()

    def answer(asked):
        with lock:
            return chance.choice(faults) if chance.random() < 0.3 else pages(chance.randint(1, 7))(asked)

    return answer


@pytest.mark.parametrize("style", ["token", "last_id", "offset"])
@pytest.mark.parametrize("seed", range(8))
def test_no_item_is_skipped_or_repeated_whatever_the_faults_changes_and_resume_points(serve, seed, style):
    chance, table = random.Random(seed), rows(*range(60))
    server = serve(
        unreliable(lambda size: (by_offset if style == "offset" else by_token)(list(table), size), seed)
    )
    paging = {"token": {"param": "after", "path": "next"}, "last_id": {"param": "after"}, "offset": {}}[style]
    connector = server.connector(paging={"style": style, **paging}, retry={"attempts": 2, "backoff": "1ms"})
    stored, checkpoint, finished = [], None, False
    while not finished:
        with ItemIterator(connector, checkpoint) as items:
            with suppress(ApiUnavailable):
                for item in islice(items, chance.randint(0, 20)):
                    stored += ids([item])
            checkpoint, finished = items.checkpoint(), items.finished
            with suppress(ApiUnavailable):  # taken, and lost with the process
                list(islice(items, chance.randint(0, 5)))
        if not finished:
            kept = [row for row in table if style == "offset" or chance.random() > 0.03]
            table[:] = sorted([*kept, *rows(chance.uniform(0, 60))], key=lambda row: row["id"])
    assert len(stored) == len(set(stored))
    assert {row["id"] for row in table if isinstance(row["id"], int)} <= set(stored)


@pytest.mark.parametrize("order", ["oldest_first", "newest_first"])
@pytest.mark.parametrize("seed", range(6))
def test_polling_stores_each_rows_last_version_once_whatever_the_crashes_and_expiries(serve, seed, order):
    chance, sign = random.Random(seed), 1 if order == "oldest_first" else -1
    table = {n: {"id": n, "t": n // 3, "version": 0} for n in range(25)}

    def pages(size):
        def answer(asked):
            after = [int(part) for part in asked.query.get("after", "-999 0").split()]
            found = [row for row in list(table.values()) if row["t"] >= int(asked.query.get("since", 0))]
            places = sorted(([sign * row["t"], row["id"]], row) for row in found)
            rest = [(place, row) for place, row in places if place > after]
            token = "{} {}".format(*rest[size - 1][0]) if len(rest) > size else None
            return {"rows": [row for _, row in rest[:size]], "next": token}

        return answer

    first, later = unreliable(pages, seed), unreliable(pages, seed, [*FAULTS, Answer(status=410)])
    server = serve(lambda asked: later(asked) if "after" in asked.query else first(asked))
    incremental = {"field": "t", "format": "number", "param": "since", "order": order, "lookBack": 2}
    connector = server.connector(interval="1ms", incremental=incremental)
    stored, cursor, changes, last_pass = [], None, 8, None
    while last_pass is None or cursor.passes < last_pass:
        with Reader(Api(connector), cursor) as reader, suppress(ApiUnavailable, TokenExpired):
            for _ in range(chance.randint(1, 8)):
                batch = reader.read(items=chance.randint(1, 9), wait=30)
                if chance.random() < 0.15:
                    break
                stored += [item.value for item in batch.items]
                cursor = Cursor.loads(batch.cursor.dumps())
        if changes:
            id, now = chance.randrange(30), max(row["t"] for row in table.values())
            table[id] = {"id": id, "t": now + chance.randint(-2, 2), "version": changes}
            changes -= 1
        elif last_pass is None and cursor:
            last_pass = cursor.passes + 2
    assert len(stored) == len(set(stored))
    assert {b'{"id":%d,"t":%d,"version":%d}' % tuple(row.values()) for row in table.values()} <= set(stored)
