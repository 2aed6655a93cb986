"""What a reader of the audit topic keeps on its disk: the furthest head that it saw, and the book so far.

The audit topic as a log: following it, and appending by compare-and-set.

Notes in the audit topic: who did what, kept for ever. They hold no record's values.
"""

import getpass
import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from confluent_kafka import TIMESTAMP_LOG_APPEND_TIME
from filelock import FileLock

from headrace.config.settings import Environment
from headrace.core.clock import now_ms
from headrace.core.errors import ConfigError, Refused, Unreachable
from headrace.core.stored import load_json
from headrace.governance.chain import AuditRecord, AuditRequest, ChainHead, link
from headrace.governance.events import AuditEvent, AuditNote
from headrace.governance.fold import FoldResult, admit, fold
from headrace.governance.signatures import Signer
from headrace.governance.state import GovernanceState, signed, unsigned
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import Partition, offset_of
from headrace.kafka.transactions import READ_MODIFY_WRITE_SECONDS, read_modify_write

log = logging.getLogger(__name__)

VERSION = 1
#: Raise it when the same events come to give another book.
_BOOK_VERSION = 2


class AuditSnapshot(msgspec.Struct):
    topic_id: str
    start: int
    offset: int
    book: GovernanceState


class _StoredHead(msgspec.Struct):
    version: int
    head: ChainHead


class AuditCache:
    def __init__(self, env: Environment) -> None:
        self._folder = env.cache and env.cache / "audit" / f"{env.prefix}{env.name}"
        self.file = self._folder and self._folder / "head.json"
        # A book is only a cache, and is of use under the same pin and release alone.
        self._book = f"book.{_BOOK_VERSION}.{version('headrace')}.{env.pin or 'unpinned'}"
        self._head, self._warned = ChainHead(), False

    def head(self) -> ChainHead:
        if self.file and self.file.exists():
            kept = load_json(self.file.read_bytes(), _StoredHead, VERSION, str(self.file)).head
            return kept if kept.count > self._head.count else self._head
        return self._head

    def snapshot(self) -> AuditSnapshot | None:
        try:
            data = (self._folder / self._book).read_bytes() if self._folder else b""
            return msgspec.json.decode(data, type=AuditSnapshot)
        except (OSError, ValueError, RecursionError):
            return None

    def keep(self, read: AuditSnapshot) -> None:
        """Only a governed log is held to its head. Any other may be deleted and made again."""
        if read.book.governed:
            self._head = read.book.head
        if not (self._folder and self.file):
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / "lock"):
                _replace(self.file, msgspec.json.encode(_StoredHead(VERSION, self.head())))
                _replace(self._folder / self._book, msgspec.json.encode(read))
        except (OSError, RecursionError) as error:
            if not self._warned:
                log.warning("the audit's head will be forgotten when this process ends: %s", error)
            self._warned = True


def _replace(file: Path, data: bytes) -> None:
    (new := file.with_name("new")).write_bytes(data)
    new.replace(file)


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
        self.memory = AuditCache(self.env)
        self._partition = Partition(self.topic, 0)
        self._read: AuditSnapshot | None = None

    def book(self) -> GovernanceState:
        """Reads what is new. Raises if the log lacks the pinned policy, or what was seen before."""
        with self.lock:
            # In this order, since another process may read further and write both meanwhile.
            seen, read = self.memory.head(), self._read or self.memory.snapshot()
            topic_id, span = self._extent()
            if not read or (read.topic_id, read.start) != (topic_id, span.start) or read.offset > span.stop:
                read = AuditSnapshot(topic_id, span.start, span.start, GovernanceState())
            self._read, offset = read, read.offset
            for record in self._records(range(read.offset, span.stop)):
                fold(read.book, record, self.env.pin)
                read.offset = record.offset + 1
            read.offset = max(read.offset, span.stop)
            self._require_trust(read.book, seen)
            if read.offset > offset:
                self.memory.keep(read)
            return read.book

    def readings(self, book: GovernanceState | None = None) -> Iterator[FoldResult]:
        """Every record from the first, verified afresh into `book`."""
        book = GovernanceState() if book is None else book
        return (fold(book, record, self.env.pin) for record in self._records(self._extent()[1]))

    def governed(self) -> GovernanceState:
        book = self.book()
        if not book.governed:
            raise ConfigError(f"{self.env.name} is not governed; `headrace change init` makes it so")
        return book

    def submit(self, body: AuditEvent, signer: Signer) -> str:
        """Signs and appends. Gives the request's id."""
        return self.append(signed(self.governed(), body, signer, now_ms()))

    def append(self, request: AuditRequest) -> str:
        """Returns the request's id once it has taken effect, now or earlier. Raises Refused if it cannot.

        After Unreachable it may or may not be in the log; the same request can safely be sent again.
        """
        deadline = time.monotonic() + READ_MODIFY_WRITE_SECONDS
        self.cluster.topic(self.topic)
        while value := read_modify_write(self.env, self.topic, None, lambda: self._next(request)):
            self._require_effect(request, value)
            if time.monotonic() > deadline and self._next(request):
                raise Unreachable(f"cannot append to {self.topic}: other records keep coming between")
        return request.read().id

    def _next(self, request: AuditRequest) -> bytes | None:
        """The record that would put the request at the end of the log; None if it is there."""
        with self.lock:
            book = self.book()
            if book.requests.get(request.read().id) == request.digest:
                return None
            admit(book, request, now_ms(), self.env.pin)
            return link(book.head, request)

    def _require_effect(self, request: AuditRequest, value: bytes) -> None:
        """Writing it again would not mend a refusal by the broker's clock, and would litter the log."""
        if self._next(request):
            for reading in self.readings():
                if reading.request and reading.record.value == value and reading.fault:
                    raise Refused(f"{self.topic} passed the event over: {reading.fault}")

    def _extent(self) -> tuple[str, range]:
        topic = self.cluster.topics([self.topic]).get(self.topic)
        return (topic.id, self.cluster.spans([self._partition])[self._partition]) if topic else ("", range(0))

    def _records(self, span: range) -> Iterator[AuditRecord]:
        for message in self.cluster.read({self._partition: span}):
            kind, at = message.timestamp()
            yield AuditRecord(
                offset_of(message),
                min(max(at, 0), _LAST_MS),
                message.value() or b"",
                kind == TIMESTAMP_LOG_APPEND_TIME,
            )

    def _require_trust(self, book: GovernanceState, seen: ChainHead) -> None:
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


class NoteEntry(NamedTuple):
    time: int
    by: str
    #: Such as `quarantine.replay` or `pause`.
    action: str
    stream: str
    details: dict[str, Any]


class AuditNotes:
    def __init__(self, cluster: Cluster) -> None:
        self._log = AuditLog(cluster)
        self.topic = self._log.topic

    def record(self, action: str, stream: str, *, by: str | None = None, **details: Any) -> None:
        """Call it before the act, so that nothing is done unrecorded. Raises Unreachable."""
        note = AuditNote(action=action, stream=stream, by=by or getpass.getuser(), details=details)
        self._log.append(unsigned(note))

    def events(self) -> Iterator[NoteEntry]:
        """The notes, oldest first."""
        for reading in self._log.readings():
            note = reading.statement and reading.statement.body
            if isinstance(note, AuditNote) and not reading.fault and not reading.repeat:
                yield NoteEntry(reading.record.time, note.by, note.action, note.stream, note.details)
