"""A stream whose mask is narrower than its files now ask for."""

import re

import pytest
from confluent_kafka import murmur2

from headrace.catalog.catalog import Catalog
from headrace.client import Producer
from headrace.contracts.odcs import personal
from headrace.core.errors import NEEDS_A_PERSON, Blocked, ConfigError
from headrace.ops.publish.publisher import publish
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.trace import trace
from headrace.pipelines.gate.processor import AppliedVersions
from tests.events import event
from tests.governance.deployment import GovernedDeployment
from tests.kafka_workspace import eventually


def outcomes(deployment, key):
    found = trace(Quarantine(deployment.workspace, Catalog(deployment.cluster), "events"), key)
    return [one["outcome"] for one in found["records"]]


def test_a_worker_asks_for_the_home_and_goes_on_with_the_answer_and_its_memory(deployment):
    deployment.stream()
    records = [event(number, account=f"customer-{number % 3}") for number in range(12)]
    with deployment.running(only=["gate"]):
        deployment.send(records, key=lambda record: record["account"])
        eventually(lambda: deployment.outcome_counts() == (12, 12, 0, 0))
        deployment.send(records)
        eventually(lambda: deployment.outcome_counts() == (24, 12, 0, 12))
        assert outcomes(deployment, b"customer-1") == ["accepted"] * 4 + ["duplicate"] * 4
        with pytest.raises(ConfigError, match="fixed the home as the Kafka key"):
            deployment.stream("home: primaryKey")

        deployment.send([*records, event(12), event(12)], partition=0, key=lambda _: b"stray")
        waiting = eventually(lambda: str(deployment.status()["waiting"] or ""))
        assert NEEDS_A_PERSON in waiting and "`home: primaryKey`" in waiting
        assert deployment.outcome_counts() == (24, 12, 0, 12)
        assert deployment.apply()["events"].changes == ["set the home to id"]
        eventually(lambda: deployment.outcome_counts() == (38, 13, 0, 25))
    assert deployment.accepted_ids() == sorted(map(str, range(13)))
    assert outcomes(deployment, b"3") == ["accepted", "duplicate", "duplicate"]
    with pytest.raises(ConfigError, match="fixed the home as id"):
        deployment.stream("home: key")


def test_clients_send_a_record_straight_to_the_home_that_the_pipeline_says(deployment):
    deployment.stream("home: note", account="partitioned: true")
    (deployment.root / "rows.csv").write_text("id,amount,account,note\n1,1,a,first\n")
    publish(deployment.workspace.stream("events"), deployment.catalog, deployment.root / "rows.csv")
    with Producer("events", name="shop", workspace=deployment.root, env="test") as producer:
        producer.send(event(2, account="a", note="second"), key="own")
    assert sorted((one.key(), one.partition()) for one in deployment.read("raw")) == [
        (b"first", murmur2(b"first", 4)),
        (b"own", murmur2(b"second", 4)),
    ]


MAIL = "ada@planted.example"


@pytest.fixture
def narrow(deployment, monkeypatch, request):
    """Applied while `gdpr` was no privacy tag, with one record in the masked topic."""
    monkeypatch.setenv("HEADRACE_MASK_KEY", "0123456789abcdef")
    with monkeypatch.context() as before:
        before.setattr(personal, "_PRIVACY_TERM", re.compile("pii"))
        deployment.stream(
            "partitions: 1\nmasked: true", account="tags: [pii]", id="tags: [gdpr]", note="tags: [gdpr]"
        )
        deployment.send([event(1)], partition=0)
        deployment.drain(only=["gate"])
        if getattr(request, "param", None) == "governed":
            GovernedDeployment(deployment)
        return AppliedVersions(deployment.workspace.stream("events"), deployment.catalog)


def masked_after_sending(deployment):
    deployment.send([event(MAIL, note=MAIL)], partition=0)
    deployment.drain(only=["gate"])
    return [one.value() for one in deployment.read_topic(deployment.catalog.get("events").masked.topic)]


def test_no_worker_validates_with_the_narrower_mask(deployment, narrow):
    with pytest.raises(ConfigError, match="what it masks has changed; run `headrace apply`"):
        deployment.drain(only=["gate"])
    applied = deployment.apply()["events"]
    assert applied.personal == ["account", "id", "note"]
    assert any("may show id, note" in note for note in applied.notes)
    with pytest.raises(Blocked, match="restart this worker"):
        narrow.require_current()
    _, masked = masked_after_sending(deployment)
    assert MAIL.encode() not in masked


@pytest.mark.parametrize("narrow", ["governed"], indirect=True)
def test_a_governed_apply_widens_the_mask_and_keeps_unread_raw_records(deployment, narrow):
    raw = deployment.topic("raw")
    deployment.cluster.configure(raw, {"retention.ms": None})
    eventually(lambda: deployment.cluster.config(raw)["retention.ms"] != "-1")
    changes = deployment.apply()["events"].changes
    assert changes[-2:] == [
        f"mask id, note in {deployment.env.prefix}events.masked",
        f"keep the records of {raw} until they have been read",
    ]
    _, masked = masked_after_sending(deployment)
    assert MAIL.encode() not in masked
    assert deployment.apply()["events"].changes == []
