"""Whether a stream is paused. That has a catalog record of its own, which `apply` never writes."""

import getpass

import msgspec

from headrace.catalog.catalog import Catalog
from headrace.core.clock import now_ms
from headrace.core.errors import ConfigError
from headrace.core.stored import StoredJson
from headrace.governance.audit_log import AuditLog, AuditNotes
from headrace.governance.events import StreamPaused, StreamResumed
from headrace.governance.signatures import Signer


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


def set_paused(
    catalog: Catalog,
    stream: str,
    paused: bool,
    reason: str,
    signer: Signer | None = None,
    *,
    by: str | None = None,
) -> bool:
    """A person's pause or resume. False if nothing changed. A governed environment needs a signer."""
    log, action = AuditLog(catalog.cluster), "pause" if paused else "resume"
    if not (state := log.read()).governed:
        return _change_pause(catalog, stream, action, reason, by or getpass.getuser())
    if signer is None:
        raise ConfigError(f"{log.env.name} is governed; give your SSH key with --key to {action} {stream}")
    changed = paused != (stream in state.pauses)
    log.submit((StreamPaused if paused else StreamResumed)(stream=stream, reason=reason), signer)
    name = state.policy.owner(signer.key) or ""
    return _change_pause(catalog, stream, action, reason, name, signed=True) or changed


def pause_stream(catalog: Catalog, stream: str, reason: str, *, by: str | None = None) -> bool:
    """False if the stream was paused already; the first reason then stands."""
    return _change_pause(catalog, stream, "pause", reason, by or getpass.getuser())


def resume_stream(catalog: Catalog, stream: str, reason: str, *, by: str | None = None) -> bool:
    """False if the stream was not paused."""
    return _change_pause(catalog, stream, "resume", reason, by or getpass.getuser())


def _change_pause(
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
