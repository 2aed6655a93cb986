"""Notes in the audit topic: who did what, kept for ever. They hold no record's values."""

import getpass
from collections.abc import Iterator
from typing import Any, NamedTuple

from headrace.client.audit_log import AuditLog
from headrace.cluster import Cluster
from headrace.governance.events import Note
from headrace.governance.requests import unsigned


class Event(NamedTuple):
    time: int
    by: str
    #: Such as `quarantine.replay` or `pause`.
    action: str
    stream: str
    details: dict[str, Any]


class Audit:
    def __init__(self, cluster: Cluster) -> None:
        self._log = AuditLog(cluster)
        self.topic = self._log.topic

    def record(self, action: str, stream: str, *, by: str | None = None, **details: Any) -> None:
        """Call it before the act, so that nothing is done unrecorded. Raises Unreachable."""
        note = Note(action=action, stream=stream, by=by or getpass.getuser(), details=details)
        self._log.append(unsigned(note))

    def events(self) -> Iterator[Event]:
        """The notes, oldest first."""
        for reading in self._log.readings():
            note = reading.statement and reading.statement.body
            if isinstance(note, Note) and not reading.fault and not reading.repeat:
                yield Event(reading.record.time, note.by, note.action, note.stream, note.details)
