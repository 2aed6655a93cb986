from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Self

from confluent_kafka import KafkaError, KafkaException, Message

from headrace.config.settings import Environment
from headrace.kafka import clients
from headrace.kafka.errors import translate_error


class Sender:
    """Sends records outside a transaction, such that none is lost unnoticed.

    A context manager, whose exit blocks until all that was sent is stored, or raises Unreachable.
    """

    def __init__(self, env: Environment, settings: dict[str, Any] | None = None) -> None:
        self._failures: list[tuple[str, KafkaError]] = []
        failures = self._failures

        def on_delivery(error: KafkaError | None, message: Message) -> None:
            if error and not failures:
                failures.append((f"{message.topic()} did not take a record", error))

        self._producer = clients.producer(
            env,
            {
                "message.timeout.ms": 30_000,
                "queue.buffering.max.kbytes": 32_768,
                "delivery.report.only.error": True,
                "on_delivery": on_delivery,
                **(settings or {}),
            },
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind:
            with suppress(KafkaException):
                self._producer.purge()
                self._producer.flush()
        else:
            self._serve(self._producer.flush, -1)

    def send(
        self, topic: str, partition: int, key: bytes | None, value: bytes | None, headers: Any = None
    ) -> None:
        """Blocks while the queue is full."""
        while True:
            try:
                self._producer.produce(topic, value, key, partition, headers=headers)
                return self._serve(self._producer.poll, 0)
            except BufferError:
                self._serve(self._producer.poll, 0.1)
            except KafkaException as error:
                raise translate_error(f"{topic} did not take a record", error.args[0]) from None

    def send_all(self, topic: str, records: Iterable[tuple[int, bytes | None, bytes | None, Any]]) -> None:
        """Each is a partition, key, value and headers. It checks for failures once, so keep a call short."""
        produce: Any = self._producer.produce
        for partition, key, value, headers in records:
            try:
                produce(topic, value, key, partition, headers=headers)
            except (BufferError, KafkaException):
                self.send(topic, partition, key, value, headers)
        self._serve(self._producer.poll, 0)

    def _serve(self, wait: Callable[[float], int], seconds: float) -> None:
        """Serves delivery reports, and raises the first failure."""
        try:
            wait(seconds)
        except KafkaException as fatal:
            raise translate_error("Kafka did not take a record", fatal.args[0]) from None
        if self._failures:
            raise translate_error(*self._failures[0])
