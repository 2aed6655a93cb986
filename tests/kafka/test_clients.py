import pytest
from confluent_kafka import KafkaError, KafkaException

from headrace.client.producer import DeliveryQueue, Undelivered
from headrace.kafka import clients


def fenced(env, topic):
    """A producer in a transaction, whose next record meets a fatal error."""
    first, second = (clients.producer(env, {"transactional.id": topic}) for _ in range(2))
    for producer in first, second:
        producer.list_topics(topic)
        producer.init_transactions(30)
        producer.begin_transaction()
        producer.produce(topic, b"", partition=0)
        producer.flush()
    second.abort_transaction()
    return first


def test_a_flush_that_meets_a_fatal_error_raises_that_and_loses_no_report(deployment):
    producer, errors = fenced(deployment.env, topic := deployment.create_topic("rows", 1)), []
    for _ in range(3):
        producer.produce(topic, b"row", on_delivery=lambda error, _: errors.append(error))
    with pytest.raises(KafkaException) as raised:
        producer.flush()
    assert raised.value.args[0].code() == KafkaError._FENCED
    assert len(errors) == 3 and all(errors)


def test_after_a_fatal_error_the_client_gives_the_records_back_and_can_send_them_again(deployment):
    outbox = DeliveryQueue(deployment.cluster, topic := deployment.create_topic("rows", 1), 1_000_000)
    outbox._producer = fenced(deployment.env, topic)
    outbox.put({"id": 1}, (None, 0), b"row", [])
    with pytest.raises(Undelivered, match=r"epoch|fenced") as raised:
        outbox.flush()
    assert raised.value.records == [{"id": 1}]
    outbox.put({"id": 1}, (None, 0), b"row", [])
    outbox.flush()
    assert [message.value() for message in deployment.read_topic(topic)] == [b"row"]
