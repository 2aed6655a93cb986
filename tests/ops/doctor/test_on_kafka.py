import json
import socket
from dataclasses import replace

import pytest
from click.testing import CliRunner

from headrace import cluster, kafka
from headrace.cli.main import main
from headrace.clock import now_ms
from headrace.cluster import Cluster
from headrace.ops.doctor import clocks, reach
from headrace.ops.doctor.examination import examine
from headrace.ops.doctor.findings import exit_status
from headrace.settings import RegistrySettings
from tests.events import event, write_stream
from tests.pipelines.join.table import write_join
from tests.site import eventually


@pytest.fixture
def doctor(site, monkeypatch):
    monkeypatch.chdir(site.root)

    def doctor(status=0):
        result = CliRunner().invoke(main, ["doctor", "--env", "test", "--json"], catch_exceptions=False)
        assert result.exit_code == status, result.output
        findings = json.loads(result.stdout.replace(site.env.prefix, ""))["findings"]
        assert all(one["fix"] for one in findings if one["level"] != "ok")
        return findings

    return doctor


@pytest.fixture
def deaf():
    """An address of ours at which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def said(findings, level):
    return "\n".join(one["message"] for one in findings if one["level"] == level)


def test_doctor_changes_nothing_and_finds_what_would_lose_data(site, doctor, monkeypatch):
    write_stream(site.root, pipeline="partitions: 1")
    assert "events has not been applied" in said(doctor(status=1), "error")
    assert not [name for name in site.admin.list_topics().topics if name.startswith(site.env.prefix)]
    site.apply()
    site.send([event(1)], partition=0)
    site.drain()
    holder = kafka.producer(site.env, {"transactional.id": f"{site.env.prefix}headrace.monitor.events"})
    holder.init_transactions(30)
    holder.begin_transaction()
    holder.produce(site.topic("raw"), b"")
    assert {one["check"]: one["level"] for one in doctor()} == {
        **dict.fromkeys(
            ["registry", "redis", "kafka", "rights", "transactions", "applied", "topics", "clocks"], "ok"
        ),
        "replication": "warning",
    }
    holder.commit_transaction(30)  # It has not been fenced.

    site.cluster.configure(site.topic("journal"), {"retention.ms": "604800000"})
    site.cluster.configure(site.topic("inbox"), {"cleanup.policy": "compact", "max.message.bytes": "200000"})
    site.cluster.configure(site.catalog.topic, {"cleanup.policy": "compact,delete"})
    site.delete_topic(site.topic("open"))
    site.delete_topic(site.topic("quarantine"))
    site.create_topic("events.quarantine", 1)
    eventually(lambda: site.cluster.config(site.catalog.topic)["cleanup.policy"] != "compact")
    monkeypatch.setattr(clocks, "now_ms", lambda: now_ms() - 600_000)
    findings = doctor(status=1)
    for fault in (
        "events.journal has retention.ms=604800000, which can lose state",
        "events.inbox has cleanup.policy=compact",
        "events.inbox has max.message.bytes=200000",
        "headrace.catalog has cleanup.policy=compact,delete",
        "events.open is missing",
        "events.quarantine was deleted and made again",
    ):
        assert fault in said(findings, "error")
    assert "the clock of Redis is 600 s ahead of this machine" in said(findings, "warning")
    assert "the clock of Kafka is" in said(findings, "warning")
    assert any(one["fix"].endswith("events.journal --add-config retention.ms=-1") for one in findings)


def test_each_service_that_is_out_of_reach_is_named_with_no_password(site, deaf, monkeypatch):
    monkeypatch.setattr(kafka, "TIMEOUT", 1.0)
    write_stream(site.root, pipeline="rateLimits: [{per: stream, limit: 5, window: 1s}]")
    lost = replace(
        site.env, bootstrap=deaf, registry=RegistrySettings(f"http://{deaf}"), redis=f"redis://:s3cret@{deaf}"
    )
    findings = examine(site.workspace, Cluster(lost))
    assert {one.check: one.level for one in findings} == dict.fromkeys(
        ["kafka", "registry", "redis"], "unreachable"
    )
    assert exit_status(findings) == 3 and "s3cret" not in str(findings)
    (astray,) = reach.check_brokers(site.env, {1: site.env.bootstrap, 2: deaf})
    assert astray.message.startswith(f"broker 2 advertises {deaf}") and "advertised.listeners" in astray.fix


def test_settings_that_would_stop_a_worker_are_errors(site):
    write_stream(site.root, pipeline="rateLimits: [{per: stream, limit: 5, window: 1s}]")
    env = replace(site.env, redis=None, producer={"transaction.timeout.ms": 3_600_000})
    errors = {one.check: one.message for one in examine(site.workspace, Cluster(env)) if one.level == "error"}
    assert errors["redis"] == "events cannot run without Redis"
    assert "the brokers grant 900,000 at most" in errors["transactions"]


def test_every_topic_is_first_asked_for_with_three_replicas_and_two_in_sync(site, monkeypatch):
    asked, new_topic = {}, cluster.NewTopic

    def noting(name, size, replicas, config):
        asked.setdefault(name, []).append((replicas, config.get("min.insync.replicas")))
        return new_topic(name, size, replicas, config=config)

    monkeypatch.setattr(cluster, "NewTopic", noting)
    write_join(site.root, partitions=1)
    site.stream("partitions: 1\nmasked: true", note="tags: [pii]")
    made = [name for name in site.admin.list_topics().topics if name.startswith(site.env.prefix)]
    assert len(made) > 30
    assert asked == {name: [(3, "2"), (2, None), (1, None)] for name in made}
