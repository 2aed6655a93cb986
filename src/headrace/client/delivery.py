"""What a Producer sends in the background: its records, and its counts of rejected records."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from headrace.catalog.partitioner import KeyAndPartition
from headrace.catalog.rejections import report_rejections
from headrace.core.errors import HeadraceError, Unreachable
from headrace.kafka import clients
from headrace.kafka.cluster import Cluster
from headrace.kafka.headers import Headers

log = logging.getLogger(__name__)

_REPORT_SECONDS = 5.0


class Undelivered(Unreachable):
    """Kafka did not confirm `records`. Send them again: with a primary key, a repeat does no harm."""

    def __init__(self, message: str, records: list[Mapping[str, Any]]) -> None:
        super().__init__(message)
        self.records = records


class DeliveryQueue:
    """A Kafka producer that hands back the application's records whose delivery failed."""

    def __init__(self, cluster: Cluster, topic: str, limit: int) -> None:
        self._topic = topic
        self._failures: deque[tuple[Mapping[str, Any], str]] = deque()
        sizes = {"message.max.bytes": limit, "batch.size": min(1_000_000, limit // 2)}
        self._connect = partial(clients.producer, cluster.env, sizes)
        self._producer = self._connect()
        #: Why the last producer was replaced. Its records' own reports say only that they were purged.
        self._fatal = ""

    def put(self, record: Mapping[str, Any], place: KeyAndPartition, value: bytes, headers: Headers) -> None:
        """Blocks while the queue is full. A failure is kept for `raise_failures`."""
        on_delivery, sent = partial(self._on_delivery, record), list[Any](headers)
        while True:
            try:
                self._producer.produce(self._topic, value, *place, on_delivery=on_delivery, headers=sent)
                return
            except BufferError:
                self._serve(lambda producer: producer.poll(0.1))
            except KafkaException as error:
                return on_delivery(error.args[0], None)

    def raise_failures(self) -> None:
        """Each failure is raised once."""
        self._serve(lambda producer: producer.poll(0))
        if failures := [self._failures.popleft() for _ in range(len(self._failures))]:
            reason, self._fatal = self._fatal or failures[0][1], ""
            message = f"{self._topic} did not confirm {len(failures):,} records: {reason}"
            raise Undelivered(message, [record for record, _ in failures])

    def flush(self) -> None:
        self._serve(lambda producer: producer.flush())
        self.raise_failures()

    def _serve(self, call: Callable[[Producer], int]) -> None:
        """Serves delivery reports. A fatal error fails all that is queued, and replaces the producer."""
        producer = self._producer
        try:
            call(producer)
        except KafkaException as failure:
            self._fatal = failure.args[0].str()
            producer.flush()
            self._producer = self._connect()

    def _on_delivery(self, record: Mapping[str, Any], error: KafkaError | None, _: Message | None) -> None:
        if error:
            self._failures.append((record, error.str()))


class RejectionReporter:
    """Reports from a thread of its own, so that a rejection waits for no service."""

    def __init__(self, cluster: Cluster, stream: str, producer: str) -> None:
        self._send = partial(report_rejections, cluster, stream, producer)
        self._counts: Counter[str] = Counter()
        self._counting, self._reporting = threading.Lock(), threading.Lock()
        self._timer: threading.Timer | None = None

    def add(self, counts: Counter[str]) -> None:
        with self._counting:
            self._counts += counts
            if self._timer is None:
                self._timer = threading.Timer(_REPORT_SECONDS, self.report)
                self._timer.daemon = True
                self._timer.start()

    def report(self) -> None:
        """Counts that cannot be reported are kept for the next time."""
        with self._reporting:
            with self._counting:
                counts, timer, self._counts, self._timer = self._counts, self._timer, Counter(), None
            if timer:
                timer.cancel()
            try:
                if counts:
                    self._send(counts)
            except HeadraceError as error:
                log.warning("cannot report rejected records now: %s", error)
                with self._counting:
                    self._counts += counts
