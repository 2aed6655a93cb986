"""APIs that give only so many rows for one query, and do not say that there are more."""

import random
import time

import pytest

from headrace.connectors import Api, Cursor, Reader
from headrace.connectors.errors import ResultsCapped
from tests.connectors.loopback import Answer, ids, one_pass
from tests.connectors.paging.test_reader import timed

ORDERS = {"oldest": lambda row: row["t"], "newest": lambda row: -row["t"], "id": lambda row: row["id"]}


def capped(table, cap=10, *, by="oldest", strict=False, size=4):
    def answer(asked):
        since, offset = float(asked.query.get("since", "-inf")), int(asked.query.get("after", 0))
        found = [row for row in table if row["t"] > since or (row["t"] == since and not strict)]
        found = sorted(found, key=ORDERS[by])[:cap]
        end = offset + size
        return {"rows": found[offset:end], "next": end if found[end:] else None}

    return answer


class Poller:
    """Keeps what a worker would store. With `restarts`, every batch is read by a new reader."""

    def __init__(self, server, restarts=False, **keys):
        incremental = {"field": "t", "format": "seconds", "param": "since", **keys}
        self.connector, self.restarts = server.connector(interval="1h", incremental=incremental), restarts
        self.ids, self.cursor = [], None

    def poll(self):
        passes = self.cursor.passes if self.cursor else 0
        while not self.cursor or self.cursor.passes == passes:
            with Reader(Api(self.connector), self.cursor, once=True) as reader:
                while not reader.done:
                    batch = reader.read(items=0, wait=30)
                    self.ids += ids(batch.items)
                    self.cursor = Cursor.loads(batch.cursor.dumps())
                    if self.restarts:
                        break
        return sorted(self.ids)

    def skip(self):
        with Reader(Api(self.connector), self.cursor) as reader:
            self.cursor = reader.skip("lost")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("order", ["any", "oldest_first"])
def test_one_pass_gets_all_rows_though_the_look_back_holds_more_than_the_cap(serve, order, strict, restarts):
    table = timed(*[1_000 + number // 7 for number in range(45)])
    poller = Poller(serve(capped(table, strict=strict)), restarts, order=order)
    assert poller.poll() == list(range(45))
    table += [{"id": 45, "t": 1_003}, {"id": 46, "t": 1_006}, {"id": 47, "t": 1_100}]
    assert poller.poll() == list(range(48))


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("later", [(), (1_001, 5_000)])
def test_more_rows_on_one_timestamp_than_the_cap_stop_the_connector_until_it_rises(
    serve, later, strict, restarts
):
    table = timed(100, 200, *[1_000] * 15, *later)
    poller = Poller(server := serve(capped(table, strict=strict)), restarts)
    for _ in range(2):
        with pytest.raises(ResultsCapped, match=r"at most 10 rows.*00:16:40.*connector skip"):
            poller.poll()
    assert sorted(poller.ids) == list(range(12))
    server.answer = capped(table, 100, strict=strict)
    assert poller.poll() == list(range(len(table)))


@pytest.mark.parametrize("strict", [False, True])
def test_a_skip_leaves_out_only_the_rest_of_that_timestamp(serve, strict):
    table = timed(*[1_000] * 15, 1_001, 1_002)
    poller = Poller(serve(capped(table, strict=strict)), order="oldest_first")
    with pytest.raises(ResultsCapped):
        poller.poll()
    poller.skip()
    assert poller.poll() == poller.poll() == [*range(10), 15, 16]
    assert "00:16:40" in poller.cursor.gaps[0].reason


def test_a_date_as_the_filter_makes_a_day_one_timestamp(serve):
    table = timed(*[f"2020-03-0{day}T10:00:{second:02}Z" for day in (1, 2, 3) for second in range(6)])
    cap = [10]
    server = serve(
        lambda asked: {"rows": [r for r in table if r["t"] >= asked.query.get("since", "")][: cap[0]]}
    )
    keys = {"format": "iso8601", "timeFormat": "%Y-%m-%d"}
    assert Poller(server, **keys).poll() == list(range(18))
    cap[0] = 5
    with pytest.raises(ResultsCapped, match="finer time"):
        Poller(server, **keys).poll()


def test_a_capped_list_in_another_order_stops_before_the_watermark_passes_a_row(serve):
    table = timed(*random.Random(1).sample(range(1_000, 9_000), 60))
    poller = Poller(serve(capped(table, 30, by="id")))
    with pytest.raises(ResultsCapped, match="not the oldest first"):
        poller.poll()
    assert poller.cursor.watermark is None


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("keys", [{}, {"order": "newest_first"}, {"order": "newest_first", "param": None}])
def test_a_burst_over_the_cap_of_a_newest_first_list_stops_the_connector(serve, keys, restarts):
    table = timed(*range(1_000, 1_040))
    poller = Poller(server := serve(capped(table[:3], by="newest")), restarts, **keys)
    poller.poll()
    server.answer = capped(table[:12], by="newest")
    assert poller.poll() == list(range(12))
    server.answer = capped(table, by="newest")
    with pytest.raises(ResultsCapped, match="only its newest 10 rows"):
        poller.poll()
    assert poller.cursor.watermark == 1_011_000_000
    poller.skip()
    assert poller.poll() == [*range(12), *range(30, 40)]


def test_a_cap_that_is_lowered_later_is_found_too(serve):
    table = timed(*range(1_000, 1_030))
    poller = Poller(server := serve(capped(table, 100, size=100)))
    poller.poll()
    table.append({"id": 30, "t": 1_030})
    server.answer = capped(table, size=100)
    assert [poller.poll() for _ in range(21)][-1] == list(range(31))


@pytest.mark.parametrize("by", ORDERS)
@pytest.mark.parametrize("strict", [False, True])
def test_an_api_with_no_cap_raises_no_alarm_whatever_its_rows_do(serve, by, strict):
    """Rows share timestamps, and also come between any two requests."""
    chance, table = random.Random(by), timed(*[1_000] * 20)
    answer = capped(table, None, by=by, strict=strict, size=1_000)

    def busy(asked):
        if chance.random() < 0.3 and len(table) < 60:
            table.append({"id": len(table), "t": table[-1]["t"] + chance.choice([-2, 0, 0, 1, 400])})
        return answer(asked)

    poller = Poller(server := serve(busy))
    for _ in range(25):
        poller.poll()
    server.answer = answer
    assert poller.poll() == list(range(len(table)))


def test_a_table_whose_rows_are_all_changed_at_once_raises_no_alarm(serve):
    table = timed(*range(1_000, 1_020))
    poller = Poller(serve(capped(table, None, by="newest")))
    poller.poll()
    table[:] = timed(*range(9_000, 9_020))
    assert len(poller.poll()) == 40


def test_a_cache_that_hides_a_new_row_from_one_query_raises_no_alarm(serve):
    now, cache = int(time.time()), {}
    table = timed(now - 9, now - 9)
    poller = Poller(serve(lambda asked: cache.setdefault(asked.target, capped(table)(asked))))
    poller.poll(), poller.poll()
    table.append({"id": 2, "t": now - 1})
    del cache[f"/rows?since={now - 8}"]
    assert poller.poll() == [0, 1]


def test_a_quiet_api_gets_no_further_requests(serve):
    poller = Poller(server := serve(capped(timed(*range(1_000, 9_000, 200)), None, size=100)))
    poller.poll()
    server.asked.clear()
    poller.poll(), poller.poll()
    assert len(server.asked) == 2


def test_an_api_that_refuses_the_further_query_is_read_as_before(serve, caplog):
    server = serve(lambda asked: Answer(status=400) if asked.query else {"rows": timed(1, 2), "next": None})
    items, cursor = one_pass(Api(Poller(server).connector))
    assert (ids(items), cursor.finished) == ([0, 1], True)
    assert "cannot check" in caplog.text


def test_a_connector_that_makes_one_pass_reads_on_after_a_skip(serve):
    poller = Poller(serve(capped(timed(*[1_000] * 15, 1_001))))
    poller.connector = poller.connector.model_copy(update={"interval": None})
    with pytest.raises(ResultsCapped):
        poller.poll()
    poller.skip()
    assert poller.poll() == [*range(10), 15]


def test_a_list_of_each_stations_latest_reading_raises_no_alarm(serve):
    """All of its rows are replaced between two passes, as under a cap, but they are not in order of age."""
    table = []
    poller = Poller(serve(capped(table, None, by="id")))
    for hour in range(1, 4):
        table[:] = [
            {"id": 10 * hour + station, "t": 3_600 * hour + station * 7 % 10} for station in range(10)
        ]
        assert poller.poll() == list(range(10, 10 * hour + 10))


def test_a_newest_first_cap_of_25_stops_the_connector_and_an_unlikely_one_is_logged(serve, caplog):
    def burst(cap):
        table = timed(*range(1_000, 1_040))
        poller = Poller(server := serve(capped(table[:3], by="newest")))
        poller.poll()
        server.answer = capped(table, cap, by="newest")
        return poller.poll()

    with pytest.raises(ResultsCapped, match="only its newest 25 rows"):
        burst(25)
    assert burst(7) == [0, 1, 2, *range(33, 40)]
    assert "rows are new, so it has left some out" in caplog.text
