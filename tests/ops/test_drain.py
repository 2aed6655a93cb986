"""A drain ends, and says why, where waiting would not help."""

from types import SimpleNamespace

import pytest

from headrace import open_transactions
from headrace.errors import Refused
from headrace.ops import worker
from headrace.pipelines.engine import job
from headrace.pipelines.engine.horizon import Lag
from headrace.scans import Partition
from tests.events import event
from tests.site import eventually


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(worker, "_BLOCKED_SECONDS", 0.2)
    monkeypatch.setattr(job, "_LOOK_SECONDS", 0.2)


def refuse_writes(site, role):
    site.cluster.configure(topic := site.topic(role), {"max.message.bytes": "100"})
    eventually(lambda: site.cluster.config(topic)["max.message.bytes"] == "100")
    return topic


def test_a_topic_that_refuses_writes_ends_a_drain_whichever_worker_meets_it(site):
    site.stream("partitions: 1")
    validated = refuse_writes(site, "validated")
    site.send([event("a")], partition=0)
    with pytest.raises(Refused, match=f"events was not drained.*{validated}"):
        site.drain()
    with site.running(name="a-holder"):
        eventually(lambda: str(site.status()["waiting"]).startswith("['a person must act: cannot"))
        with pytest.raises(Refused, match=f"the worker a-holder is waiting.*{validated}"):
            site.drain()
    site.apply()
    site.drain()
    assert site.accepted_ids() == ["a"]


def test_an_open_transaction_ends_a_drain_once_the_records_before_it_are_done(site, monkeypatch):
    monkeypatch.setattr(open_transactions, "_ABORT_SECONDS", -7)
    site.stream("partitions: 1")
    site.send([event("before")], partition=0)
    with site.producer(**{"transactional.id": f"{site.env.prefix}stranger"}) as stranger:
        stranger.init_transactions()
        stranger.begin_transaction()
        stranger.produce(raw := site.topic("raw"), b"never committed", partition=0)
        stranger.flush()
        site.send([event("behind")], partition=0)
        with pytest.raises(
            Refused, match=f"cannot drain {raw}: a producer's transaction.*{raw}:0 from offset 1"
        ):
            site.drain()
        assert site.accepted_ids() == ["before"]
        stranger.abort_transaction()
    site.drain()
    assert (site.accepted_ids(), site.status()["gate"]) == (["before", "behind"], "ok")


def test_an_outage_does_not_count_against_a_transaction(monkeypatch):
    """Kafka cannot abort a killed worker's transaction while it is down."""
    raw, now = Partition("raw", 0), 0
    monkeypatch.setattr(job, "time", SimpleNamespace(monotonic=lambda: now))
    cluster = SimpleNamespace(env=SimpleNamespace(kafka={}, producer={}), stable_ends=lambda _: {raw: 3})
    check, lag = job.StallCheck(cluster), Lag(None, {raw: 9}, {raw: 3}, set())
    for second in [*range(20), *range(100, 146)]:
        now = second
        check.require_progress(lag)
    now += 1
    with pytest.raises(Refused, match="open for over 45 s"):
        check.require_progress(lag)
