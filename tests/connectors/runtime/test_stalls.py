"""A connector that gets nowhere says so, and ends a drain."""

from dataclasses import replace
from threading import Event

import pytest

from headrace.client.producer import DeliveryQueue
from headrace.connectors import Api, Reader
from headrace.connectors.runtime.handle import connector_statuses, skip_connector_page
from headrace.connectors.runtime.task import ApiRetriesExhausted
from headrace.core.errors import Blocked, Refused
from headrace.kafka.clients import Sender
from headrace.kafka.cluster import Cluster
from headrace.ops.worker import supervisor
from headrace.ops.worker.run import run
from tests.connectors.deployed import (
    connect,
    events,
    fetch,
    fetching,
    ids_of,
    pages,
    raw_ids,
    until,
    write_file,
)
from tests.connectors.paging.test_caps import capped
from tests.events import event, write_stream
from tests.kafka_workspace import eventually


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(supervisor, "_BLOCKED_SECONDS", 0.2)


def test_a_deleted_topic_ends_a_drain_and_shows_in_the_connectors_status(deployment, serve):
    connect(deployment, serve(pages(events(1))))
    deployment.delete_topic(raw := deployment.topic("raw"))
    with pytest.raises(Refused, match=f"events was not drained: the topic {raw} is missing"):
        deployment.drain()
    assert connector_statuses(deployment.workspace, deployment.catalog)["api"]["health"] == "waiting"


def test_a_connector_whose_topic_refuses_writes_says_so_and_goes_on_once_it_takes_them(deployment, serve):
    handle = connect(deployment, serve(pages([{"note": "no id, and so no key"}] * 2)))
    deployment.cluster.configure(raw := deployment.topic("raw"), {"cleanup.policy": "compact"})
    eventually(lambda: deployment.cluster.config(raw)["cleanup.policy"] == "compact")
    with pytest.raises(Refused, match=f"connector api was not drained.*{raw}.*validate record"):
        fetch(deployment)
    with fetching(deployment):
        assert until(handle, health="waiting", workers=1)["reason"].startswith("a person must act: ")
        deployment.cluster.configure(raw, {"cleanup.policy": "delete"})
        until(handle, health="finished", reason=None)
    assert len(deployment.read("raw")) == 2


def test_a_capped_api_ends_a_drain_and_a_skip_lets_it_go_on(deployment, serve):
    table = [{**event(f"{number:02}"), "t": 1_000 + number // 15} for number in range(17)]
    handle = connect(
        deployment,
        serve(capped(table)),
        "interval: 1h\nincremental: {field: t, format: seconds, param: since}",
    )
    with pytest.raises(Refused, match="at most 10 rows"):
        fetch(deployment)
    assert "connector skip" in until(handle, health="failed")["reason"]
    skip_connector_page(handle, "gone for good")
    fetch(deployment)
    assert (raw_ids(deployment), until(handle, reason=None)["gap_count"]) == (
        ids_of(table[:10] + table[15:]),
        1,
    )


def test_a_queue_that_is_set_smaller_than_a_record_still_takes_it(deployment, serve):
    connect(deployment, serve(pages(table := [event(n, note="x" * 400_000) for n in range(4)], 4)))
    cramped, topic = (
        replace(deployment.env, producer={"queue.buffering.max.kbytes": 1}),
        deployment.create_topic("rows", 1),
    )
    run(deployment.workspace, cramped, Event(), drain=True, only=["connectors"])
    assert raw_ids(deployment) == ids_of(table)
    queue = DeliveryQueue(Cluster(cramped), topic, 1_000_000)
    queue.put({}, (None, 0), b"x" * 5_000, [])
    queue.flush()
    with Sender(deployment.env, {"queue.buffering.max.kbytes": 1}) as sender:
        sender.send(topic, 0, None, b"x" * 5_000)
    assert len(deployment.read_topic(topic)) == 2


def test_a_function_that_hangs_shows_as_waiting_and_ends_a_drain(deployment):
    write_stream(deployment.root, pipeline="partitions: 1")
    more = "limits: {replyTime: 50ms}\nretry: {attempts: 2}"
    write_file(deployment.root, "api", f"stream: events\npython: connectors/api.py:fetch\n{more}")
    (deployment.root / "connectors/api.py").write_text(
        "import time\ndef fetch(request):\n    time.sleep(30)\n"
    )
    deployment.apply()
    with pytest.raises(ApiRetriesExhausted, match="has not returned"):
        fetch(deployment)
    assert connector_statuses(deployment.workspace, deployment.catalog)["api"]["health"] == "waiting"


def test_a_budget_whose_redis_refuses_the_login_needs_a_person(serve, env):
    connector = serve(pages([])).connector(budget={"requests": 1, "per": "1s"})
    source = Api(connector, redis=env.redis.replace("//", "//nobody:wrong@"))
    with Reader(source) as reader, pytest.raises(Blocked, match="refuses the login"):
        reader.read(wait=30)
