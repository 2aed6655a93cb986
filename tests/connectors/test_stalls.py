"""A connector that gets nowhere says so, and ends a drain."""

from dataclasses import replace
from threading import Event

import pytest

from headrace.client.inlet import Address
from headrace.client.outbox import Outbox
from headrace.client.sending import Sender
from headrace.cluster import Cluster
from headrace.connectors import Api, Reader
from headrace.connectors.job import GaveUp
from headrace.connectors.orders import skip
from headrace.errors import Blocked, Refused
from headrace.ops import worker
from headrace.ops.connectors import connector_statuses
from headrace.ops.run import run
from tests.connectors.feeds import connect, events, fetch, fetching, ids_of, pages, raw_ids, until, write_file
from tests.connectors.test_caps import capped
from tests.events import event, write_stream
from tests.site import eventually


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(worker, "_BLOCKED_SECONDS", 0.2)


def test_a_deleted_topic_ends_a_drain_and_shows_in_the_connectors_status(site, serve):
    connect(site, serve(pages(events(1))))
    site.delete_topic(raw := site.topic("raw"))
    with pytest.raises(Refused, match=f"events was not drained: the topic {raw} is missing"):
        site.drain()
    assert connector_statuses(site.workspace, site.catalog)["api"]["health"] == "waiting"


def test_a_connector_whose_topic_refuses_writes_says_so_and_goes_on_once_it_takes_them(site, serve):
    feed = connect(site, serve(pages([{"note": "no id, and so no key"}] * 2)))
    site.cluster.configure(raw := site.topic("raw"), {"cleanup.policy": "compact"})
    eventually(lambda: site.cluster.config(raw)["cleanup.policy"] == "compact")
    with pytest.raises(Refused, match=f"connector api was not drained.*{raw}.*validate record"):
        fetch(site)
    with fetching(site):
        assert until(feed, health="waiting", workers=1)["reason"].startswith("a person must act: ")
        site.cluster.configure(raw, {"cleanup.policy": "delete"})
        until(feed, health="finished", reason=None)
    assert len(site.read("raw")) == 2


def test_a_capped_api_ends_a_drain_and_a_skip_lets_it_go_on(site, serve):
    table = [{**event(f"{number:02}"), "t": 1_000 + number // 15} for number in range(17)]
    feed = connect(
        site, serve(capped(table)), "interval: 1h\nincremental: {field: t, format: seconds, param: since}"
    )
    with pytest.raises(Refused, match="at most 10 rows"):
        fetch(site)
    assert "connector skip" in until(feed, health="failed")["reason"]
    skip(feed, "gone for good")
    fetch(site)
    assert (raw_ids(site), until(feed, reason=None)["gap_count"]) == (ids_of(table[:10] + table[15:]), 1)


def test_a_queue_that_is_set_smaller_than_a_record_still_takes_it(site, serve):
    connect(site, serve(pages(table := [event(n, note="x" * 400_000) for n in range(4)], 4)))
    cramped, topic = (
        replace(site.env, producer={"queue.buffering.max.kbytes": 1}),
        site.create_topic("rows", 1),
    )
    run(site.workspace, cramped, Event(), drain=True, only=["connectors"])
    assert raw_ids(site) == ids_of(table)
    outbox = Outbox(Cluster(cramped), topic, 1_000_000)
    outbox.put({}, Address(None, 0), b"x" * 5_000, [])
    outbox.flush()
    with Sender(site.env, {"queue.buffering.max.kbytes": 1}) as sender:
        sender.send(topic, 0, None, b"x" * 5_000)
    assert len(site.read_topic(topic)) == 2


def test_a_function_that_hangs_shows_as_waiting_and_ends_a_drain(site):
    write_stream(site.root, pipeline="partitions: 1")
    more = "limits: {replyTime: 50ms}\nretry: {attempts: 2}"
    write_file(site.root, "api", f"stream: events\npython: connectors/api.py:fetch\n{more}")
    (site.root / "connectors/api.py").write_text("import time\ndef fetch(request):\n    time.sleep(30)\n")
    site.apply()
    with pytest.raises(GaveUp, match="has not returned"):
        fetch(site)
    assert connector_statuses(site.workspace, site.catalog)["api"]["health"] == "waiting"


def test_a_budget_whose_redis_refuses_the_login_needs_a_person(serve, env):
    connector = serve(pages([])).connector(budget={"requests": 1, "per": "1s"})
    source = Api(connector, redis=env.redis.replace("//", "//nobody:wrong@"))
    with Reader(source) as reader, pytest.raises(Blocked, match="refuses the login"):
        reader.read(wait=30)
