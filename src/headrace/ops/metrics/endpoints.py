"""An answer that many may want at once, from a service that may be slow to give it.

What a worker's web process knows: its worker's pulse, and the status of the workspace.

`/metrics`, `/healthz` and `/readyz`. They take no token, and tell nothing of any record.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from headrace.catalog.catalog import Catalog
from headrace.contracts.workspace import Workspace
from headrace.core.clock import now_ms, show_time
from headrace.core.errors import ConfigError, HeadraceError, Unreachable
from headrace.governance.approved import running_workspace
from headrace.governance.audit_log import AuditLog
from headrace.ops.metrics.definitions import METRICS, Subject
from headrace.ops.metrics.heartbeat import WorkerHeartbeat, read_heartbeat
from headrace.ops.status.overview import overview

T = TypeVar("T")


class CachedCall(Generic[T]):
    """Asks only on demand, one question at a time, and keeps the answer or error for `lasts` seconds."""

    def __init__(self, ask: Callable[[], T], lasts: float) -> None:
        self._ask, self._lasts = ask, lasts
        self._lock, self._thread = threading.Lock(), ThreadPoolExecutor(1)
        self._answer: Future[T] | None = None
        self._answered = 0.0

    def get(self, patience: float | None = None) -> T:
        """Raises what the question raised, or Unreachable after `patience` seconds."""
        with self._lock:
            if not self._answer or (self._answer.done() and time.monotonic() - self._answered > self._lasts):
                self._answer = self._thread.submit(self._timed)
            answer = self._answer
        try:
            return answer.result(patience)
        except TimeoutError:
            raise Unreachable(f"Kafka has not answered within {patience:g} s") from None

    def forget(self) -> None:
        """For after an act that changed the answer."""
        with self._lock:
            self._answer = None

    def _timed(self) -> T:
        try:
            return self._ask()
        finally:
            self._answered = time.monotonic()


_LASTS_SECONDS = 2.0
_SILENCE_MS = 60_000


class WorkerView:
    def __init__(self, folder: Workspace, catalog: Catalog, pulse: Path) -> None:
        self.catalog, self.log, self._pulse = catalog, AuditLog(catalog.cluster), pulse
        #: In a governed environment the approved files, and else the folder's.
        self.workspace = CachedCall(lambda: running_workspace(self.log, folder), _LASTS_SECONDS)
        self.overview = CachedCall(self._overview, _LASTS_SECONDS)
        self._kafka = CachedCall(lambda: catalog.cluster.topic(catalog.topic), _LASTS_SECONDS)

    def beat(self) -> WorkerHeartbeat:
        return read_heartbeat(self._pulse)

    def against_life(self) -> list[str]:
        """Only what a restart can mend: an outage elsewhere does not count."""
        return (
            ["the worker has been silent for a minute"] if now_ms() - self.beat().time > _SILENCE_MS else []
        )

    def against_readiness(self) -> list[str]:
        """A connector is left out, since one partner's outage should not hold up a deployment."""
        jobs = {name: one for name, one in self.beat().jobs.items() if not name.startswith("connector ")}
        reasons = [f"{name} is {one.state}" for name, one in jobs.items() if one.state != "running"]
        try:
            self._kafka.get(patience=2)
        except HeadraceError:
            reasons.append("Kafka does not answer, or has no catalog")
        return self.against_life() + reasons

    def _overview(self) -> dict[str, Any]:
        """A stream or join that has not been applied goes under `faults`, and hides no other."""
        faults, workspace = {}, self.workspace.get()
        lookups = dict.fromkeys(workspace.names(), self.catalog.get)
        for name, get in {
            **lookups,
            **dict.fromkeys(workspace.join_names(), self.catalog.get_join),
        }.items():
            try:
                get(name)
            except ConfigError as error:
                faults[name] = str(error)
        sound = [name for name in (*lookups, *workspace.join_names()) if name not in faults]
        found = overview(workspace, self.catalog, sound if faults else ()) if sound else {}
        empty: dict[str, Any] = {"streams": {}, "connectors": {}, "joins": {}}
        return empty | found | {"faults": faults, "time": show_time(now_ms())}


#: Prometheus gives up on a scrape after ten seconds, unless told otherwise.
_PATIENCE_SECONDS = 8.0


def probe_routes(readings: WorkerView) -> list[Route]:
    def metrics(_: Request) -> Response:
        return Response(generate_latest(_StatusCollector(readings)), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return [
        Route("/metrics", metrics),
        Route("/healthz", _probe(readings.against_life)),
        Route("/readyz", _probe(readings.against_readiness)),
    ]


def _probe(against: Callable[[], list[str]]) -> Callable[[Request], Response]:
    def answer(_: Request) -> Response:
        reasons = against()
        return PlainTextResponse("\n".join(reasons or ["ok"]) + "\n", 503 if reasons else 200)

    return answer


class _StatusCollector(Collector):
    def __init__(self, readings: WorkerView) -> None:
        self._readings = readings

    def collect(self) -> Iterator[Metric]:
        subjects, env = self._subjects(), self._readings.catalog.cluster.env.name
        for metric in METRICS:
            kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
            family = kind(metric.name, metric.help, labels=metric.labels)
            for name, status in subjects[metric.subject].items():
                for *labels, value in metric.read(status):
                    if value is not None:
                        family.add_metric([env, *[name] * bool(name), *labels], value)
            yield family

    def _subjects(self) -> dict[Subject, dict[str, Any]]:
        """While Kafka is out of reach its series are left out: an old value would pass for a new one."""
        try:
            overview = self._readings.overview.get(_PATIENCE_SECONDS)
        except HeadraceError:
            overview = {}
        return {
            "stream": overview.get("streams", {}),
            "connector": overview.get("connectors", {}),
            "join": overview.get("joins", {}),
            "job": msgspec.to_builtins(self._readings.beat().jobs),
            "worker": {"": {"readable": bool(overview)}},
        }
