"""A stream's brake. It has a record of its own in the catalog, which `apply` never writes."""

import getpass

import msgspec

from headrace.client.audit import Audit
from headrace.client.catalog import Catalog
from headrace.clock import now_ms
from headrace.errors import ConfigError
from headrace.formats import load_json

VERSION = 1


class Pause(msgspec.Struct, frozen=True):
    time: int
    by: str
    reason: str


class Brake(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    #: When it was last pulled or released.
    time: int = 0
    pause: Pause | None = None
    #: Where each raw partition ended when it was released.
    backlog: tuple[int, ...] = ()


def brake_of(catalog: Catalog, stream: str) -> Brake:
    record = catalog.record(_key(stream))
    return load_json(record, Brake, VERSION, f"{_key(stream)} in {catalog.topic}") if record else Brake()


def read_brake(catalog: Catalog, stream: str) -> Pause | None:
    return brake_of(catalog, stream).pause


def pause(catalog: Catalog, stream: str, reason: str, *, by: str | None = None) -> bool:
    """False if the stream was paused already; the first reason then stands."""
    return move(catalog, stream, "pause", reason, by or getpass.getuser())


def resume(catalog: Catalog, stream: str, reason: str, *, by: str | None = None) -> bool:
    """False if the stream was not paused."""
    return move(catalog, stream, "resume", reason, by or getpass.getuser())


def move(catalog: Catalog, stream: str, action: str, reason: str, by: str, *, signed: bool = False) -> bool:
    """With `signed`, the audit has the event already."""
    if not reason.strip():
        raise ConfigError(f"say why you {action} {stream}; the reason goes into the audit")
    manifest, cluster = catalog.get(stream), catalog.cluster
    pausing, now = action == "pause", now_ms()
    if pausing == bool(read_brake(catalog, stream)):
        return False
    ends = {} if pausing else cluster.ends(cluster.topic(manifest.topics.raw).partitions)
    backlog = tuple(end for _, end in sorted(ends.items()))
    if not signed:
        Audit(cluster).record(action, stream, by=by, reason=reason)
    brake = Brake(time=now, pause=Pause(now, by, reason) if pausing else None, backlog=backlog)
    stored = catalog.update(
        _key(stream), lambda: None if pausing == bool(read_brake(catalog, stream)) else brake
    )
    return stored or brake_of(catalog, stream) == brake


def _key(stream: str) -> str:
    return f"brake/{stream}"
