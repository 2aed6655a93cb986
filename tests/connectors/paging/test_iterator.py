import json
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from headrace.connectors import Api, Checkpoint, ItemIterator, Reader
from headrace.connectors.errors import (
    ApiUnavailable,
    BadReply,
    CheckpointExpired,
    CheckpointRefused,
    Closed,
    ConcurrentCall,
    PermanentError,
)
from headrace.connectors.items import ItemMapper
from headrace.core.errors import Refused
from tests.connectors.loopback import Answer, by_offset, by_token, ids, in_turn, one_pass, rows

OFFSETS = {"style": "offset", "size": 3}


def checkpoint_after(connector, count):
    with ItemIterator(connector) as items:
        assert len(list(islice(items, count))) == count
        return items.checkpoint()


def resume(connector, checkpoint):
    with ItemIterator(connector, checkpoint) as items:
        return ids(items)


def test_has_next_delivers_nothing_and_one_page_is_fetched_ahead(serve):
    server = serve(by_token(rows(*range(20))))
    with ItemIterator(server.connector()) as items:
        before = items.checkpoint()
        assert items.has_next() and items.has_next()
        assert items.checkpoint() == before
        while len(server.asked) < 2:
            time.sleep(0.01)
        assert ids(islice(items, 3)) == [0, 1, 2]
        time.sleep(0.1)
        assert len(server.asked) == 2


@pytest.mark.parametrize("count", range(8))
def test_a_checkpoint_covers_exactly_what_was_delivered(serve, count):
    connector = serve(by_token(rows(*range(7)))).connector()
    assert resume(connector, checkpoint_after(connector, count)) == list(range(count, 7))


def test_a_checkpoint_is_versioned_json(serve):
    saved = json.loads(checkpoint_after(serve(by_token(rows(*range(7)))).connector(), 5))
    assert (saved["version"], saved["token"], saved["index"], saved["last_id"]) == (1, "2", 2, "4")


@pytest.mark.parametrize("change", [lambda table: table[5:], lambda table: rows(-1, -2) + table])
def test_a_shifted_page_resumes_by_the_last_id(serve, change):
    table = rows(*range(900))
    connector = serve(by_offset(table, size=1000)).connector(paging={"style": "offset"})
    checkpoint = checkpoint_after(connector, 800)
    table[:] = change(table)
    assert resume(connector, checkpoint) == list(range(800, 900))


def test_nothing_is_skipped_when_the_last_item_is_gone_or_has_overtaken_others(serve):
    table = rows(1, 2, 3, 4)
    connector = serve(by_offset(table, size=9)).connector(paging={"style": "offset"})
    checkpoint = checkpoint_after(connector, 2)
    table[:] = rows(1, 3, 4)
    assert resume(connector, checkpoint) == [3, 4]
    table.append({"id": 2, "edited": True})
    assert resume(connector, checkpoint) == [3, 4, 2]


def test_items_repeated_across_a_boundary_are_dropped_unless_they_changed(serve):
    second = {"rows": [*rows(2), {"id": 1, "v": 2}, *rows(3)]}
    server = serve(lambda asked: second if asked.query else {"rows": rows(1, 2), "next": "a"})
    assert resume(server.connector(), None) == [1, 2, 1, 3]
    assert resume(server.connector(), checkpoint_after(server.connector(), 2)) == [1, 3]


def test_equal_items_without_an_id_are_all_delivered(serve):
    connector = serve(by_offset([{"fare": 5}] * 7)).connector(paging=OFFSETS)
    with ItemIterator(connector, checkpoint_after(connector, 2)) as items:
        assert len(list(items)) == 5


def test_a_checkpoint_does_not_grow_with_the_walk(serve):
    connector = serve(by_token(rows(*range(6000)), size=50)).connector()
    assert len(checkpoint_after(connector, 5999)) < 7_000


def test_a_checkpoint_from_another_query_or_version_or_a_damaged_one_is_refused(serve):
    server = serve(by_token(rows(1, 2)))
    saved = checkpoint_after(server.connector(), 1)
    for connector, text, message in [
        (server.connector(query={"kind": "other"}), saved, "another query"),
        (server.connector(), saved.replace('"version":1', '"version":2'), "version 2"),
        (server.connector(), saved[:-5], "damaged"),
        (server.connector(), saved.replace('"index":1', '"index":-1'), "damaged"),
    ]:
        with pytest.raises(CheckpointRefused, match=message):
            ItemIterator(connector, text)
    assert resume(server.connector(retry={"attempts": 9}), saved) == [2]


def test_an_expired_checkpoint_is_refused(serve):
    connector = serve(by_offset(rows(*range(7)))).connector(paging={**OFFSETS, "expiresAfter": "1ms"})
    saved = checkpoint_after(connector, 4)
    time.sleep(0.01)
    with pytest.raises(CheckpointExpired):
        ItemIterator(connector, saved)


def test_a_page_that_failed_moves_nothing_and_is_asked_for_again(serve):
    down = Answer(status=503)
    server = serve(in_turn({"rows": rows(1), "next": "a"}, down, down, down, {"rows": rows(2)}))
    with ItemIterator(server.connector()) as items:
        next(items)
        before = items.checkpoint()
        with pytest.raises(ApiUnavailable, match="after attempt 3"):
            next(items)
        assert items.checkpoint() == before
        assert ids(items) == [2]
    assert [asked.query for asked in server.asked[1:]] == [{"after": "a"}] * 4


def test_a_concurrent_call_is_refused_and_close_cuts_a_request_short(serve):
    entered, hung_up = threading.Event(), threading.Event()

    def never_finish(socket):
        socket.write(b"HTTP/1.1 200 OK\r\n\r\n")
        entered.set()
        try:
            while True:
                socket.write(b" ")
                time.sleep(0.01)
        finally:
            hung_up.set()

    items = ItemIterator(serve(lambda asked: never_finish).connector())
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(next, items)
        assert entered.wait(30)
        for call in (items.has_next, items.checkpoint, items.__next__):
            with pytest.raises(ConcurrentCall):
                call()
        items.close()
        assert isinstance(waiting.exception(30), Closed)
    assert hung_up.wait(30)
    with pytest.raises(Closed):
        items.has_next()


def test_close_cancels_a_prefetch_that_waits_to_retry(serve):
    server = serve(
        in_turn({"rows": rows(1), "next": "a"}, Answer(status=429, headers={"Retry-After": "600"}))
    )
    others = set(threading.enumerate())
    with ItemIterator(server.connector()) as items:
        next(items)
        while len(server.asked) < 2:
            time.sleep(0.01)
    for thread in set(threading.enumerate()) - others:
        thread.join(30)
        assert not thread.is_alive()
    assert len(server.asked) == 2


def test_a_skipped_page_leaves_a_gap_in_the_checkpoint(serve):
    table = by_offset(rows(*range(9)))
    server = serve(lambda asked: Answer(status=500) if asked.query["offset"] == "3" else table(asked))
    with ItemIterator(server.connector(paging=OFFSETS)) as items:
        assert ids(islice(items, 3)) == [0, 1, 2]
        items.skip("the vendor cannot serve it")
        assert ids(items) == [6, 7, 8]
    [gap] = Checkpoint.loads(items.checkpoint()).gaps
    assert (gap.page, gap.resumed, gap.reason) == ("3", "6", "the vendor cannot serve it")


def test_skipping_an_unreadable_page_with_an_opaque_token_needs_the_way_on(serve):
    table = by_token(rows(*range(12)))
    server = serve(lambda asked: Answer(status=400) if asked.query.get("after") == "2" else table(asked))
    with ItemIterator(server.connector()) as items:
        assert items.skip("readable").resumed == "2"
        with pytest.raises(Refused, match="name the token"):
            items.skip("broken")
        items.skip("broken", to="5")
        assert ids([next(items)]) == [6]
        assert items.skip("enough", rest=True).index == 1
        assert not items.has_next()


def test_importing_the_iterator_imports_neither_kafka_nor_polars():
    code = "import sys, headrace.connectors; print({'confluent_kafka', 'polars'} & set(sys.modules))"
    environ = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environ, text=True).strip() == "set()"


def test_a_walk_begins_at_the_files_start_unless_since_is_given(serve):
    server = serve(in_turn({"rows": rows(4, 5)}))
    connector = server.connector(incremental={"field": "id", "format": "number", "param": "s", "start": 5})
    assert resume(connector, None) == [5]
    with ItemIterator(connector, since=2) as items:
        assert ids(items) == [4, 5]
    assert [asked.query["s"] for asked in server.asked] == ["5", "2"]


def test_retry_after_and_the_backoff_outlast_the_last_attempt(serve, monkeypatch):
    server, pauses = serve(in_turn(Answer(status=429, headers={"Retry-After": "1000"}))), []
    api = Api(server.connector(retry={"attempts": 1, "backoff": "100s", "maxBackoff": "1h"}))
    monkeypatch.setattr(api.closed, "wait", pauses.append)
    with ItemIterator(api) as items:
        for _ in range(4):
            with pytest.raises(ApiUnavailable):
                next(items)
    assert len(pauses) == 3 and 1000 < pauses[0] <= 1100 < pauses[2]


def test_a_reply_with_nan_is_not_asked_for_again(serve):
    server = serve(in_turn(Answer(b'{"rows": [{"id": NaN}]}')))
    with pytest.raises(BadReply, match="NaN"):
        resume(server.connector(), None)
    assert len(server.asked) == 1


def test_an_unexpected_error_is_permanent_and_keeps_its_text_to_itself(serve, monkeypatch):
    monkeypatch.setattr(ItemMapper, "items", lambda *_: int("hunter2"))
    with pytest.raises(PermanentError, match="unexpected ValueError") as caught:
        resume(serve(by_token(rows(1))).connector(), None)
    assert "hunter2" not in str(caught.value) and caught.value.__context__ is None


@pytest.mark.parametrize("style", ["offset", "page_number"])
@pytest.mark.parametrize("seed", range(6))
def test_edits_and_deletions_hide_no_row_from_an_oldest_first_walk(serve, style, seed):
    chance, table = random.Random(seed), [{"id": n, "t": n // 7} for n in range(40)]

    def answer(asked):
        for _ in range(chance.choice([0, 1, 6]) if 1 < len(server.asked) < 9 else 0):
            row = table.pop(chance.randrange(12))
            if chance.random() < 0.7:
                table.append({**row, "t": table[-1]["t"] + 1})
        start = int(asked.query["offset"]) if style == "offset" else (int(asked.query["page"]) - 1) * 4
        return {"rows": table[start : start + 4]}

    server = serve(answer)
    incremental = {"field": "t", "format": "number", "order": "oldest_first"}
    connector = server.connector(paging={"style": style}, incremental=incremental)
    with Reader(Api(connector)) as reader:
        batch = reader.read(items=6, wait=30)
    items = batch.items + one_pass(Api(connector), batch.cursor)[0]
    assert {row["id"] for row in table} <= set(ids(items))
    assert len({item.value for item in items}) == len(items)


@pytest.mark.parametrize("order", ["any", "newest_first"])
def test_a_deletion_behind_the_walk_hides_no_row_in_any_order(serve, order):
    table = [{"id": number, "t": 9_000 - 500 * number} for number in range(12)]

    def answer(asked):
        if asked.query["offset"] == "6" and table[0]["id"] == 0:
            del table[:2]
        return by_offset(table)(asked)

    marks = {"field": "t", "format": "seconds", "order": order}
    connector = serve(answer).connector(paging={"style": "offset"}, incremental=marks)
    assert ids(one_pass(Api(connector))[0]) == list(range(12))


def test_rows_that_differ_at_every_request_are_not_read_back_again_and_again(serve):
    def answer(asked):
        return by_offset([{"id": n, "t": 5, "request": len(server.asked)} for n in range(12)])(asked)

    server, marks = serve(answer), {"field": "t", "format": "seconds"}
    connector = server.connector(paging={"style": "offset"}, incremental=marks)
    assert ids(one_pass(Api(connector))[0]) == list(range(12))
