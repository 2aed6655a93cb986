"""Making a version ready for trial beside the running one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from headrace.client.catalog import Catalog
from headrace.contracts.stream import Stream
from headrace.pipelines.gate.hearing import Candidate
from headrace.pipelines.gate.identity import conflict
from headrace.pipelines.gate.limiting import over_limit
from headrace.pipelines.gate.plan import limiter_of, masker_of
from headrace.pipelines.gate.stages import Gate
from headrace.pipelines.gate.superseded import SUPERSEDED
from headrace.pipelines.gate.versions import versions_of
from headrace.schemas.registry import Registry


def trial_gate(stream: Stream, catalog: Catalog, registry: Registry, proposal: str) -> Gate:
    """It writes no record, so the catalog may name topics and schemas that are yet to be made."""
    manifest, masker = catalog.reading(stream), partial(masker_of, catalog=catalog, registry=registry)
    limiter = limiter_of(stream, manifest, catalog.cluster.env, proposal)
    return Gate(
        stream,
        manifest,
        stream.decoder(manifest.schema_id, registry.schema),
        limiter.charge if limiter else None,
        masker=masker(stream, manifest),
        versions=versions_of(stream, manifest, registry.schema, masker),
    )


def candidate_of(
    running: Stream, stream: Stream, proposal: str, step: str, gate_of: Callable[[Stream], Gate]
) -> Candidate:
    """A limit that both versions have is charged once, to the counts that all partitions share."""
    ours, theirs = running.pipeline.rate_limits, stream.pipeline.rate_limits
    kept = [one for one in ours if any(o.counter == one.counter and o.limit <= one.limit for o in theirs)]
    agreed = {*map(over_limit, kept), *([conflict(running)] if _shares_conflicts(running, stream) else ())}
    agreed.update(SUPERSEDED.values())
    own = stream.pipeline.model_copy(update={"rate_limits": tuple(one for one in theirs if one not in ours)})
    gate = gate_of(replace(stream, pipeline=own))
    return Candidate(
        gate, proposal, step, frozenset(agreed), leads(running, stream), _new_major(running, stream)
    )


def leads(running: Stream, candidate: Stream) -> bool:
    return candidate.keeps_state and not running.keeps_state


def _new_major(running: Stream, candidate: Stream) -> int | None:
    """Where two versions differ in their rules alone, a record means the same under both."""
    old, settings = candidate.previous, candidate.pipeline.previous
    if not (old and settings) or any(one.major == candidate.major for one in running.versions):
        return None
    return (
        candidate.major
        if settings.up or settings.down or old.schema.paths != candidate.schema.paths
        else None
    )


def _shares_conflicts(running: Stream, candidate: Stream) -> bool:
    ours, theirs = running.pipeline.dedupe, candidate.pipeline.dedupe
    alike = (theirs.version, theirs.updates) == (ours.version, ours.updates)
    return alike and bool(candidate.contract.primary_key) and not candidate.observes
