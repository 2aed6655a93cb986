import threading
import time
from functools import partial

import pytest

from headrace.connectors import Api, Cursor, Reader
from headrace.connectors.errors import BadReply, CheckpointRefused, Closed, RequestRefused, TokenExpired
from tests.connectors.loopback import Answer, by_token, ids, in_turn, one_pass, rows

TOKEN = {"style": "token", "path": "next", "param": "after"}


def timed(*times):
    return [{"id": number, "t": time} for number, time in enumerate(times)]


def since_list(table, newest_first=False, size=3):
    def answer(asked):
        since, offset = float(asked.query.get("since", "-inf")), int(asked.query.get("after", 0))
        found = sorted(
            (row for row in table if row["t"] >= since), key=lambda row: row["t"], reverse=newest_first
        )
        return {
            "rows": found[offset : offset + size],
            "next": offset + size if found[offset + size :] else None,
        }

    return answer


def polling(server, paging=TOKEN, **keys):
    incremental = {"field": "t", "format": "seconds", "param": "since", "lookBack": "10s", **keys}
    return Api(server.connector(interval="1h", incremental=incremental, paging=paging))


def test_a_batch_holds_whole_pages_and_its_cursor_resumes_after_them(serve):
    connector = serve(by_token(rows(*range(10)))).connector()
    with Reader(Api(connector)) as reader:
        batch = reader.read(items=4, wait=30)
    assert (ids(batch.items), batch.cursor.finished) == (list(range(6)), False)
    assert ids(one_pass(Api(connector), Cursor.loads(batch.cursor.dumps()))[0]) == [6, 7, 8, 9]


def test_pages_before_a_failure_are_returned_before_it_is_raised(serve):
    server = serve(in_turn({"rows": rows(1), "next": "a"}, Answer(status=400), {"rows": rows(9)}))
    with Reader(Api(server.connector())) as reader:
        batch = reader.read(wait=30)
        assert ids(batch.items) == [1]
        with pytest.raises(RequestRefused):
            reader.read()
    with Reader(Api(server.connector()), batch.cursor) as reader:
        cursor = reader.skip("refused", to="z")
    items, cursor = one_pass(Api(server.connector()), cursor)
    assert (ids(items), server.asked[-1].query) == ([9], {"after": "z"})
    assert [(gap.page, gap.resumed) for gap in cursor.gaps] == [("a", "z")]
    assert (cursor.finished, cursor.gap_count, cursor.items) == (True, 1, 2)


def test_a_stalled_api_does_not_hold_back_the_pages_before_it(serve):
    server = serve(
        in_turn({"rows": rows(1), "next": "a"}, Answer(status=429, headers={"Retry-After": "600"}))
    )
    with Reader(api := Api(server.connector())) as reader:
        while not (batch := reader.read(wait=0.05)):
            pass
        assert ids(batch.items) == [1]
        while api.waiting is None:
            assert reader.read(wait=0.05) is None
        assert "HTTP 429" in api.waiting


def test_without_an_interval_a_finished_walk_stays_finished(serve):
    server = serve(by_token(rows(1)))
    _, cursor = one_pass(Api(server.connector()))
    with Reader(Api(server.connector()), cursor) as reader:
        assert reader.done and reader.read() is None
    assert len(server.asked) == 1
    with pytest.raises(CheckpointRefused, match="reset"):
        Reader(Api(server.connector(query={"other": 1})), cursor)


def test_a_restart_keeps_to_the_interval_and_close_ends_the_wait(serve):
    server = serve(by_token(rows(1)))
    _, cursor = one_pass(Api(server.connector(interval="1h")))
    reader = Reader(Api(server.connector(interval="1h")), cursor)
    assert reader.read(wait=0.01) is None and not reader.done
    threading.Timer(0.05, reader.close).start()
    with pytest.raises(Closed):
        reader.read(wait=600)
    assert len(server.asked) == 1


def test_polling_without_a_watermark_sends_what_is_new(serve):
    table = rows(1, 2)
    with Reader(Api(serve(by_token(table)).connector(interval="10ms"))) as reader:
        assert ids(reader.read(wait=30).items) == [1, 2]
        table += rows(3)
        assert ids(reader.read(wait=30).items) == [3]


@pytest.mark.parametrize("order", ["any", "oldest_first", "newest_first"])
def test_look_back_finds_shared_late_and_changed_rows_and_repeats_none(serve, order):
    table = timed(50, 95, *[100] * 5)
    server = serve(since_list(table, order == "newest_first"))
    items, cursor = one_pass(polling(server, order=order))
    assert sorted(ids(items)) == list(range(7))
    table += [{"id": "shares", "t": 100}, {"id": "late", "t": 92}]
    table[0] = {"id": 0, "t": 101}
    table[1] = {"id": 1, "t": 95, "edited": True}
    server.asked.clear()
    items, cursor = one_pass(polling(server, order=order), cursor)
    assert (set(ids(items)), len(items), server.asked[0].query["since"]) == (
        {"shares", "late", 0, 1},
        4,
        "90",
    )
    assert one_pass(polling(server, order=order), cursor)[0] == []


def test_a_row_that_changes_back_is_delivered_again(serve):
    table, cursor = timed(100), None
    server = serve(since_list(table))
    for state in "ABA":
        table[0]["state"] = state
        items, cursor = one_pass(polling(server), cursor)
        assert [item.json()["state"] for item in items] == [state]


def test_a_watermark_can_be_zero(serve):
    server = serve(since_list(timed(0)))
    _, cursor = one_pass(polling(server, format="number", lookBack=0))
    assert one_pass(polling(server, format="number", lookBack=0), cursor)[0] == []
    assert (cursor.watermark, server.asked[-1].query) == (0, {"since": "0"})


def test_a_row_from_the_future_does_not_carry_the_watermark_there(serve):
    table = timed(2**40)
    server = serve(since_list(table))
    _, cursor = one_pass(polling(server))
    table.append({"id": "now", "t": time.time()})
    assert ids(one_pass(polling(server), cursor)[0]) == ["now"]


def test_newest_first_moves_the_watermark_only_after_a_full_pass(serve):
    with Reader(polling(serve(since_list(timed(*range(100, 105)), True)), order="newest_first")) as reader:
        assert [reader.read(items=1, wait=30).cursor.watermark for _ in range(2)] == [None, 104_000_000]


@pytest.mark.parametrize(("order", "since"), [("oldest_first", "590"), ("newest_first", None)])
def test_an_expired_token_restarts_from_the_watermark_with_nothing_repeated(serve, order, since):
    table = since_list(timed(*range(100, 1000, 100)), order == "newest_first")
    server = serve(lambda asked: Answer(status=410) if len(server.asked) == 3 else table(asked))
    assert sorted(ids(one_pass(polling(server, order=order))[0])) == list(range(9))
    assert (server.asked[3].query.get("since"), server.asked[3].query.get("after")) == (since, None)


def test_an_expired_checkpoint_restarts_from_the_watermark(serve):
    server, paging = serve(since_list(timed(*range(100, 700, 100)))), {**TOKEN, "expiresAfter": "1ms"}
    with Reader(polling(server, paging, order="oldest_first")) as reader:
        cursor = reader.read(items=1, wait=30).cursor
    time.sleep(0.01)
    server.asked.clear()
    assert ids(one_pass(polling(server, paging, order="oldest_first"), cursor)[0]) == [3, 4, 5]
    assert next(one for one in server.asked if "after" not in one.query).query["since"] == "290"


def test_tokens_that_always_expire_or_have_no_watermark_stop_the_connector(serve):
    server = serve(
        lambda asked: Answer(status=410) if "after" in asked.query else {"rows": timed(5), "next": 1}
    )
    for api in (Api(server.connector()), polling(server)):
        with pytest.raises(TokenExpired):
            one_pass(api)
    assert len(server.asked) == 2 + 2 * 4


def test_an_order_that_the_api_does_not_keep_is_refused_before_rows_are_lost(serve):
    with pytest.raises(BadReply, match="not oldest_first"):
        one_pass(polling(serve(since_list(timed(1, 2), True)), order="oldest_first"))


def test_times_in_any_zone_are_compared_as_times_and_sent_as_the_file_says(serve):
    server = serve(in_turn({"rows": timed("2020-03-05T01:00:00+09:00", "2020-03-04T17:00:00Z", None)}))
    keys = {
        "format": "iso8601",
        "start": "2020-01-01",
        "timeFormat": "%Y-%m-%d",
        "template": "updated:>={since}",
    }
    items, cursor = one_pass(polling(server, **keys))
    second = len(server.asked)
    assert (len(items), one_pass(polling(server, **keys), cursor)[0]) == (3, [])
    assert [server.asked[first].query["since"] for first in (0, second)] == [
        "updated:>=2020-01-01",
        "updated:>=2020-03-04",
    ]


def test_a_newest_first_list_with_no_filter_is_read_only_down_to_the_watermark(serve):
    table = timed(*range(100, 3100, 100))
    server = serve(since_list(table, True))
    _, cursor = one_pass(polling(server, param=None, order="newest_first"))
    table.append({"id": "new", "t": 4000})
    server.asked.clear()
    assert ids(one_pass(polling(server, param=None, order="newest_first"), cursor)[0]) == ["new"]
    assert len(server.asked) <= 2


def test_the_cursor_is_bounded_and_what_it_cannot_hold_is_repeated_not_lost(serve):
    table = timed(*[100] * 9_000)
    server = serve(since_list(table, size=3_000))
    api = partial(polling, server, format="number", lookBack=10)
    items, cursor = one_pass(api())
    assert len(items) == 9_000 and len(cursor.dumps()) < 260_000
    table.append({"id": "new", "t": 100})
    assert ids(one_pass(api(), cursor)[0]) == [*range(8_000, 9_000), "new"]
    table.append({"id": "later", "t": 200})
    assert len(one_pass(api(), cursor)[1].dumps()) < 400


def test_a_look_back_too_full_to_remember_closes_once_no_row_can_come_late(serve):
    table = timed(*[100] * 8_100)
    server = serve(since_list(table, size=9_000))
    _, cursor = one_pass(polling(server))
    table.append({"id": "new", "t": 101})
    assert ids(one_pass(polling(server), cursor)[0]) == ["new"]
    table[:] = timed(*[now := int(time.time())] * 8_100)
    _, cursor = one_pass(polling(server))
    table.append({"id": "late", "t": now - 5})
    assert "late" in ids(one_pass(polling(server), cursor)[0])


def test_an_ignored_filter_repeats_nothing_and_is_logged_once(serve, caplog):
    server = serve(since_list(timed(*range(100, 900, 100))))
    _, cursor = one_pass(polling(server, param="snice"))
    assert one_pass(polling(server, param="snice"), cursor)[0] == []
    assert caplog.text.count("ignores snice") == 1


def test_polling_needs_ids_and_remembers_a_stray_item_by_its_content(serve):
    server = serve(in_turn({"rows": [{"order_id": 1}, {"stray": 2}]}))
    with pytest.raises(BadReply, match="set id"):
        one_pass(Api(server.connector(interval="1h")))
    connector = server.connector(interval="1h", id="order_id")
    items, cursor = one_pass(Api(connector))
    assert (len(items), one_pass(Api(connector), cursor)[0]) == (2, [])


def test_a_watermark_in_year_one_can_be_shown(serve):
    server = serve(in_turn({"rows": timed("0001-01-01T00:00:00+02:00")}))
    _, cursor = one_pass(api := polling(server, format="iso8601"))
    assert api.connector.incremental.describe(cursor.watermark).startswith("0001-01-01")
