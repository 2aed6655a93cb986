"""Sending records outside a transaction, such that none is lost unnoticed."""

from types import TracebackType
from typing import Any, Self

from confluent_kafka import KafkaError, KafkaException, Message

from headrace import kafka
from headrace.errors import Unreachable
from headrace.settings import Environment


class Sender:
    """A context that ends once all that was sent has been stored. Raises Unreachable otherwise."""

    def __init__(self, env: Environment, settings: dict[str, Any] | None = None) -> None:
        self._failures: list[str] = []
        failures = self._failures

        def note(error: KafkaError | None, message: Message) -> None:
            if error and not failures:
                failures.append(f"{message.topic()} did not take a record: {error.str()}")

        self._producer = kafka.producer(
            env,
            {
                "message.timeout.ms": 30_000,
                "queue.buffering.max.kbytes": 32_768,
                "delivery.report.only.error": True,
                "on_delivery": note,
                **(settings or {}),
            },
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if kind:
            self._producer.purge()
        self._producer.flush()
        if not kind:
            self._raise_failure()

    def send(
        self, topic: str, partition: int, key: bytes | None, value: bytes | None, headers: Any = None
    ) -> None:
        """Blocks while the queue is full."""
        while True:
            self._raise_failure()
            try:
                self._producer.produce(topic, value, key, partition, headers=headers)
                self._producer.poll(0)
                return
            except BufferError:
                self._producer.poll(0.1)
            except KafkaException as error:
                raise Unreachable(f"{topic} did not take a record: {error.args[0].str()}") from None

    def _raise_failure(self) -> None:
        if self._failures:
            raise Unreachable(self._failures[0])
