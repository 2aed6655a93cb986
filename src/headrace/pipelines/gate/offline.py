"""The gate with no worker: for tests, for `check` and for dry runs. It counts no rate limits."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count
from typing import Any, Literal

import msgspec
import numpy as np

from headrace.catalog import topic_configs
from headrace.catalog.catalog import Catalog
from headrace.catalog.manifest import Manifest, StreamKeys, StreamTopics
from headrace.contracts.json_input import type_headers, type_named
from headrace.contracts.python_values import RecordEncoder
from headrace.contracts.stream import Stream
from headrace.contracts.validation import JSON_HEADER, no_schema_lookup
from headrace.core.clock import now_ms
from headrace.kafka import headers as h
from headrace.pipelines.gate.batch import ACCEPTED, BatchVerdicts, GateBatch
from headrace.pipelines.gate.pipeline import Gate, run_stages
from headrace.pipelines.gate.stages.dedupe import dedupe
from headrace.pipelines.gate.stages.route import HomeInference
from headrace.pipelines.gate.stages.transitions import BatchTransitions, transitions_of
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.state.changes import StateTransaction
from headrace.schemas.format import SchemaLookup
from headrace.schemas.model.violations import Violation


@dataclass(frozen=True)
class Verdict:
    """True if the record is accepted."""

    outcome: Literal["accepted", "quarantined", "duplicate"]
    violations: tuple[Violation, ...] = ()
    #: The warning rules that it broke.
    degraded: tuple[str, ...] = ()
    geohash: str | None = None
    #: The rules that it broke and passed, under `mode: observe`.
    observed: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.outcome == "accepted"

    @property
    def rules(self) -> set[str]:
        return {one.rule for one in self.violations}


class InMemoryGate:
    """A gate of one slot that remembers what it accepts, so it finds duplicates and illegal transitions."""

    def __init__(self, stream: Stream) -> None:
        self._gate = Gate.create(stream, unapplied_manifest(stream), no_schema_lookup)
        self._state: dict[bytes, bytes] = {}
        self._offsets = count()

    def judge(
        self,
        record: Mapping[str, Any] | None,
        *,
        key: str | bytes | None = None,
        at: datetime | None = None,
        type: str | None = None,
    ) -> Verdict:
        """None is a tombstone. `at` is when the record arrives; the default is now."""
        own = type_named(self._gate.stream, type)
        value, errors = (None, []) if record is None else RecordEncoder(own).encode(record)
        if errors:
            return Verdict("quarantined", tuple(errors))
        topics, time = self._gate.manifest.topics, round(at.timestamp() * 1000) if at else now_ms()
        batch = RecordBatch(
            topics=[topics.raw],
            partitions=[0],
            offsets=[next(self._offsets)],
            keys=[key.encode() if isinstance(key, str) else key],
            values=[value],
            headers=[[JSON_HEADER, *type_headers(own)]],
            timestamps=[time],
            stamped=np.ones(1, dtype=bool),
            time=time,
        )
        state = transaction_over(self._state)
        outputs = self._gate.process(batch, {0: state})[0].outputs
        self._state |= state.written().as_dict()
        for *_, headers in outputs[topics.validated]:
            geohash = h.text_of(headers, h.GEOHASH)
            return Verdict("accepted", (), _names(headers, h.DEGRADED), geohash, _names(headers, h.OBSERVED))
        for *_, headers in outputs[topics.quarantine]:
            listed = msgspec.json.decode(h.text_of(headers, h.VIOLATIONS) or "[]")
            violations = tuple(Violation(**one) for one in listed)
            return Verdict("quarantined", violations, _names(headers, h.DEGRADED))
        return Verdict("duplicate")


def _names(headers: h.Headers, name: str) -> tuple[str, ...]:
    return tuple(filter(None, (h.text_of(headers, name) or "").split(",")))


def unapplied_manifest(stream: Stream) -> Manifest:
    """One slot and default topic limits, for a stream that need not be applied."""
    topics, keys = StreamTopics.of(stream, ""), StreamKeys.of(stream)
    limits = topic_configs.limits_of(topic_configs.configs_by_role(0))
    return Manifest(stream=stream.name, partitions=1, topics=topics, keys=keys, limits=limits)


def transaction_over(state: Mapping[bytes, bytes]) -> StateTransaction:
    """To commit it, add what it has `written` to `state`."""
    return StateTransaction(lambda keys: {key: state[key] for key in keys if key in state})


def dry_run_gate(stream: Stream, catalog: Catalog, lookup: SchemaLookup) -> Gate:
    """The gate of an applied stream, with no mask. It writes nothing to the catalog."""
    inference = HomeInference(stream, catalog, dry_run=True)
    return Gate.create(stream, catalog.applied_manifest(stream), lookup, inference=inference)


def alone(stream: Stream, **settings: Any) -> Stream:
    """One major version with no mask, and with those settings of its pipeline."""
    pipeline = stream.pipeline.model_copy(update={"previous": None, "masked": None, **settings})
    members = tuple(alone(one, **settings) for one in stream.members)
    return replace(stream, pipeline=pipeline, previous=None, members=members)


def broken_rules(
    stream: Stream, sample: RecordBatch, lookup: SchemaLookup, *, enforce: bool = True
) -> list[frozenset[tuple[str, str]]]:
    """The rules and fields that each record breaks, in this one major version, with no earlier state."""
    stream = alone(stream)
    gate = Gate.create(stream, unapplied_manifest(stream), lookup)
    batch = GateBatch.receive(stream, gate.manifest, sample)
    verdicts = batch.verdicts = _SampleVerdicts(batch.slots, observing=not enforce)
    run_stages(gate, batch, stateless=True)
    if stream.keeps_state:
        verdicts.excused = {one.rule.name: _first_transitions(one) for one in transitions_of(batch)}
        batch.states = {0: transaction_over({})}
        dedupe(batch)
    return [frozenset(one[:2] for one in verdicts.violations.get(at, ())) for at in range(len(batch))]


class _SampleVerdicts(BatchVerdicts):
    #: By rule: the positions that pass it whatever the gate finds.
    excused: Mapping[str, set[int]] = {}

    def break_rules(self, position: int, violations: list[Violation]) -> bool:
        standing = [one for one in violations if position not in self.excused.get(one.rule, ())]
        return not standing or super().break_rules(position, standing)


def _first_transitions(transitions: BatchTransitions) -> set[int]:
    """The position of each key's first transition, if that may follow a state from before the sample."""
    batch, firsts = transitions.batch, dict[bytes | None, int]()
    for position in batch.verdicts.having(ACCEPTED).tolist():
        if transitions.codes[position] or batch.records.values[position] is None:
            firsts.setdefault(batch.homes[position], position)
    last = batch.times.min() + transitions.rule.lifetime_ms
    return {position for position in firsts.values() if batch.times[position] <= last}
