"""The series behind the charts. Nothing is stored for them, and every worker gives the same."""

import threading
from itertools import pairwise
from typing import Any

from cachetools import LRUCache

from headrace.client.catalog import Catalog
from headrace.client.manifest import Manifest
from headrace.clock import now_ms
from headrace.contracts.objectives import Objective
from headrace.contracts.stream import Stream
from headrace.ops.console.moments import Moment, moments
from headrace.ops.monitor.acks import read_acks

STEPS = 60
#: A moment this old has no transaction left to end, as a rule, and is not read again.
_SETTLED_MS = 3_000


class History:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._lock = catalog, threading.Lock()
        self._known: LRUCache[tuple[str | None, int], Moment] = LRUCache(10_000)

    def of(self, stream: Stream, minutes: int) -> dict[str, Any]:
        """Ready for JSON. Times are milliseconds. The last step ends now, and so is shorter than the rest."""
        manifest, now, step = self._catalog.get(stream.name), now_ms(), minutes * 60_000 // STEPS
        start = (now // step - STEPS + 1) * step
        times = [time for time in range(start, now, step) if time + step > manifest.moves[0].time]
        found = self._moments(manifest, [*times, now], now)
        return {
            "start": start,
            "end": now,
            "step": step,
            "points": [point(*pair, by_event=bool(stream.pipeline.event_time)) for pair in pairwise(found)],
            "objectives": [bounded(one) for one in stream.contract.objectives],
            "acknowledgements": list(read_acks(self._catalog.cluster, stream.name).values()),
        }

    def _moments(self, manifest: Manifest, times: list[int], now: int) -> list[Moment]:
        ledger = manifest.topic_ids.get(manifest.topics.ledger)
        with self._lock:
            found = {time: known for time in times if (known := self._known.get((ledger, time)))}
            for moment in moments(
                self._catalog.cluster, manifest, [one for one in times if one not in found]
            ):
                found[moment.time] = moment
                if now - moment.time > _SETTLED_MS:
                    self._known[ledger, moment.time] = moment
        return [found[time] for time in times]


def bounded(objective: Objective) -> dict[str, Any]:
    return {
        "name": objective.name,
        "kind": objective.kind,
        "bounds": dict(objective.bounds),
        "unit": objective.unit,
        "window_seconds": objective.window_ms // 1_000,
    }


def point(before: Moment, after: Moment, *, by_event: bool) -> dict[str, Any]:
    """Shares are reckoned as the monitor reckons them, but over this step alone."""
    gained, depth = after.counts - before.counts, after.depth
    received, accepted = gained["received"], after.newest.get("accepted")
    return {
        "from": before.time,
        "time": after.time,
        **{count: gained[count] for count in ("received", "accepted", "quarantined", "duplicates")},
        "violation_percent": _percent(
            gained["quarantined"] - gained["failed_again"] + gained["waived"], received
        ),
        "completeness_percent": _percent(received - gained["incomplete"], received),
        "freshness_seconds": _age(after.time, after.newest.get("event") if by_event else accepted),
        "lag": after.lag,
        "quarantine_open": depth and depth.open,
        "quarantine_age_seconds": depth and (_age(after.time, depth.oldest) or 0),
        "replay_success_percent": _percent(after.counts["recovered"], after.counts["replayed"]),
    }


def _percent(part: int, whole: int) -> float | None:
    return 100 * min(max(part, 0), whole) / whole if whole else None


def _age(now: int, then: int | None) -> float | None:
    return None if then is None else max(0, now - then) / 1_000
