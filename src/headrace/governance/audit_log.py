"""Reading and appending to the audit topic, and the cache of it that a reader keeps on disk."""

import getpass
import logging
import threading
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
from headrace.core.retry import RetryPolicy
from headrace.core.stored import StoredJson
from headrace.governance.chain import AuditRecord, AuditRequest, ChainHead, link
from headrace.governance.events import AuditEvent, AuditNote
from headrace.governance.fold import FoldResult, admit, fold
from headrace.governance.signatures import Signer
from headrace.governance.state import GovernanceState, signed, unsigned
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import Partition, offset_of
from headrace.kafka.transactions import READ_MODIFY_WRITE_SECONDS, read_modify_write

log = logging.getLogger(__name__)

CONFIG = {
    "cleanup.policy": "delete",
    "retention.ms": "-1",
    "retention.bytes": "-1",
    "message.timestamp.type": "LogAppendTime",
}
#: Raise it when the same events come to fold into another state.
_SNAPSHOT_VERSION = 2
#: The last millisecond of the year 9999. A producer's own timestamp can be any number.
_LAST_MS = 253_402_300_799_999


class AuditSnapshot(msgspec.Struct):
    topic_id: str
    start: int
    offset: int
    state: GovernanceState = msgspec.field(name="book")


class AuditLog:
    """Threads may share it, if they hold `lock` while they use the state: a read changes that in place."""

    def __init__(self, cluster: Cluster, *, new_pin: str | None = None) -> None:
        """`new_pin` is the digest of a first policy that is about to be appended."""
        self.cluster, self._new_pin = cluster, new_pin
        self.env = replace(cluster.env, pin=new_pin) if new_pin else cluster.env
        self.topic = f"{self.env.prefix}headrace.audit"
        self.lock = threading.RLock()
        self.cache = AuditCache(self.env)
        self._partition = Partition(self.topic, 0)
        self._snapshot: AuditSnapshot | None = None

    def read(self) -> GovernanceState:
        """Folds the new records in. Raises if the log lacks the pinned policy, or events seen before."""
        with self.lock:
            # The head first, since another process may read further and write both meanwhile.
            seen, read = self.cache.head(), self._snapshot or self.cache.snapshot()
            topic_id, span = self._extent()
            if not read or (read.topic_id, read.start) != (topic_id, span.start) or read.offset > span.stop:
                read = AuditSnapshot(topic_id, span.start, span.start, GovernanceState())
            self._snapshot, offset = read, read.offset
            for record in self._records(range(read.offset, span.stop)):
                fold(read.state, record, self.env.pin)
                read.offset = record.offset + 1
            read.offset = max(read.offset, span.stop)
            self._require_trust(read.state, seen)
            if read.offset > offset:
                self.cache.save(read)
            return read.state

    def governed(self) -> GovernanceState:
        """As `read`, but raises ConfigError if the environment is not governed."""
        if not (state := self.read()).governed:
            raise ConfigError(f"{self.env.name} is not governed; `headrace change init` makes it so")
        return state

    def refold(self, state: GovernanceState | None = None) -> Iterator[FoldResult]:
        """Verifies every record from the first into an empty `state`, without the cache."""
        state = state or GovernanceState()
        return (fold(state, record, self.env.pin) for record in self._records(self._extent()[1]))

    def submit(self, body: AuditEvent, signer: Signer) -> str:
        """Signs and appends an event, and returns the request's id."""
        return self.append(signed(self.governed(), body, signer, now_ms()))

    def append(self, request: AuditRequest) -> str:
        """Returns the request's id once it has taken effect, now or earlier. Raises Refused if it cannot.

        After Unreachable it may or may not be in the log; the same request can safely be sent again.
        """
        self.cluster.topic(self.topic)
        for _ in RetryPolicy(0, timeout=READ_MODIFY_WRITE_SECONDS).attempts():
            value = read_modify_write(self.env, self.topic, None, lambda: self._next_record(request))
            if not (value and self._next_record(request)):
                return request.read().id
            # A record that was rejected by the broker's clock would be rejected again, and litter the log.
            for result in self.refold():
                if result.request and result.record.value == value and result.fault:
                    raise Refused(f"{self.topic} passed the event over: {result.fault}")
        raise Unreachable(f"cannot append to {self.topic}: other records keep coming between")

    def _next_record(self, request: AuditRequest) -> bytes | None:
        """The record that would put the request at the end of the log; None if it is there."""
        with self.lock:
            state = self.read()
            if state.requests.get(request.read().id) == request.digest:
                return None
            admit(state, request, now_ms(), self.env.pin)
            return link(state.head, request)

    def _extent(self) -> tuple[str, range]:
        topic = self.cluster.topics([self.topic]).get(self.topic)
        return (topic.id, self.cluster.spans([self._partition])[self._partition]) if topic else ("", range(0))

    def _records(self, span: range) -> Iterator[AuditRecord]:
        for message in self.cluster.read({self._partition: span}):
            kind, time = message.timestamp()
            time, by_broker = min(max(time, 0), _LAST_MS), kind == TIMESTAMP_LOG_APPEND_TIME
            yield AuditRecord(offset_of(message), time, message.value() or b"", by_broker)

    def _require_trust(self, state: GovernanceState, seen: ChainHead) -> None:
        if not state.extends(seen):
            raise Refused(
                f"{self.topic} no longer holds event {seen.count} as it was read here before, so it was cut "
                f"or rewritten. Run `headrace audit verify`; to trust it anyway, delete {self.cache.file}"
            )
        if self.env.pin and not state.governed and not self._new_pin:
            raise ConfigError(
                f"headrace.toml pins {self.env.name} to a first policy that {self.topic} does not hold; "
                "check the pin, and run `headrace audit verify`"
            )
        if state.governed and state.environment != self.env.name:
            raise ConfigError(
                f"{self.topic} governs the environment {state.environment}; call it that in headrace.toml, "
                f"or give {self.env.name} a prefix of its own"
            )


class _StoredHead(StoredJson, frozen=True, kw_only=True):
    head: ChainHead


class AuditCache:
    """The furthest head that was seen, which exposes a truncated log, and a snapshot of the state."""

    def __init__(self, env: Environment) -> None:
        self.file = env.cache and env.cache / "audit" / f"{env.prefix}{env.name}" / "head.json"
        # A snapshot is valid only under the pin and release that made it.
        self._snapshot_name = f"book.{_SNAPSHOT_VERSION}.{version('headrace')}.{env.pin or 'unpinned'}"
        self._head, self._warned = ChainHead(), False

    def head(self) -> ChainHead:
        if self.file and self.file.exists():
            stored = _StoredHead.load(self.file.read_bytes(), str(self.file)).head
            return stored if stored.count > self._head.count else self._head
        return self._head

    def snapshot(self) -> AuditSnapshot | None:
        try:
            data = self.file.with_name(self._snapshot_name).read_bytes() if self.file else b""
            return msgspec.json.decode(data, type=AuditSnapshot)
        except (OSError, ValueError, RecursionError):
            return None

    def save(self, snapshot: AuditSnapshot) -> None:
        """Only a governed log's head is remembered. Any other log may be deleted and made again."""
        if snapshot.state.governed:
            self._head = snapshot.state.head
        if not self.file:
            return
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.file.with_name("lock")):
                _write_atomically(self.file, _StoredHead(head=self.head()).dump())
                _write_atomically(self.file.with_name(self._snapshot_name), msgspec.json.encode(snapshot))
        except (OSError, RecursionError) as error:
            if not self._warned:
                log.warning("the audit's head will be forgotten when this process ends: %s", error)
            self._warned = True


def _write_atomically(file: Path, data: bytes) -> None:
    (new := file.with_name("new")).write_bytes(data)
    new.replace(file)


class NoteEntry(NamedTuple):
    time: int
    by: str
    #: Such as `quarantine.replay` or `pause`.
    action: str
    stream: str
    details: dict[str, Any]


class AuditNotes:
    """The audit topic's unsigned notes: who did what, kept for ever. They must hold no record's values."""

    def __init__(self, cluster: Cluster) -> None:
        self._log = AuditLog(cluster)

    def record(self, action: str, stream: str, *, by: str | None = None, **details: Any) -> None:
        """Call it before the action, so that nothing is done unrecorded. Raises Unreachable."""
        note = AuditNote(action=action, stream=stream, by=by or getpass.getuser(), details=details)
        self._log.append(unsigned(note))

    def events(self) -> Iterator[NoteEntry]:
        """Oldest first."""
        for result in self._log.refold():
            note = result.statement and result.statement.body
            if isinstance(note, AuditNote) and not result.fault and not result.repeat:
                yield NoteEntry(result.record.time, note.by, note.action, note.stream, note.details)
