from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import Mock

import pytest
from confluent_kafka import KafkaError, KafkaException

from headrace.config.settings import Environment, RegistrySettings
from headrace.core.errors import Blocked, Unreachable
from headrace.core.retry import RetryPolicy
from headrace.governance.chain import MAX_EVENT_BYTES
from headrace.kafka import clients, transactions
from headrace.kafka.latest import LatestByKey
from headrace.kafka.transactions import (
    AUDIT_MESSAGE_BYTES,
    ProducerFixNeeded,
    ProducerRestartNeeded,
    TransactionalProducer,
    read_modify_write,
)


@pytest.mark.parametrize(("settings", "seconds"), [({}, 30), ({"transaction.timeout.ms": 8_000}, 8)])
def test_a_commit_is_awaited_for_as_long_as_its_transaction_may_live(monkeypatch, settings, seconds):
    """`make chaos` drops real replies."""
    monkeypatch.setattr(clients, "producer", Mock())
    TransactionalProducer(
        Environment("test", "", RegistrySettings(""), producer=settings), "w", 1_000, 1_000
    ).commit()
    clients.producer().commit_transaction.assert_called_once_with(seconds)


def test_a_caller_may_wait_less_for_a_commit(monkeypatch):
    monkeypatch.setattr(clients, "producer", Mock())
    TransactionalProducer(Environment("test", "", RegistrySettings("")), "w").commit(10)
    clients.producer().commit_transaction.assert_called_once_with(10)


@pytest.mark.parametrize(
    ("code", "attempts", "advice"),
    [(KafkaError.TOPIC_AUTHORIZATION_FAILED, 1, "headrace acls"), (KafkaError._FENCED, 2, "cannot write")],
)
def test_a_write_is_tried_again_unless_an_acl_forbids_it(monkeypatch, code, attempts, advice):
    monkeypatch.setattr(transactions, "RetryPolicy", lambda *_, **__: RetryPolicy(0, max_attempts=2))
    monkeypatch.setattr(clients, "producer", Mock())
    client = clients.producer()
    client.cause_of.side_effect = lambda error: error
    client.commit_transaction.side_effect = KafkaException(KafkaError(code))
    with pytest.raises(Unreachable, match=advice):
        read_modify_write(Environment("test", "", RegistrySettings("")), "names", None, lambda: b"name")
    assert client.abort_transaction.call_count == client.commit_transaction.call_count == attempts


def test_a_fenced_producer_needs_a_restart_and_its_records_are_aborted(deployment):
    topic = deployment.create_topic("rows", 1)
    with closing(TransactionalProducer(deployment.env, "writer", first_topic=topic)) as fenced:
        fenced.begin()
        fenced.write(topic, [(b"aborted", None, 0, 0, [])])
        fenced.flush(topic)
        TransactionalProducer(deployment.env, "writer", first_topic=topic).close()
        with pytest.raises(ProducerRestartNeeded, match="cannot commit") as raised:
            fenced.commit()
    assert not isinstance(raised.value, Blocked)
    assert deployment.read_topic(topic) == []


def test_a_record_that_is_too_large_needs_a_person(deployment):
    topic = deployment.create_topic("rows", 1)
    with closing(TransactionalProducer(deployment.env, "writer", 2_000, first_topic=topic)) as producer:
        producer.begin()
        with pytest.raises(ProducerFixNeeded, match="refuses a record"):
            producer.write(topic, [(bytes(3_000), None, 0, 0, [])])


def test_writers_that_fence_each_other_lose_no_update(deployment):
    table = LatestByKey(deployment.cluster, topic := deployment.create_topic("names", 1))

    def names():
        return set(found.value().split()) if (found := table.get(b"names")) else set()

    def add(name):
        read_modify_write(
            deployment.env,
            topic,
            b"names",
            lambda: None if name in (now := names()) else b" ".join({*now, name}),
        )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, wanted := [b"%d" % number for number in range(8)]))
    assert names() == set(wanted)


def test_the_largest_audit_event_fits_a_write():
    assert MAX_EVENT_BYTES + 2**16 == AUDIT_MESSAGE_BYTES
