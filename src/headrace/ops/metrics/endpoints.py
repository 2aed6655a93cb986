"""`/metrics`, `/healthz` and `/readyz`. They take no token, and tell nothing of any record."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from headrace.errors import HeadraceError
from headrace.ops.metrics.definitions import METRICS, Subject
from headrace.ops.metrics.readings import Readings

#: Prometheus gives up on a scrape after ten seconds, unless told otherwise.
_PATIENCE_SECONDS = 8.0


def probe_routes(readings: Readings) -> list[Route]:
    def metrics(_: Request) -> Response:
        return Response(generate_latest(_Scrape(readings)), media_type=CONTENT_TYPE_PLAIN_0_0_4)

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


class _Scrape(Collector):
    def __init__(self, readings: Readings) -> None:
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
