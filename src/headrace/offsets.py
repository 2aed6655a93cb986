"""Putting a group's offsets into a transaction, within a bounded time."""

import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition

from headrace import kafka


def send_offsets(producer: Producer, offsets: list[TopicPartition], group: Any, patience: float) -> None:
    """After a KafkaException, the producer is of no further use.

    librdkafka ignores the call's timeout while it waits for the group's coordinator, and does not look for
    another once that broker has left the cluster. So the call is made on a thread that can be left behind.
    That thread commits nothing, and ends when one of its producer's connections next opens or closes.
    The transaction cannot be aborted meanwhile; the next producer ends it, or else its timeout.
    """
    answers: SimpleQueue[KafkaError | None] = SimpleQueue()

    def send() -> None:
        try:
            producer.send_offsets_to_transaction(offsets, group, patience)
        except KafkaException as failure:
            answers.put(failure.args[0])  # The exception's traceback would keep the producer alive.
        else:
            answers.put(None)

    threading.Thread(target=send, name="offsets", daemon=True).start()
    if error := _await(answers, producer, time.monotonic() + patience):
        raise KafkaException(error)


def _await(answers: SimpleQueue[KafkaError | None], producer: Producer, deadline: float) -> KafkaError | None:
    """The request may be queued behind records, so silence counts only once those are delivered."""
    delivering = True
    while True:
        with suppress(Empty):
            return answers.get(timeout=kafka.TIMEOUT / 2)
        if not delivering or time.monotonic() > deadline:
            silent = "a partition's leader" if delivering else "a coordinator"
            return KafkaError(KafkaError._TIMED_OUT, f"{silent} is silent")
        delivering = producer.flush(0) > 0
