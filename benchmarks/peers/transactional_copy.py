"""Consume and produce in transactions, with no work between.

Arguments: bootstrap servers, group, input topic, output topic.
"""

import gc
import sys

from confluent_kafka import Consumer, KafkaException, Producer

BATCH = 40_000


def copy_batch(consumer: Consumer, producer: Producer, target: str) -> None:
    if not (messages := consumer.consume(BATCH, 0.1)):
        return
    producer.begin_transaction()
    produce = producer.produce
    for message in messages:
        if message.error():
            raise KafkaException(message.error())
        produce(target, message.value(), message.key(), message.partition())
    offsets = consumer.position(consumer.assignment())
    producer.send_offsets_to_transaction(offsets, consumer.consumer_group_metadata())
    producer.commit_transaction()


def main(bootstrap: str, group: str, source: str, target: str) -> None:
    client = {"bootstrap.servers": bootstrap, "socket.nagle.disable": True}
    reading = {"auto.offset.reset": "earliest", "enable.auto.commit": False, "fetch.queue.backoff.ms": 10}
    consumer = Consumer({**client, "group.id": group, **reading})
    producer = Producer(
        {**client, "transactional.id": group, "compression.type": "lz4", "retry.backoff.ms": 10}
    )
    producer.init_transactions()
    consumer.subscribe([source])
    gc.disable()
    while True:
        copy_batch(consumer, producer, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
