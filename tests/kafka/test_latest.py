from contextlib import closing

from headrace.kafka.clients import Sender
from headrace.kafka.latest import LatestByKey, last_record, last_records
from headrace.kafka.records import Partition
from headrace.kafka.transactions import TransactionalProducer
from tests.kafka_workspace import eventually


def write(deployment, topic, *pairs):
    with Sender(deployment.env) as sender:
        for key, value in pairs:
            sender.send(topic, 0, key, value)


def values(table, max_age=0):
    return {key: message.value() for key, message in table.snapshot(max_age).items()}


def test_a_table_follows_its_topic_from_before_it_exists_until_it_is_created_again(deployment):
    table = LatestByKey(deployment.cluster, deployment.env.prefix + "table")
    assert table.get(b"a") is None
    write(deployment, topic := deployment.create_topic("table", 1), (b"a", b"1"), (b"b", b"1"), (b"a", b"2"))
    assert values(table) == {b"a": b"2", b"b": b"1"}
    write(deployment, topic, (b"b", None))
    assert values(table, max_age=3_600) == {b"a": b"2", b"b": b"1"}
    assert values(table) == {b"a": b"2", b"b": None}
    deployment.delete_topic(topic)
    write(deployment, deployment.create_topic("table", 1), (b"c", b"1"))
    assert values(table) == {b"c": b"1"}


def test_a_table_skips_deleted_records_and_those_that_it_does_not_accept(deployment):
    write(
        deployment,
        topic := deployment.create_topic("table", 1),
        (b"old", b"1"),
        (b"a", b"1"),
        (b"a", b"junk"),
    )
    deployment.cluster.trim({Partition(topic, 0): 1})
    assert values(LatestByKey(deployment.cluster, topic, accept=lambda one: one.value().isdigit())) == {
        b"a": b"1"
    }


def test_a_reader_that_does_not_wait_sees_a_transaction_once_it_commits(deployment):
    write(deployment, topic := deployment.create_topic("table", 2), (b"a", b"1"))
    table, first = LatestByKey(deployment.cluster, topic, wait=False), Partition(topic, 0)
    with closing(TransactionalProducer(deployment.env, "writer", first_topic=topic)) as producer:
        producer.begin()
        producer.write(topic, [(b"2", b"a", 0, 0, [])])
        producer.flush(topic)
        assert values(table) == {b"a": b"1"}
        assert (
            last_record(deployment.cluster, deployment.cluster.topic_spans(topic), wait=False)[first].value()
            == b"1"
        )
        producer.commit()
    eventually(lambda: values(table) == {b"a": b"2"})
    found = last_records(deployment.cluster, deployment.cluster.topic_spans(topic), 5, wait=True)
    assert {p.number: [one.value() for one in last] for p, last in found.items()} == {0: [b"1", b"2"], 1: []}
