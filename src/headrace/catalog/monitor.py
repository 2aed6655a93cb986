"""Acknowledging a breach, and how long that took.

The monitor's part of `status`.
"""

import getpass
import logging
from statistics import median
from typing import Any

import msgspec

from headrace.catalog import health
from headrace.catalog.catalog import Catalog
from headrace.catalog.health import (
    HEALTH_TTL_MS,
    Breach,
    ObjectiveResult,
    compacted,
    health_topic,
    read_health,
)
from headrace.core.clock import now_ms, show_time
from headrace.core.errors import Refused
from headrace.core.stored import require_version
from headrace.governance.audit_log import AuditNotes
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import OWN_TOPIC_MESSAGE_BYTES
from headrace.kafka.sender import Sender

log = logging.getLogger(__name__)

VERSION = 1
_KEPT = 100


class BreachAck(msgspec.Struct, frozen=True):
    breach: str
    rule: str
    by: str
    time: int
    seconds: float


class _StoredBreachAcks(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    acks: tuple[BreachAck, ...] = ()


def acks_topic(cluster: Cluster) -> str:
    return f"{cluster.env.prefix}headrace.acks"


def read_acks(cluster: Cluster, stream: str) -> dict[str, BreachAck]:
    """The stream's latest, by breach. The first for a breach stands."""
    topic, found = acks_topic(cluster), dict[str, BreachAck]()
    for message in compacted(cluster, topic):
        if message.key() == stream.encode():
            try:
                stored = msgspec.json.decode(message.value() or b"{}", type=_StoredBreachAcks)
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
) -> list[BreachAck]:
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
        AuditNotes(cluster).record("ack", stream, by=by, breaches=[one.id for one in new])
        acks |= {
            one.id: BreachAck(one.id, one.result.rule, by, now, max(0, now - one.since) / 1_000)
            for one in new
        }
        with Sender(cluster.env) as sender:
            record = msgspec.json.encode(_StoredBreachAcks(acks=tuple(acks.values())))
            sender.send(cluster.topic(acks_topic(cluster)).name, 0, stream.encode(), record)
    return [acks[one.id] for one in chosen]


def health_report(catalog: Catalog, name: str) -> dict[str, Any]:
    """Ready for JSON."""
    health, acks = read_health(catalog.cluster, name, catalog), read_acks(catalog.cluster, name)
    times = [ack.seconds for ack in acks.values()]
    return {
        "health": health.state,
        "monitored": now_ms() - health.time <= HEALTH_TTL_MS,
        "judged": show_time(health.time) if health.time else None,
        "objectives": [_result(result) for result in health.results],
        "breaches": [_breach(breach, acks.get(breach.id)) for breach in health.breaches],
        "undelivered_alerts": health.undelivered,
        "time_to_acknowledge": {"count": len(times), "median_seconds": median(times) if times else None},
    }


def _result(result: ObjectiveResult) -> dict[str, Any]:
    return {**msgspec.to_builtins(result), "window": [show_time(time) for time in result.window]}


def _breach(breach: Breach, ack: BreachAck | None) -> dict[str, Any]:
    return {
        "id": breach.id,
        "since": show_time(breach.since),
        "owner": breach.owner,
        **_result(breach.result),
        "acknowledged": ack and {"by": ack.by, "time": show_time(ack.time), "seconds": ack.seconds},
    }


def monitor_state_topic(cluster: Cluster) -> str:
    return f"{cluster.env.prefix}headrace.monitor"


def monitor_topics(cluster: Cluster) -> list[tuple[str, int, dict[str, str]]]:
    roomy = {**health.CONFIG, "max.message.bytes": str(OWN_TOPIC_MESSAGE_BYTES)}
    return [
        (health_topic(cluster), 1, health.CONFIG),
        (monitor_state_topic(cluster), 1, roomy),
        (acks_topic(cluster), 1, health.CONFIG),
    ]
