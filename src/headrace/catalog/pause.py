"""Whether a stream is paused. That has a catalog record of its own, which `apply` never writes."""

import getpass

import msgspec

from headrace.catalog.catalog import Catalog
from headrace.core.clock import now_ms
from headrace.core.errors import ConfigError
from headrace.core.stored import StoredJson
from headrace.governance.audit_log import AuditNotes


class Pause(msgspec.Struct, frozen=True):
    time: int
    by: str
    reason: str


class PauseState(StoredJson, frozen=True, kw_only=True):
    #: When the stream was last paused or resumed.
    time: int = 0
    pause: Pause | None = None
    #: Where each raw partition ended when it was resumed.
    backlog: tuple[int, ...] = ()


def read_pause_state(catalog: Catalog, stream: str) -> PauseState:
    return catalog.load(_key(stream), PauseState) or PauseState()


def read_pause(catalog: Catalog, stream: str) -> Pause | None:
    return read_pause_state(catalog, stream).pause


def pause_stream(catalog: Catalog, stream: str, reason: str, *, by: str | None = None) -> bool:
    """False if the stream was paused already; the first reason then stands."""
    return change_pause(catalog, stream, "pause", reason, by or getpass.getuser())


def resume_stream(catalog: Catalog, stream: str, reason: str, *, by: str | None = None) -> bool:
    """False if the stream was not paused."""
    return change_pause(catalog, stream, "resume", reason, by or getpass.getuser())


def change_pause(
    catalog: Catalog, stream: str, action: str, reason: str, by: str, *, signed: bool = False
) -> bool:
    """`action` is `pause` or `resume`. With `signed`, the audit topic has the event already."""
    if not reason.strip():
        raise ConfigError(f"say why you {action} {stream}; the reason goes into the audit")
    manifest, cluster = catalog.get(stream), catalog.cluster
    pausing, now = action == "pause", now_ms()
    if pausing == bool(read_pause(catalog, stream)):
        return False
    ends = {} if pausing else cluster.ends(cluster.topic(manifest.topics.raw).partitions)
    backlog = tuple(end for _, end in sorted(ends.items()))
    if not signed:
        AuditNotes(cluster).record(action, stream, by=by, reason=reason)
    state = PauseState(time=now, pause=Pause(now, by, reason) if pausing else None, backlog=backlog)
    key = _key(stream)
    stored = catalog.update(key, lambda: None if pausing == bool(read_pause(catalog, stream)) else state)
    return stored or read_pause_state(catalog, stream) == state


def _key(stream: str) -> str:
    return f"brake/{stream}"
