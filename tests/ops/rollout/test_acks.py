"""What others than workers can write does not decide a rollout."""

import msgspec
import pytest
from msgspec.structs import replace

from headrace.catalog.ledger import LedgerEntry, LedgerTotals
from headrace.core.errors import Unreachable
from headrace.governance import acks, canary
from headrace.governance.acks import AckReader, write_ack
from headrace.governance.events import WorkerAck
from headrace.governance.lease import RolloutWaiting
from headrace.governance.state import unsigned
from headrace.governance.versions import CANARY_DIMENSION, canary_label
from headrace.kafka.clients import Sender
from tests.events import write_stream
from tests.governance.deployment import GovernedDeployment
from tests.kafka_workspace import eventually
from tests.pipelines.join.driver import write_join


@pytest.fixture(autouse=True)
def no_wait_for_acks(monkeypatch):
    monkeypatch.setattr(canary, "_ACK_MS", 0)


@pytest.fixture
def waiting(deployment):
    """A new join's canary step, which no worker has acknowledged."""
    write_join(deployment.root, partitions=1)
    join = (file := deployment.root / "pipelines/near.yaml").read_text()
    file.unlink()
    governed = GovernedDeployment(deployment, "stall: 1s")
    file.write_text(join)
    with pytest.raises(RolloutWaiting, match="no worker has said"):
        governed.execute(id := governed.approved())
    return governed, WorkerAck(proposal=id, step="canary", resource="join/near", worker="w")


def test_only_an_acknowledgement_on_the_workers_topic_passes_or_fails_a_step(deployment, waiting, caplog):
    governed, ack = waiting
    governed.log.append(unsigned(ack))
    governed.log.append(unsigned(replace(ack, worker="other", fault="forged")))
    write_ack(deployment.cluster, replace(ack, proposal="another", worker="a"))
    write_ack(deployment.cluster, replace(ack, step="all", worker="b"))
    write_ack(deployment.cluster, replace(ack, resource="join/far", fault="of no concern"))
    later = msgspec.json.encode({"version": 2, "ack": ack})
    with Sender(deployment.env) as sender:
        for topic in "monitor", "acks", "audit":
            for value in b"junk", b"", None, b'{"version":1}', later:
                sender.send(f"{deployment.env.prefix}headrace.{topic}", 0, b"rollout/join/near/w", value)
    with pytest.raises(RolloutWaiting, match="no worker has said"):
        governed.execute(ack.proposal)
    assert governed.proposal(ack.proposal).rollout.acks == {}
    assert caplog.text.count("skipped an acknowledgement") == 5

    write_ack(deployment.cluster, replace(ack, fault="it lacks a module"))
    governed.log.append(unsigned(ack))
    assert governed.execute(ack.proposal) == "FAILED"
    assert "the worker w cannot run it: it lacks a module" in governed.proposal(ack.proposal).closing.reason


def test_an_acknowledgement_that_met_an_outage_is_written_later(deployment, waiting, monkeypatch):
    outages = [Unreachable("Kafka is away")]

    def write(cluster, ack):
        if outages:
            raise outages.pop()
        write_ack(cluster, ack)

    monkeypatch.setattr(acks, "write_ack", write)
    monkeypatch.setattr(acks, "_RETRY_SECONDS", 0.1)
    with deployment.running(name="w", only=["joins"]):
        assert eventually(AckReader(deployment.cluster, waiting[1].proposal).latest) == [waiting[1]]
    assert not outages


def test_a_catalog_that_names_another_ledger_passes_no_step(deployment):
    write_stream(deployment.root, pipeline="partitions: 1")
    governed = GovernedDeployment(deployment, "minRecords: 20, patience: 1s")
    governed.edit("minimum: 0", "minimum: 10")
    id = governed.approved()
    with deployment.running(only=["gate"]):
        with pytest.raises(RolloutWaiting, match="0 records were judged"):
            governed.execute(id)
        stage, ledger = canary_label(id, "canary"), deployment.create_topic("forged", 1)
        with Sender(deployment.env) as sender:
            entry = LedgerEntry(
                stage=stage, totals=LedgerTotals(by={CANARY_DIMENSION: {stage: {"records": 1_000}}})
            )
            sender.send(ledger, 0, b"0", entry.dump())
        manifest = deployment.catalog.get("events")
        deployment.catalog.compare_and_set(
            manifest, replace(manifest, topics=replace(manifest.topics, ledger=ledger))
        )
        with pytest.raises(RolloutWaiting, match=r"canary is inconclusive \(stream/events: 0 records"):
            governed.execute(id)
