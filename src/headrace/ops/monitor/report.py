"""The monitor's part of `status`."""

from statistics import median
from typing import Any

import msgspec

from headrace.client.catalog import Catalog
from headrace.client.health import LASTS_MS, Breach, Result, read_health
from headrace.clock import now_ms, show_time
from headrace.ops.monitor.acks import Ack, read_acks


def health_report(catalog: Catalog, name: str) -> dict[str, Any]:
    """Ready for JSON."""
    health, acks = read_health(catalog.cluster, name, catalog), read_acks(catalog.cluster, name)
    times = [ack.seconds for ack in acks.values()]
    return {
        "health": health.state,
        "monitored": now_ms() - health.time <= LASTS_MS,
        "judged": show_time(health.time) if health.time else None,
        "objectives": [_result(result) for result in health.results],
        "breaches": [_breach(breach, acks.get(breach.id)) for breach in health.breaches],
        "undelivered_alerts": health.undelivered,
        "time_to_acknowledge": {"count": len(times), "median_seconds": median(times) if times else None},
    }


def _result(result: Result) -> dict[str, Any]:
    return {**msgspec.to_builtins(result), "window": [show_time(time) for time in result.window]}


def _breach(breach: Breach, ack: Ack | None) -> dict[str, Any]:
    return {
        "id": breach.id,
        "since": show_time(breach.since),
        "owner": breach.owner,
        **_result(breach.result),
        "acknowledged": ack and {"by": ack.by, "time": show_time(ack.time), "seconds": ack.seconds},
    }
