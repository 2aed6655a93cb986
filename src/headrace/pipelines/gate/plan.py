"""The gate as a plan for the loop: its stages, and the little I/O that they need."""

import time
from collections.abc import Mapping
from dataclasses import replace
from uuid import UUID

from headrace.client.catalog import Catalog
from headrace.client.manifest import Manifest
from headrace.clock import now_ms
from headrace.cluster import Topic
from headrace.contracts.stream import Stream
from headrace.errors import ConfigError, Unreachable
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.plan import Result, Wiring
from headrace.pipelines.gate.stages import Gate
from headrace.pipelines.limits.limiter import Limiter
from headrace.pipelines.state.overlay import Overlay
from headrace.schemas.registry import Registry
from headrace.settings import Environment

_LONGEST_SLEEP_MS = 200
#: Under a throttle, no more of a batch is decoded than could pass, or than this.
_LEAST_PORTION = 1_000


class GatePlan:
    def __init__(self, stream: Stream, catalog: Catalog, registry: Registry) -> None:
        manifest = catalog.matching(stream)
        self._catalog, self._registry = catalog, registry
        self._limiter = _limiter(stream, manifest, catalog.cluster.env)
        decoder = stream.decoder(manifest.schema_id, registry.schema)
        self._gate = Gate(stream, manifest, decoder, self._limiter.charge if self._limiter else None)
        self._throttle = min(
            (one.limit for one in stream.pipeline.rate_limits if one.throttles), default=None
        )
        self._shared: set[int | UUID] = {manifest.schema_id}
        self._lifetime_ms = stream.lifetime_ms
        self._settled = 0

    def wiring(self) -> Wiring:
        stream = self._gate.stream
        manifest = self._catalog.get(stream.name)
        self._gate = replace(self._gate, manifest=manifest)
        if self._limiter:
            self._limiter.follow(manifest)
        topics, limits = manifest.topics, manifest.limits
        raw, inbox, journal, ledger = self._topics(topics.raw, topics.inbox, topics.journal, topics.ledger)
        sizes = limits.validated_bytes, limits.inbox_bytes, limits.quarantine_bytes
        return Wiring(
            group=manifest.group,
            sources=(raw,),
            inbox=inbox._replace(size=manifest.partitions),
            journal=journal,
            ledger=ledger,
            moves=manifest.moves,
            lifetime_ms=self._lifetime_ms,
            largest_bytes=max(sizes),
            smallest_bytes=min(sizes),
        )

    def process(self, batch: Batch, states: Mapping[int, Overlay]) -> Result:
        if not batch:
            return Result()
        if self._limiter and (wait_ms := self._limiter.closed_until - now_ms()) > 0:
            time.sleep(min(wait_ms, _LONGEST_SLEEP_MS) / 1000)
            return Result(deferred=range(len(batch)))
        most = max(self._throttle, _LEAST_PORTION) if self._throttle else len(batch)
        result, decoded = self._gate.judge(batch.only(range(most)) if most < len(batch) else batch, states)
        self._share(decoded.writers)
        return replace(result, deferred=[*result.deferred, *range(most, len(batch))])

    def settle(self, time_ms: int) -> None:
        self._settled = time_ms
        if self._limiter:
            self._limiter.settle(time_ms)

    def needed_since(self, state: Overlay) -> int:
        return self._settled - self._lifetime_ms

    def _topics(self, *names: str) -> list[Topic]:
        found, ids = self._catalog.cluster.topics(names), self._gate.manifest.topic_ids
        for name in names:
            if name not in found:
                raise Unreachable(f"the topic {name} is missing; `headrace apply` makes it anew, empty")
            if found[name].id != ids[name]:
                raise Unreachable(
                    f"the topic {name} was deleted and made again; run `headrace apply` to take it on"
                )
        return [found[name] for name in names]

    def _share(self, writers: frozenset[int | UUID]) -> None:
        """Stock consumers look a record's schema up under the subject of the topic that they read."""
        subject = f"{self._gate.manifest.topics.validated}-value"
        if subject in self._gate.manifest.own_subjects:
            for writer in writers - self._shared:
                self._registry.adopt(subject, writer)
                self._shared.add(writer)


def _limiter(stream: Stream, manifest: Manifest, env: Environment) -> Limiter | None:
    if not stream.pipeline.rate_limits:
        return None
    if env.redis is None:
        raise ConfigError(
            f"{stream.name}: rateLimits need Redis; set `redis` under [env.{env.name}] in headrace.toml, "
            "or remove them"
        )
    return Limiter(stream.pipeline.rate_limits, env.redis, env.prefix, manifest)
