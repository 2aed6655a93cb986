"""confluent-kafka's producer, with a flush, a queue and errors that can be relied on."""

import math
import time
from typing import Any

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException

#: librdkafka's defaults.
_LARGEST_BYTES, _QUEUE_KBYTES = 1_000_000, 1_048_576
#: The client makes a wait of under 0.2 s in one call to librdkafka, which a fatal error ends.
_STEP_SECONDS = 0.1


class Producer(confluent_kafka.Producer):
    def __init__(self, settings: dict[str, Any]) -> None:
        """The queue holds at least one record of the largest size, so a wait for room in it always ends."""
        least = math.ceil(int(settings.get("message.max.bytes", _LARGEST_BYTES)) / 1024)
        wanted = int(settings.get("queue.buffering.max.kbytes", _QUEUE_KBYTES))
        super().__init__({**settings, "queue.buffering.max.kbytes": max(least, wanted)})

    def flush(self, timeout: float = -1) -> int:
        """Raises KafkaException for a fatal error, and only after the delivery reports that follow it.

        In a longer wait the client would run those callbacks with its exception already set. They would be
        cut short, and the call would raise SystemError.
        """
        deadline = time.monotonic() + (timeout if timeout >= 0 else math.inf)
        try:
            return self._flush_until(deadline)
        except KafkaException:
            self._flush_until(deadline)
            raise

    def cause_of(self, error: KafkaError) -> KafkaError:
        """What has failed the transaction, where `error` says only that something has."""
        if error.code() in (KafkaError._STATE, KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT):
            try:
                self.begin_transaction()  # It fails at once, with the cause.
            except KafkaException as failure:
                error = failure.args[0]
        return error

    def _flush_until(self, deadline: float) -> int:
        while True:
            queued = super().flush(max(0, min(deadline - time.monotonic(), _STEP_SECONDS)))
            if not queued or time.monotonic() >= deadline:
                return queued
