"""Sending the orders at an even pace, and noting what became of each send."""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Iterable
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from chaos.checker.history import FAILED, SEND, SUCCEEDED, UNKNOWN
from chaos.orders import Send
from chaos.waiting import pause

_BURST_SECONDS = 0.25
#: Shorter than the cluster takes to replace a killed leader, so that some sends end as unknown.
_PATIENCE = 4
#: One send in so many is too big for the topic, and so fails for certain.
_OVERSIZE_EVERY = 10_000


class Sender:
    """It gives a slow producer up whole. After a timeout of its own, librdkafka takes a new epoch and sends
    again what was under way, so that the raw topic would hold acknowledged records twice.
    """

    def __init__(self, bootstrap: str) -> None:
        #: By the number in each record's header.
        self.notes = bytearray()
        self.succeeded = 0
        self._bootstrap = bootstrap
        #: When each burst was sent, and its numbers, until it is acknowledged.
        self._bursts: deque[tuple[float, int, int]] = deque()

    def send(self, sends: Iterable[Send], rate: float, enough: threading.Event) -> None:
        pending, began, burst = iter(sends), time.monotonic(), max(1, int(rate * _BURST_SECONDS))
        while not enough.is_set():
            producer = self._producer()
            self._bursts.clear()
            try:
                while not enough.is_set() and not self._is_overdue(producer):
                    self._burst(producer, itertools.islice(pending, burst))
                    pause(began + len(self.notes) / rate - time.monotonic())
                producer.flush(_PATIENCE if enough.is_set() else 0)
            finally:
                producer.purge(blocking=False)

    def _producer(self) -> Producer:
        return Producer(
            {
                "bootstrap.servers": self._bootstrap,
                "enable.idempotence": True,
                "partitioner": "murmur2_random",
                "compression.type": "lz4",
                "linger.ms": 50,
                "message.timeout.ms": 0,
                "reconnect.backoff.max.ms": 1_000,
                "logger": logging.getLogger("headrace.librdkafka"),
            }
        )

    def _is_overdue(self, producer: Producer) -> bool:
        producer.poll(0)
        while self._bursts and self.notes.find(UNKNOWN, *self._bursts[0][1:]) < 0:
            self._bursts.popleft()
        return bool(self._bursts) and time.monotonic() - self._bursts[0][0] > _PATIENCE

    def _burst(self, producer: Producer, sends: Iterable[Send]) -> None:
        first = len(self.notes)
        for number, (value, key, partition) in enumerate(sends, first):
            self.notes.append(UNKNOWN)
            value = bytes(2**21) if number % _OVERSIZE_EVERY == _OVERSIZE_EVERY - 1 else value
            delivered, headers = partial(self._delivered, number), [(SEND, b"%d" % number)]
            try:
                producer.produce("orders.raw", value, key, partition, on_delivery=delivered, headers=headers)
            except (KafkaException, BufferError):
                self.notes[number] = FAILED
        self._bursts.append((time.monotonic(), first, len(self.notes)))

    def _delivered(self, number: int, error: KafkaError | None, message: Message) -> None:
        if error is None:
            self.notes[number] = SUCCEEDED
            self.succeeded += 1
