"""One broker never changes its leaders, so some answers are given here. tests/chaos has three."""

import ctypes
import gc
import os
import weakref
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from types import SimpleNamespace

import pytest
from confluent_kafka import OFFSET_INVALID, KafkaError, KafkaException, TopicPartition, cimpl

from headrace.config.settings import Environment, RegistrySettings
from headrace.kafka import clients
from headrace.kafka.admin import describe_groups
from headrace.kafka.cluster import Cluster
from headrace.kafka.group_offsets import read_group_offsets
from headrace.kafka.records import Partition

OFFSET_FETCH = 9


class MockBrokers:
    """Two of librdkafka's mock brokers. `mock("topic_create", ...)` calls `rd_kafka_mock_topic_create`."""

    def __init__(self):
        self.library = library = ctypes.CDLL(cimpl.__file__)
        library.rd_kafka_new.restype = library.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
        library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
        self.client = ctypes.c_void_p(library.rd_kafka_new(0, None, None, ctypes.c_size_t(0)))
        self._cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(self.client, 2))
        first = self("cluster_bootstraps").decode().split(",")[0]
        self.env = Environment("test", first, RegistrySettings(""))

    def __call__(self, name, *arguments):
        return getattr(self.library, f"rd_kafka_mock_{name}")(self._cluster, *arguments)


@pytest.fixture
def mock():
    yield (mock := MockBrokers())
    mock("cluster_destroy")
    mock.library.rd_kafka_destroy(mock.client)


def test_a_coordinator_that_has_moved_does_not_crash_the_process(mock):
    mock("topic_create", b"raw", 1, 1)
    errors = (ctypes.c_int * 1)(KafkaError.NOT_COORDINATOR)
    mock("push_request_errors_array", OFFSET_FETCH, ctypes.c_size_t(1), errors)
    assert Cluster(mock.env).committed("group", [Partition("raw", 0)], stable=True) == {}


def test_a_coordinator_that_connects_after_the_timeout_does_not_crash_the_process(mock):
    mock("coordinator_set", b"group", b"late", 2)
    mock("broker_set_rtt", 2, 200)
    client = clients.admin_client(mock.env)
    with pytest.raises(KafkaException, match="silent"):
        describe_groups(client, ["late"], 0.1)
    assert describe_groups(client, ["late"], 30)["late"].done()


def test_offsets_are_asked_for_again_while_leaders_change_or_are_silent(monkeypatch):
    answers = [Future() for _ in range(4)]
    answers[0].set_exception(KafkaException(KafkaError(KafkaError.FENCED_LEADER_EPOCH)))
    answers[1].set_exception(KafkaException(KafkaError(KafkaError.UNKNOWN_LEADER_EPOCH)))
    answers[2].set_result(SimpleNamespace(offset=OFFSET_INVALID))
    answers[3].set_result(SimpleNamespace(offset=7))
    admin = SimpleNamespace(list_offsets=lambda request, **_: dict.fromkeys(request, answers.pop(0)))
    monkeypatch.setattr(clients, "admin_client", lambda env, **_: admin)
    assert Cluster(None).ends([Partition("orders", 0)]) == {Partition("orders", 0): 7}


def test_stable_offsets_wait_for_the_transaction_that_holds_them(deployment):
    place = Partition(deployment.create_topic("raw", 1), 0)
    producer = clients.producer(
        deployment.env, {"transactional.id": place.topic, "transaction.timeout.ms": 60_000}
    )
    producer.init_transactions(30)
    producer.begin_transaction()
    with closing(clients.consumer(deployment.env, "group")) as member, ThreadPoolExecutor() as pool:
        producer.send_offsets_to_transaction([TopicPartition(*place, 5)], member.consumer_group_metadata())
        assert deployment.cluster.committed("group", [place]) == {}
        stable = pool.submit(deployment.cluster.committed, "group", [place], stable=True)
        assert not wait([stable], 1).done
        producer.commit_transaction()
        assert stable.result() == {place: (5, "")}


def test_clients_that_an_outage_has_replaced_are_freed_without_the_collector(monkeypatch):
    made, alive = [], weakref.WeakSet()

    class Leaderless:
        def __init__(self, env, **_):
            made.append(len(alive))
            alive.add(self)

        def list_offsets(self, request, **_):
            answer = Future()
            if len(made) < 5:
                answer.set_exception(KafkaException(KafkaError(KafkaError.LEADER_NOT_AVAILABLE)))
            else:
                answer.set_result(SimpleNamespace(offset=7))
            return dict.fromkeys(request, answer)

    monkeypatch.setattr(clients, "admin_client", Leaderless)
    monkeypatch.setattr("headrace.kafka.admin._FRESH_SECONDS", 0)
    gc.disable()
    try:
        Cluster(None).ends([Partition("orders", 0)])
    finally:
        gc.enable()
    assert made == [0, 1, 1, 1, 1]


def test_offsets_are_read_by_an_interpreter_that_prints_as_it_starts(deployment, tmp_path, monkeypatch):
    topic = deployment.create_topic("read", 1)
    with closing(clients.consumer(deployment.env, "billing")) as consumer:
        consumer.commit(offsets=[TopicPartition(topic, 0, 7)], asynchronous=False)
    (tmp_path / "sitecustomize.py").write_text("print('started', flush=True); print('buffered')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert deployment.cluster.group_offsets()[topic] == {deployment.env.prefix + "billing": {0: 7}}


def test_a_process_that_cannot_be_started_is_a_failed_request(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    with pytest.raises(KafkaException, match="No such file"):
        read_group_offsets({}, 1)
