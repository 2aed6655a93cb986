"""What others than workers can write does not decide a rollout."""

import msgspec
import pytest
from msgspec.structs import replace

from headrace.client.sending import Sender
from headrace.errors import Unreachable
from headrace.governance.events import Acknowledged
from headrace.governance.requests import unsigned
from headrace.ops.approved import acks
from headrace.ops.approved.acks import AckReader, write_ack
from headrace.ops.rollout import judging
from headrace.ops.rollout.lease import Waiting
from headrace.pipelines.gate.hearing import TRIAL, stage_of
from headrace.pipelines.ledger import Entry, Totals
from tests.events import write_stream
from tests.governed import Governed
from tests.pipelines.join.table import write_join
from tests.site import eventually


@pytest.fixture(autouse=True)
def no_wait_for_acks(monkeypatch):
    monkeypatch.setattr(judging, "_ACK_MS", 0)


@pytest.fixture
def waiting(site):
    """A new join's canary step, which no worker has acknowledged."""
    write_join(site.root, partitions=1)
    join = (file := site.root / "pipelines/near.yaml").read_text()
    file.unlink()
    governed = Governed(site, "stall: 1s")
    file.write_text(join)
    with pytest.raises(Waiting, match="no worker has said"):
        governed.execute(id := governed.approved())
    return governed, Acknowledged(proposal=id, step="canary", resource="join/near", worker="w")


def test_only_an_acknowledgement_on_the_workers_topic_passes_or_fails_a_step(site, waiting, caplog):
    governed, ack = waiting
    governed.log.append(unsigned(ack))
    governed.log.append(unsigned(replace(ack, worker="other", fault="forged")))
    write_ack(site.cluster, replace(ack, proposal="another", worker="a"))
    write_ack(site.cluster, replace(ack, step="all", worker="b"))
    write_ack(site.cluster, replace(ack, resource="join/far", fault="of no concern"))
    later = msgspec.json.encode({"version": 2, "ack": ack})
    with Sender(site.env) as sender:
        for topic in "monitor", "acks", "audit":
            for value in b"junk", b"", None, b'{"version":1}', later:
                sender.send(f"{site.env.prefix}headrace.{topic}", 0, b"rollout/join/near/w", value)
    with pytest.raises(Waiting, match="no worker has said"):
        governed.execute(ack.proposal)
    assert governed.proposal(ack.proposal).rollout.acks == {}
    assert caplog.text.count("skipped an acknowledgement") == 5

    write_ack(site.cluster, replace(ack, fault="it lacks a module"))
    governed.log.append(unsigned(ack))
    assert governed.execute(ack.proposal) == "FAILED"
    assert "the worker w cannot run it: it lacks a module" in governed.proposal(ack.proposal).closing.reason


def test_an_acknowledgement_that_met_an_outage_is_written_later(site, waiting, monkeypatch):
    outages = [Unreachable("Kafka is away")]

    def write(cluster, ack):
        if outages:
            raise outages.pop()
        write_ack(cluster, ack)

    monkeypatch.setattr(acks, "write_ack", write)
    monkeypatch.setattr(acks, "_RETRY_SECONDS", 0.1)
    with site.running(name="w", only=["joins"]):
        assert eventually(AckReader(site.cluster, waiting[1].proposal).latest) == [waiting[1]]
    assert not outages


def test_a_catalog_that_names_another_ledger_passes_no_step(site):
    write_stream(site.root, pipeline="partitions: 1")
    governed = Governed(site, "minRecords: 20, patience: 1s")
    governed.edit("minimum: 0", "minimum: 10")
    id = governed.approved()
    with site.running(only=["gate"]):
        with pytest.raises(Waiting, match="0 records were judged"):
            governed.execute(id)
        stage, ledger = stage_of(id, "canary"), site.create_topic("forged", 1)
        with Sender(site.env) as sender:
            entry = Entry(stage=stage, totals=Totals(by={TRIAL: {stage: {"records": 1_000}}}))
            sender.send(ledger, 0, b"0", entry.dump())
        manifest = site.catalog.get("events")
        site.catalog.swap(manifest, replace(manifest, topics=replace(manifest.topics, ledger=ledger)))
        with pytest.raises(Waiting, match=r"canary is inconclusive \(stream/events: 0 records"):
            governed.execute(id)
