"""The gate as a plan for the loop: its stages, and the little I/O that they need."""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from headrace.client.brake import Pause
from headrace.client.catalog import Catalog, lately
from headrace.client.manifest import Manifest
from headrace.client.retention import Expiry
from headrace.clock import now_ms
from headrace.contracts.stream import Stream
from headrace.errors import ConfigError
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.footprint import Footprint
from headrace.pipelines.engine.plan import Result, TooSoon, Wiring
from headrace.pipelines.gate.applied import AppliedVersions
from headrace.pipelines.gate.brake import WorkerBrake
from headrace.pipelines.gate.expiry import QuarantineExpiry
from headrace.pipelines.gate.hearing import Candidate
from headrace.pipelines.gate.inference import HomeInference
from headrace.pipelines.gate.mask_key import mask_key
from headrace.pipelines.gate.masking import Masker
from headrace.pipelines.gate.open_set import still_needed
from headrace.pipelines.gate.stages import Gate
from headrace.pipelines.gate.verdicts import Waivers
from headrace.pipelines.gate.versions import versions_of
from headrace.pipelines.gate.writers import TooManySchemas, Writers
from headrace.pipelines.limits.limiter import Limiter
from headrace.pipelines.state.overlay import Overlay
from headrace.pipelines.wirings import gate_wiring
from headrace.scans import Partition
from headrace.schemas.registry import Registry
from headrace.settings import Environment

_LONGEST_SLEEP_MS = 200
#: Under a throttle, no more of a batch is decoded than could pass, or than this.
_LEAST_PORTION = 1_000


class GatePlan:
    def __init__(self, stream: Stream, catalog: Catalog, registry: Registry, *, drain: bool = False) -> None:
        manifest = catalog.matching(stream)
        self._applied = AppliedVersions(stream, catalog)
        self._catalog, self._writers = catalog, Writers(registry, manifest)
        self._limiter = limiter_of(stream, manifest, catalog.cluster.env)
        self._footprint = Footprint(stream.schema)
        lookup = self._footprint.watching(self._writers.lookup)
        decoder = stream.decoder(manifest.schema_id, lookup)
        self._brake = WorkerBrake(catalog, stream.name, stream.pipeline.auto_pause, drain=drain)
        masker = partial(masker_of, catalog=catalog, registry=registry)
        self._gate = Gate(
            stream,
            manifest,
            decoder,
            self._limiter.charge if self._limiter else None,
            masker=masker(stream, manifest),
            versions=versions_of(stream, manifest, lookup, masker),
            watch=self._brake.watch,
            inference=HomeInference(stream, catalog),
        )
        self._throttle = min(
            (one.limit for one in stream.pipeline.rate_limits if one.throttles), default=None
        )
        self._lifetime_ms = stream.lifetime_ms
        self._settled, self._expiry = 0, Expiry(catalog)
        self._quarantine_expiry = QuarantineExpiry(catalog, drain=drain)
        self._inputs: frozenset[Partition] = frozenset()
        self._idle = False

    def wiring(self) -> Wiring:
        stream = self._gate.stream
        with lately():
            manifest = self._catalog.get(stream.name)
        self._gate = replace(self._gate, manifest=manifest.of(stream))
        if self._limiter:
            self._limiter.follow(manifest)
        validated = {manifest.topics.validated, *(one.validated for one in manifest.editions.values())}
        self._expiry.run_if_due(dict.fromkeys(validated & manifest.own_topics, manifest.retention_ms))
        self._brake.holds(idle=True)  # A drain must hear of it even on a worker that has no partitions.
        wiring = gate_wiring(self._catalog.cluster, manifest, self._lifetime_ms, idle=self._idle)
        self._inputs = frozenset((*wiring.source_partitions, *wiring.inbox.partitions))
        return replace(wiring, footprint=self._footprint)

    def obey(self, pause: Pause | None, waivers: Waivers) -> None:
        """What people have signed for, in a governed environment."""
        self._brake.signed, self._gate = pause, replace(self._gate, waivers=waivers)

    def process(
        self, batch: Batch, states: Mapping[int, Overlay], candidate: Candidate | None = None
    ) -> Result:
        if batch.ahead and (self._brake.watch or candidate):
            raise TooSoon  # Verdicts that pause the stream, or fail a rollout, must commit.
        self._idle = not batch
        self._applied.require_current(idle=self._idle)
        if 0 in states:
            self._quarantine_expiry.run_if_due(self._gate.manifest)
        if self._brake.holds(idle=self._idle):
            time.sleep(_LONGEST_SLEEP_MS / 1000)
            return Result(deferred=range(len(batch)), paused=self._inputs)
        if not batch:
            return self._gate.idle(states, batch.time)
        if self._limiter and (wait_ms := self._limiter.closed_until - now_ms()) > 0:
            time.sleep(min(wait_ms, _LONGEST_SLEEP_MS) / 1000)
            return Result(deferred=range(len(batch)))
        most = max(self._throttle, _LEAST_PORTION) if self._throttle else len(batch)
        try:
            return self._judge(batch, most, states, candidate)
        except TooManySchemas as reason:
            result = self._judge(batch, min(most, self._writers.manageable(batch)), states, candidate)
            return replace(result, waiting=str(reason))

    def settle(self, time_ms: int) -> None:
        self._settled = time_ms
        if self._limiter:
            self._limiter.settle(time_ms)

    def needed_since(self, state: Overlay) -> int:
        return still_needed(state, self._settled - self._lifetime_ms)

    def _judge(
        self, batch: Batch, most: int, states: Mapping[int, Overlay], candidate: Candidate | None
    ) -> Result:
        """Judges the first `most` records, and defers the rest."""
        self._writers.begin_batch()
        with lately():
            self._gate.erasures.catch_up(self._catalog, self._gate.stream.name)
        portion = batch.only(range(most)) if most < len(batch) else batch
        result, forms = self._gate.judge(portion, states, candidate)
        for form in forms:
            manifest = form.version.manifest
            self._writers.share(manifest, form.decoded.writers, result.outputs[manifest.topics.validated])
        self._brake.pull_if_alarmed()
        return replace(result, deferred=[*result.deferred, *range(most, len(batch))])


def masker_of(stream: Stream, manifest: Manifest, catalog: Catalog, registry: Registry) -> Masker | None:
    if not (stream.pipeline.masked and manifest.masked):
        return None
    secret = mask_key(stream.pipeline.masked.key_variable, catalog, manifest)
    return Masker(stream, manifest.masked, secret, registry.schema)


def limiter_of(stream: Stream, manifest: Manifest, env: Environment, trial: str = "") -> Limiter | None:
    limits = stream.pipeline.rate_limits
    return Limiter(limits, redis_for(stream, env), env.prefix, manifest, trial=trial) if limits else None


def redis_for(stream: Stream, env: Environment) -> str:
    if env.redis is None:
        raise ConfigError(
            f"{stream.name}: rateLimits need Redis; set `redis` under [env.{env.name}] in headrace.toml, "
            "or remove them"
        )
    return env.redis
