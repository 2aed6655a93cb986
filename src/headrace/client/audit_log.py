"""The audit topic as a log: following it, and appending by compare-and-set."""

import threading
import time
from collections.abc import Iterator
from dataclasses import replace

from confluent_kafka import TIMESTAMP_LOG_APPEND_TIME

from headrace.client.audit_memory import Memory, Snapshot
from headrace.client.turns import PATIENCE, write_in_turn
from headrace.clock import now_ms
from headrace.cluster import Cluster
from headrace.errors import ConfigError, Refused, Unreachable
from headrace.governance.book import Book
from headrace.governance.chain import Head, Record, Request, link
from headrace.governance.events import Body
from headrace.governance.fold import Reading, admit, fold
from headrace.governance.requests import signed
from headrace.governance.signatures import Signer
from headrace.scans import Partition, offset_of

CONFIG = {
    "cleanup.policy": "delete",
    "retention.ms": "-1",
    "retention.bytes": "-1",
    "message.timestamp.type": "LogAppendTime",
}

#: A writer's own timestamp can be any number, and this is the last that has a date.
_LAST_MS = 253_402_300_799_999


class AuditLog:
    """Threads may share it, if they hold `lock` while they look into the book."""

    def __init__(self, cluster: Cluster, *, founding: str | None = None) -> None:
        """`founding` is the digest of a first policy that is about to be appended."""
        self.cluster, self._founding = cluster, founding
        self.env = replace(cluster.env, pin=founding) if founding else cluster.env
        self.topic = f"{self.env.prefix}headrace.audit"
        self.lock = threading.RLock()
        self.memory = Memory(self.env)
        self._partition = Partition(self.topic, 0)
        self._read: Snapshot | None = None

    def book(self) -> Book:
        """Reads what is new. Raises if the log lacks the pinned policy, or what was seen before."""
        with self.lock:
            # In this order, since another process may read further and write both meanwhile.
            seen, read = self.memory.head(), self._read or self.memory.snapshot()
            topic_id, span = self._extent()
            if not read or (read.topic_id, read.start) != (topic_id, span.start) or read.offset > span.stop:
                read = Snapshot(topic_id, span.start, span.start, Book())
            self._read, offset = read, read.offset
            for record in self._records(range(read.offset, span.stop)):
                fold(read.book, record, self.env.pin)
                read.offset = record.offset + 1
            read.offset = max(read.offset, span.stop)
            self._require_trust(read.book, seen)
            if read.offset > offset:
                self.memory.keep(read)
            return read.book

    def readings(self, book: Book | None = None) -> Iterator[Reading]:
        """Every record from the first, verified afresh into `book`."""
        book = Book() if book is None else book
        return (fold(book, record, self.env.pin) for record in self._records(self._extent()[1]))

    def governed(self) -> Book:
        book = self.book()
        if not book.governed:
            raise ConfigError(f"{self.env.name} is not governed; `headrace change init` makes it so")
        return book

    def submit(self, body: Body, signer: Signer) -> str:
        """Signs and appends. Gives the request's id."""
        return self.append(signed(self.governed(), body, signer, now_ms()))

    def append(self, request: Request) -> str:
        """Returns the request's id once it has taken effect, now or earlier. Raises Refused if it cannot.

        After Unreachable it may or may not be in the log; the same request can safely be sent again.
        """
        deadline = time.monotonic() + PATIENCE
        self.cluster.topic(self.topic)
        while value := write_in_turn(self.env, self.topic, None, lambda: self._next(request)):
            self._require_effect(request, value)
            if time.monotonic() > deadline and self._next(request):
                raise Unreachable(f"cannot append to {self.topic}: other records keep coming between")
        return request.read().id

    def _next(self, request: Request) -> bytes | None:
        """The record that would put the request at the end of the log; None if it is there."""
        with self.lock:
            book = self.book()
            if book.requests.get(request.read().id) == request.digest:
                return None
            admit(book, request, now_ms(), self.env.pin)
            return link(book.head, request)

    def _require_effect(self, request: Request, value: bytes) -> None:
        """Writing it again would not mend a refusal by the broker's clock, and would litter the log."""
        if self._next(request):
            for reading in self.readings():
                if reading.request and reading.record.value == value and reading.fault:
                    raise Refused(f"{self.topic} passed the event over: {reading.fault}")

    def _extent(self) -> tuple[str, range]:
        topic = self.cluster.topics([self.topic]).get(self.topic)
        return (topic.id, self.cluster.spans([self._partition])[self._partition]) if topic else ("", range(0))

    def _records(self, span: range) -> Iterator[Record]:
        for message in self.cluster.read({self._partition: span}):
            kind, at = message.timestamp()
            yield Record(
                offset_of(message),
                min(max(at, 0), _LAST_MS),
                message.value() or b"",
                kind == TIMESTAMP_LOG_APPEND_TIME,
            )

    def _require_trust(self, book: Book, seen: Head) -> None:
        if not book.extends(seen):
            raise Refused(
                f"{self.topic} no longer holds event {seen.count} as it was read here before, so it was cut "
                f"or rewritten. Run `headrace audit verify`; to trust it anyway, delete {self.memory.file}"
            )
        if self.env.pin and not book.governed and not self._founding:
            raise ConfigError(
                f"headrace.toml pins {self.env.name} to a first policy that {self.topic} does not hold; "
                "check the pin, and run `headrace audit verify`"
            )
        if book.governed and book.environment != self.env.name:
            raise ConfigError(
                f"{self.topic} governs the environment {book.environment}; call it that in headrace.toml, "
                f"or give {self.env.name} a prefix of its own"
            )
