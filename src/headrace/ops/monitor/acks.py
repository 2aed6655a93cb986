"""Acknowledging a breach, and how long that took."""

import getpass
import logging

import msgspec

from headrace.client.audit import Audit
from headrace.client.catalog import Catalog
from headrace.client.health import compacted, read_health
from headrace.client.sending import Sender
from headrace.clock import now_ms
from headrace.cluster import Cluster
from headrace.errors import Refused
from headrace.formats import require_version

log = logging.getLogger(__name__)

VERSION = 1
_KEPT = 100


class Ack(msgspec.Struct, frozen=True):
    breach: str
    rule: str
    by: str
    time: int
    seconds: float


class _Acks(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    acks: tuple[Ack, ...] = ()


def acks_topic(cluster: Cluster) -> str:
    return f"{cluster.env.prefix}headrace.acks"


def read_acks(cluster: Cluster, stream: str) -> dict[str, Ack]:
    """The stream's latest, by breach. The first for a breach stands."""
    topic, found = acks_topic(cluster), dict[str, Ack]()
    for message in compacted(cluster, topic):
        if message.key() == stream.encode():
            try:
                stored = msgspec.json.decode(message.value() or b"{}", type=_Acks)
            except (ValueError, RecursionError):
                log.warning(
                    "skipped offset %s of %s: it was not written by Headrace", message.offset(), topic
                )
                continue
            require_version(stored.version, VERSION, f"{stream} in {topic}")
            for ack in stored.acks:
                found.setdefault(ack.breach, ack)
    return dict(list(found.items())[-_KEPT:])


def acknowledge(
    catalog: Catalog, stream: str, which: str | None = None, *, by: str | None = None
) -> list[Ack]:
    """The open breach with that id or rule, or all. Raises Refused if there is none."""
    cluster, by, now = catalog.cluster, by or getpass.getuser(), now_ms()
    breaches = read_health(cluster, stream, catalog).breaches
    chosen = [one for one in breaches if which in (None, one.id, f"{one.id}-breach", one.result.rule)]
    if not chosen:
        names = ", ".join(one.result.rule for one in breaches)
        raise Refused(
            f"{stream} has no open breach" + (f" {which}; these are open: {names}" if names else "")
        )
    acks = read_acks(cluster, stream)
    if new := [one for one in chosen if one.id not in acks]:
        Audit(cluster).record("ack", stream, by=by, breaches=[one.id for one in new])
        acks |= {
            one.id: Ack(one.id, one.result.rule, by, now, max(0, now - one.since) / 1_000) for one in new
        }
        with Sender(cluster.env) as sender:
            record = msgspec.json.encode(_Acks(acks=tuple(acks.values())))
            sender.send(cluster.topic(acks_topic(cluster)).name, 0, stream.encode(), record)
    return [acks[one.id] for one in chosen]
