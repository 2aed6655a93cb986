"""Keeping a worker from judging by other versions than those that are applied.

The secret that masked hashes are keyed with. All workers must hold the same, or joins would miss.

The gate as a plan for the loop: its stages, and the little I/O that they need.
"""

import hmac
import math
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import msgspec

from headrace.catalog.catalog import Catalog, allow_stale_reads
from headrace.catalog.manifest import MANIFEST_MAX_AGE_SECONDS, Manifest, retiring_version
from headrace.catalog.pause import Pause
from headrace.catalog.retention import RetentionSchedule
from headrace.config.settings import Environment
from headrace.contracts.stream import Stream
from headrace.core.clock import now_ms
from headrace.core.errors import Blocked, ConfigError
from headrace.core.stored import load_json
from headrace.kafka.records import Partition
from headrace.pipelines.gate.batch import Waivers
from headrace.pipelines.gate.pause import GatePause
from headrace.pipelines.gate.pipeline import CanaryCandidate, Gate
from headrace.pipelines.gate.quarantine_commands import still_needed
from headrace.pipelines.gate.quarantine_deletion import QuarantineExpiry
from headrace.pipelines.gate.stages.convert import versions_of
from headrace.pipelines.gate.stages.mask import Masker
from headrace.pipelines.gate.stages.route import HomeInference
from headrace.pipelines.gate.writer_schemas import TooManySchemas, WriterSchemas
from headrace.pipelines.limits.limiter import RateLimiter
from headrace.pipelines.processor.api import CannotProcessAhead, ProcessorResult
from headrace.pipelines.processor.batch import MemoryFootprint, RecordBatch
from headrace.pipelines.processor.topology import Topology, gate_topology
from headrace.pipelines.state.changes import StateTransaction
from headrace.schemas.registry import Registry


class AppliedVersions:
    """`apply` waits for HEARING_SECONDS, so no record that arrives after it is judged by older files."""

    def __init__(self, stream: Stream, catalog: Catalog) -> None:
        applied = catalog.get(stream.name)
        self._catalog, self._name, self._retiring = catalog, stream.name, retiring_version(stream)
        self._served = {applied.of(one).topics.validated for one in stream.versions}
        if (applied.served, applied.previous) != (self._served, self._retiring):
            raise ConfigError(
                f"{stream.name}: its versions, or when one retires, are not as applied; "
                "update the workspace, or run `headrace apply`"
            )
        self._masking = [one for one in stream.versions if one.mask]
        self._asked, self._outdated = -math.inf, False

    def require_current(self, *, idle: bool = False) -> None:
        """Call it after a batch was read. An outdated worker would leave a gap in one version's topic.

        With no records to judge, an older answer will do. It does not count for the next batch.
        """
        if idle:
            with allow_stale_reads():
                self._ask()
        elif (now := time.monotonic()) - self._asked >= MANIFEST_MAX_AGE_SECONDS:
            self._ask()
            self._asked = now
        if self._outdated:
            raise Blocked(
                "another version, retirement date or mask was applied; restart this worker with its files"
            )

    def _ask(self) -> None:
        applied = self._catalog.get(self._name)
        self._outdated = bool(applied.served - self._served) or applied.previous not in (None, self._retiring)
        for version in self._masking:  # It would show a field that has become personal.
            if (masked := applied.of(version).masked) and masked.personal - version.contract.personal:
                self._outdated = True


VERSION = 1
_LEAST_BYTES = 16


class _MaskKeyDigest(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    digest: str


def secret_in(variable: str, stream: str) -> bytes:
    secret = os.fsencode(os.environ.get(variable, "").strip())
    if len(secret) < _LEAST_BYTES:
        raise ConfigError(
            f"{stream}: `masked` needs a secret of {_LEAST_BYTES} characters or more in the "
            f"environment variable {variable}; make one with `openssl rand -hex 32`, and keep it"
        )
    return secret


def mask_key(variable: str, catalog: Catalog, manifest: Manifest) -> bytes:
    """The first worker leaves a digest in the catalog, against which the others check theirs."""
    secret, name = secret_in(variable, manifest.stream), f"mask/{manifest.stream}/{variable}"
    proof = _MaskKeyDigest(digest=hmac.digest(secret, manifest.secret.encode(), "sha256").hex())
    catalog.update(name, lambda: None if catalog.record(name) else proof)
    if load_json(catalog.record(name), _MaskKeyDigest, VERSION, f"{name} in {catalog.topic}") != proof:
        raise ConfigError(
            f"{manifest.stream}: {variable} is not the secret that the stream has been masked with. Set that "
            "one; or, to change all hashes from now on, name another variable in masked.keyVariable"
        )
    return secret


_LONGEST_SLEEP_MS = 200
#: Under a throttle, no more of a batch is decoded than could pass, or than this.
_LEAST_PORTION = 1_000


class GateProcessor:
    def __init__(self, stream: Stream, catalog: Catalog, registry: Registry, *, drain: bool = False) -> None:
        manifest = catalog.applied_manifest(stream)
        self._applied = AppliedVersions(stream, catalog)
        self._catalog, self._writers = catalog, WriterSchemas(registry, manifest)
        self._limiter = limiter_of(stream, manifest, catalog.cluster.env)
        self._footprint = MemoryFootprint(stream.schema)
        lookup = self._footprint.watching(self._writers.lookup)
        decoder = stream.decoder(manifest.schema_id, lookup)
        self._brake = GatePause(catalog, stream.name, stream.pipeline.auto_pause, drain=drain)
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
        self._settled, self._expiry = 0, RetentionSchedule(catalog)
        self._quarantine_expiry = QuarantineExpiry(catalog, drain=drain)
        self._inputs: frozenset[Partition] = frozenset()
        self._idle = False

    def topology(self) -> Topology:
        stream = self._gate.stream
        with allow_stale_reads():
            manifest = self._catalog.get(stream.name)
        self._gate = replace(self._gate, manifest=manifest.of(stream))
        if self._limiter:
            self._limiter.follow(manifest)
        validated = {manifest.topics.validated, *(one.validated for one in manifest.editions.values())}
        self._expiry.run_if_due(dict.fromkeys(validated & manifest.own_topics, manifest.retention_ms))
        self._brake.holds(idle=True)  # A drain must hear of it even on a worker that has no partitions.
        topology = gate_topology(self._catalog.cluster, manifest, self._lifetime_ms, idle=self._idle)
        self._inputs = frozenset((*topology.source_partitions, *topology.inbox.partitions))
        return replace(topology, footprint=self._footprint)

    def set_approved(self, pause: Pause | None, waivers: Waivers) -> None:
        """What people have signed for, in a governed environment."""
        self._brake.signed, self._gate = pause, replace(self._gate, waivers=waivers)

    def process(
        self,
        batch: RecordBatch,
        states: Mapping[int, StateTransaction],
        candidate: CanaryCandidate | None = None,
    ) -> ProcessorResult:
        if batch.ahead and (self._brake.watch or candidate):
            raise CannotProcessAhead  # Verdicts that pause the stream, or fail a rollout, must commit.
        self._idle = not batch
        self._applied.require_current(idle=self._idle)
        if 0 in states:
            self._quarantine_expiry.run_if_due(self._gate.manifest)
        if self._brake.holds(idle=self._idle):
            time.sleep(_LONGEST_SLEEP_MS / 1000)
            return ProcessorResult(deferred=range(len(batch)), paused=self._inputs)
        if not batch:
            return self._gate.idle(states, batch.time)
        if self._limiter and (wait_ms := self._limiter.closed_until - now_ms()) > 0:
            time.sleep(min(wait_ms, _LONGEST_SLEEP_MS) / 1000)
            return ProcessorResult(deferred=range(len(batch)))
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

    def needed_since(self, state: StateTransaction) -> int:
        return still_needed(state, self._settled - self._lifetime_ms)

    def _judge(
        self,
        batch: RecordBatch,
        most: int,
        states: Mapping[int, StateTransaction],
        candidate: CanaryCandidate | None,
    ) -> ProcessorResult:
        """Judges the first `most` records, and defers the rest."""
        self._writers.begin_batch()
        with allow_stale_reads():
            self._gate.erasures.catch_up(self._catalog, self._gate.stream.name)
        portion = batch.only(range(most)) if most < len(batch) else batch
        result, forms = self._gate.process(portion, states, candidate)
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


def limiter_of(stream: Stream, manifest: Manifest, env: Environment, trial: str = "") -> RateLimiter | None:
    limits = stream.pipeline.rate_limits
    return RateLimiter(limits, redis_for(stream, env), env.prefix, manifest, trial=trial) if limits else None


def redis_for(stream: Stream, env: Environment) -> str:
    if env.redis is None:
        raise ConfigError(
            f"{stream.name}: rateLimits need Redis; set `redis` under [env.{env.name}] in headrace.toml, "
            "or remove them"
        )
    return env.redis
