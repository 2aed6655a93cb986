"""Clients that outlive a broker, on the campaign's three."""

import struct
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import pytest
from confluent_kafka import KafkaError, TopicPartition

from chaos import proxy
from chaos.services import BROKERS, Services
from chaos.waiting import expect
from headrace.config.settings import Environment, RegistrySettings
from headrace.connectors.runtime.cursor_store import (
    CURSOR_TOPIC_CONFIG,
    ConnectorState,
    CursorStore,
    CursorWriter,
)
from headrace.core.errors import Unreachable
from headrace.kafka import clients
from headrace.kafka.cluster import Cluster
from headrace.kafka.transactions import TransactionalProducer

pytestmark = pytest.mark.broker

OFFSET_FETCH = struct.pack(">h", 9)


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    services = Services(tmp_path_factory.mktemp("brokers"))
    with services.running():
        yield services


@pytest.fixture
def cluster(services):
    return Cluster(Environment("failover", services.direct, RegistrySettings(services.registry)))


@contextmanager
def without(services, id):
    name = next(name for name in BROKERS if BROKERS[name] == id)
    services.stop(name, kill=False)
    try:
        expect("the others to drop it", 60, lambda: services.live_brokers() == set(BROKERS.values()) - {id})
        yield
    finally:
        services.start(name)


def coordinator(cluster, group):
    return cluster.ask(lambda admin: admin.describe_consumer_groups([group])[group].result()).coordinator.id


class Gate:
    def __init__(self, cluster, topic):
        self.group, self._topic = "gate", topic.name
        with closing(clients.consumer(cluster.env, self.group)) as consumer:
            self._proof = consumer.consumer_group_metadata()
        self.writer = TransactionalProducer(cluster.env, self.group, 1_000_000, 1_000_000)
        self.producer = self.writer

    def commit(self, value):
        self.writer.begin()
        self.writer.write(self._topic, [(value, None, 0, 0, [])])
        self.writer.send_offsets([TopicPartition(self._topic, 0, 1)], self._proof)
        self.writer.commit()


class Connector:
    def __init__(self, cluster, topic):
        store = CursorStore(cluster, "feed")
        cluster.ensure([(store.partition.topic, 1, CURSOR_TOPIC_CONFIG)])
        self.group, self._saved = store.group, ConnectorState(topic_id=topic.id)
        self.writer = CursorWriter(store, topic)
        self.producer = self.writer._producer

    def commit(self, value):
        self.writer.commit(self._saved, [(value, None, 0, 0, [])])


def with_new_writers(kind, cluster, topic, value):
    """As a worker does it. A commit that has failed may have taken effect."""
    for _ in range(10):
        with suppress(Unreachable):
            one = kind(cluster, topic)
            if value not in values_of(cluster, topic):
                one.commit(value)
            return one
    pytest.fail(f"no writer could commit {value}")


def values_of(cluster, topic):
    return [one.value() for one in cluster.read(cluster.spans(topic.partitions))]


@pytest.mark.parametrize("kind", [Gate, Connector])
def test_a_commit_does_not_wait_for_a_coordinator_that_has_left(services, cluster, kind):
    (topic,) = cluster.ensure([(kind.__name__, 1, {})]).values()
    first = with_new_writers(kind, cluster, topic, b"before")

    def commit():
        with suppress(Unreachable), closing(first.writer):
            first.commit(b"meanwhile")

    with without(services, coordinator(cluster, first.group)):
        first.producer._producer.list_topics(topic.name, 30)  # It learns that the broker has left.
        time.sleep(1)  # A connection that opens would wake the request.
        (committing := threading.Thread(target=commit, daemon=True)).start()
        committing.join(90)
        assert not committing.is_alive()
        with_new_writers(kind, cluster, topic, b"after")
    assert values_of(cluster, topic) in ([b"before", b"after"], [b"before", b"meanwhile", b"after"])


def test_leaders_are_found_after_a_broker_has_left_and_after_it_has_returned(services, cluster):
    (topic,) = cluster.ensure([("questions", 3, {})]).values()
    zeros = dict.fromkeys(topic.partitions, 0)
    during, after, trimming = (Cluster(cluster.env) for _ in range(3))
    assert [one.ends(topic.partitions) for one in (during, after, trimming)] == [zeros] * 3
    with without(services, 1):
        assert during.ends(topic.partitions) == zeros
        trimming.trim(zeros)
    assert after.ends(topic.partitions) == zeros


@pytest.mark.parametrize("error", [KafkaError.NOT_COORDINATOR, KafkaError.COORDINATOR_LOAD_IN_PROGRESS])
def test_a_group_whose_coordinator_moves_is_not_left_out_and_crashes_nothing(
    services, cluster, monkeypatch, error
):
    (topic,) = cluster.ensure([("read", 1, {})]).values()
    with closing(clients.consumer(cluster.env, "billing")) as consumer:
        consumer.commit(offsets=[TopicPartition(topic.name, 0, 7)], asynchronous=False)
    refusals, asked = [error], set()
    request, reply = proxy._Client._request, proxy._Client._reply

    def note(client, frame):
        if frame[4:6] == OFFSET_FETCH and b"billing" in frame:
            asked.add((client, frame[8:12]))
        request(client, frame)

    def refuse(client, frame):
        if refusals and (client, frame[4:8]) in asked:  # It ends with the error, and two counts of tags.
            frame = frame[:-4] + struct.pack(">h", refusals.pop()) + frame[-2:]
        reply(client, frame)

    monkeypatch.setattr(proxy._Client, "_request", note)
    monkeypatch.setattr(proxy._Client, "_reply", refuse)
    offsets = Cluster(replace(cluster.env, bootstrap=services.proxied)).group_offsets()
    assert offsets[topic.name] == {"billing": {0: 7}} and not refusals
