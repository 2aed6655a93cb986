"""A drain ends, and says why, where waiting would not help."""

from types import SimpleNamespace

import pytest

from headrace.core.errors import Refused
from headrace.kafka import transactions
from headrace.kafka.records import Partition
from headrace.ops.worker import supervisor
from headrace.pipelines.processor import barrier
from headrace.pipelines.processor.barrier import BarrierLag
from tests.events import event
from tests.kafka_workspace import eventually


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(supervisor, "_BLOCKED_SECONDS", 0.2)
    monkeypatch.setattr(barrier, "_STALL_CHECK_SECONDS", 0.2)


def refuse_writes(deployment, role):
    deployment.cluster.configure(topic := deployment.topic(role), {"max.message.bytes": "100"})
    eventually(lambda: deployment.cluster.config(topic)["max.message.bytes"] == "100")
    return topic


def test_a_topic_that_refuses_writes_ends_a_drain_whichever_worker_meets_it(deployment):
    deployment.stream("partitions: 1")
    validated = refuse_writes(deployment, "validated")
    deployment.send([event("a")], partition=0)
    with pytest.raises(Refused, match=f"events was not drained.*{validated}"):
        deployment.drain()
    with deployment.running(name="a-holder"):
        eventually(lambda: str(deployment.status()["waiting"]).startswith("['a person must act: cannot"))
        with pytest.raises(Refused, match=f"the worker a-holder is waiting.*{validated}"):
            deployment.drain()
    deployment.apply()
    deployment.drain()
    assert deployment.accepted_ids() == ["a"]


def test_an_open_transaction_ends_a_drain_once_the_records_before_it_are_done(deployment, monkeypatch):
    monkeypatch.setattr(transactions, "_ABORT_SECONDS", -7)
    deployment.stream("partitions: 1")
    deployment.send([event("before")], partition=0)
    with deployment.producer(**{"transactional.id": f"{deployment.env.prefix}stranger"}) as stranger:
        stranger.init_transactions()
        stranger.begin_transaction()
        stranger.produce(raw := deployment.topic("raw"), b"never committed", partition=0)
        stranger.flush()
        deployment.send([event("behind")], partition=0)
        with pytest.raises(
            Refused, match=f"cannot drain {raw}: a producer's transaction.*{raw}:0 from offset 1"
        ):
            deployment.drain()
        assert deployment.accepted_ids() == ["before"]
        stranger.abort_transaction()
    deployment.drain()
    assert (deployment.accepted_ids(), deployment.status()["gate"]) == (["before", "behind"], "ok")


def test_an_outage_does_not_count_against_a_transaction(monkeypatch):
    """Kafka cannot abort a killed worker's transaction while it is down."""
    raw, now = Partition("raw", 0), 0
    monkeypatch.setattr(barrier, "time", SimpleNamespace(monotonic=lambda: now))
    cluster = SimpleNamespace(env=SimpleNamespace(kafka={}, producer={}), stable_ends=lambda _: {raw: 3})
    check, lag = barrier.DrainCheck(cluster), BarrierLag(None, {raw: 9}, {raw: 3}, set())
    for second in [*range(20), *range(100, 146)]:
        now = second
        check.require_progress(lag)
    now += 1
    with pytest.raises(Refused, match="open for over 45 s"):
        check.require_progress(lag)
