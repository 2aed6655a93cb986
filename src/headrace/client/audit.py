"""The audit topic: who did what, kept for ever. It holds no record's values."""

import getpass
from collections.abc import Iterator
from typing import Any

import msgspec

from headrace.client.sending import Sender
from headrace.clock import now_ms
from headrace.cluster import Cluster
from headrace.formats import load_json
from headrace.scans import offset_of

VERSION = 1
CONFIG = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}


class Event(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    time: int
    by: str
    #: Such as `quarantine.replay` or `pause`.
    action: str
    stream: str
    details: dict[str, Any] = {}


class Audit:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.topic = f"{cluster.env.prefix}headrace.audit"

    def record(self, action: str, stream: str, *, by: str | None = None, **details: Any) -> None:
        """Call it before the act, so that nothing is done unrecorded. Raises Unreachable."""
        event = Event(
            time=now_ms(), by=by or getpass.getuser(), action=action, stream=stream, details=details
        )
        with Sender(self._cluster.env) as sender:
            sender.send(self._cluster.topic(self.topic).name, 0, stream.encode(), msgspec.json.encode(event))

    def events(self) -> Iterator[Event]:
        """Oldest first."""
        for message in self._cluster.read(self._cluster.spans(self._cluster.topic(self.topic).partitions)):
            yield load_json(message.value(), Event, VERSION, f"{self.topic}:0:{offset_of(message)}")
