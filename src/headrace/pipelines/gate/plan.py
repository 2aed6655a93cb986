"""The gate as a plan for the loop: its stages, and the little I/O that they need."""

import time
from collections.abc import Mapping
from dataclasses import replace

from headrace.client.catalog import Catalog
from headrace.client.manifest import Manifest
from headrace.clock import now_ms
from headrace.contracts.stream import Stream
from headrace.errors import ConfigError
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.plan import Result, Wiring
from headrace.pipelines.gate.stages import Gate
from headrace.pipelines.gate.writers import TooManySchemas, Writers
from headrace.pipelines.limits.limiter import Limiter
from headrace.pipelines.state.overlay import Overlay
from headrace.pipelines.wirings import gate_wiring
from headrace.schemas.registry import Registry
from headrace.settings import Environment

_LONGEST_SLEEP_MS = 200
#: Under a throttle, no more of a batch is decoded than could pass, or than this.
_LEAST_PORTION = 1_000


class GatePlan:
    def __init__(self, stream: Stream, catalog: Catalog, registry: Registry) -> None:
        manifest = catalog.matching(stream)
        self._catalog, self._writers = catalog, Writers(registry, manifest)
        self._limiter = _limiter(stream, manifest, catalog.cluster.env)
        decoder = stream.decoder(manifest.schema_id, self._writers.lookup)
        self._gate = Gate(stream, manifest, decoder, self._limiter.charge if self._limiter else None)
        self._throttle = min(
            (one.limit for one in stream.pipeline.rate_limits if one.throttles), default=None
        )
        self._lifetime_ms = stream.lifetime_ms
        self._settled = 0

    def wiring(self) -> Wiring:
        stream = self._gate.stream
        manifest = self._catalog.get(stream.name)
        self._gate = replace(self._gate, manifest=manifest)
        if self._limiter:
            self._limiter.follow(manifest)
        return gate_wiring(self._catalog.cluster, manifest, self._lifetime_ms)

    def process(self, batch: Batch, states: Mapping[int, Overlay]) -> Result:
        if not batch:
            return Result()
        if self._limiter and (wait_ms := self._limiter.closed_until - now_ms()) > 0:
            time.sleep(min(wait_ms, _LONGEST_SLEEP_MS) / 1000)
            return Result(deferred=range(len(batch)))
        most = max(self._throttle, _LEAST_PORTION) if self._throttle else len(batch)
        try:
            return self._judge(batch, most, states)
        except TooManySchemas:
            return self._judge(batch, min(most, self._writers.manageable(batch)), states)

    def settle(self, time_ms: int) -> None:
        self._settled = time_ms
        if self._limiter:
            self._limiter.settle(time_ms)

    def needed_since(self, state: Overlay) -> int:
        return self._settled - self._lifetime_ms

    def _judge(self, batch: Batch, most: int, states: Mapping[int, Overlay]) -> Result:
        """Judges the first `most` records, and defers the rest."""
        self._writers.begin_batch()
        result, decoded = self._gate.judge(batch.only(range(most)) if most < len(batch) else batch, states)
        self._writers.share(decoded.writers, result.outputs[self._gate.manifest.topics.validated])
        return replace(result, deferred=[*result.deferred, *range(most, len(batch))])


def _limiter(stream: Stream, manifest: Manifest, env: Environment) -> Limiter | None:
    if not stream.pipeline.rate_limits:
        return None
    if env.redis is None:
        raise ConfigError(
            f"{stream.name}: rateLimits need Redis; set `redis` under [env.{env.name}] in headrace.toml, "
            "or remove them"
        )
    return Limiter(stream.pipeline.rate_limits, env.redis, env.prefix, manifest)
