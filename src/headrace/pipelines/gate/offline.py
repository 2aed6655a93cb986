"""The gate's own stages over one partition, with its state in a dict."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.catalog import topic_configs
from headrace.catalog.catalog import Catalog
from headrace.catalog.manifest import Manifest, StreamKeys, StreamTopics
from headrace.contracts.stream import Stream
from headrace.contracts.validation import JSON_HEADER, as_json, no_schema_lookup
from headrace.core.clock import now_ms
from headrace.kafka import headers as h
from headrace.pipelines.gate.batch import ACCEPTED, Arrivals, BatchVerdicts, receive
from headrace.pipelines.gate.pipeline import Gate
from headrace.pipelines.gate.stages.convert import versions_of
from headrace.pipelines.gate.stages.dedupe import identify, machines_of
from headrace.pipelines.gate.stages.forms import Lookup
from headrace.pipelines.gate.stages.route import HomeInference
from headrace.pipelines.gate.stages.transitions import BatchTransitions
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.state.changes import StateTransaction
from headrace.schemas.model.violations import Violation


@dataclass(frozen=True)
class Verdict:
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


def offline_gate(stream: Stream, lookup: Lookup) -> Gate:
    """A gate with one partition and no rate limits, for a stream that need not be applied."""
    topics, limits = StreamTopics.of(stream, ""), topic_configs.limits_of(topic_configs.configs_by_role(0))
    manifest = Manifest(
        stream=stream.name, partitions=1, topics=topics, keys=StreamKeys.of(stream), limits=limits
    )
    return Gate(stream, manifest, stream.decoder(0, lookup))


class InMemoryGate:
    """Remembers what it accepts, so it finds duplicates and illegal moves. It counts no rate limits."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._topics = stream, StreamTopics.of(stream, "")
        self._gate = offline_gate(stream, no_schema_lookup)
        self._state: dict[bytes, bytes] = {}
        self._offsets = count()

    def judge(
        self, record: Mapping[str, Any] | None, *, key: str | bytes | None = None, at: datetime | None = None
    ) -> Verdict:
        """None is a tombstone. `at` is when the record arrives; the default is now."""
        value, faults = (None, []) if record is None else as_json(self._stream.schema.root, record)
        if faults:
            return Verdict("quarantined", tuple(faults))
        batch = self._batch(key.encode() if isinstance(key, str) else key, value, at)
        state = StateTransaction(lambda keys: {key: self._state[key] for key in keys if key in self._state})
        outputs = self._gate.process(batch, {0: state})[0].outputs
        self._state |= state.changes
        for *_, headers in outputs[self._topics.validated]:
            return Verdict(
                "accepted", (), _names(headers), h.text_of(headers, h.GEOHASH), _names(headers, h.OBSERVED)
            )
        for *_, headers in outputs[self._topics.quarantine]:
            listed = msgspec.json.decode(h.text_of(headers, h.VIOLATIONS) or "[]")
            violations = tuple(Violation(one["rule"], one["field"], one["message"]) for one in listed)
            return Verdict("quarantined", violations, _names(headers))
        return Verdict("duplicate")

    def _batch(self, key: bytes | None, value: bytes | None, at: datetime | None) -> RecordBatch:
        time = round(at.timestamp() * 1000) if at else now_ms()
        return RecordBatch(
            topics=[self._topics.raw],
            partitions=[0],
            offsets=[next(self._offsets)],
            keys=[key],
            values=[value],
            headers=[[JSON_HEADER]],
            timestamps=[time],
            stamped=np.ones(1, dtype=bool),
            time=time,
        )


def _names(headers: h.Headers, name: str = h.DEGRADED) -> tuple[str, ...]:
    return tuple(filter(None, (h.text_of(headers, name) or "").split(",")))


def dry_run_gate(stream: Stream, catalog: Catalog, lookup: Lookup) -> Gate:
    """The gate of an applied stream, with no rate limits and no mask. It writes nothing to the catalog."""
    manifest, inference = catalog.applied_manifest(stream), HomeInference(stream, catalog, dry_run=True)
    decoder, versions = stream.decoder(manifest.schema_id, lookup), versions_of(stream, manifest, lookup)
    return Gate(stream, manifest, decoder, versions=versions, inference=inference)


def broken_rules(
    stream: Stream, batch: RecordBatch, lookup: Lookup, *, enforce: bool = True
) -> list[frozenset[tuple[str, str]]]:
    """By the gate's own stages for this one version, with no state from before the sample."""
    alone = stream.pipeline.model_copy(update={"previous": None, "masked": None})
    gate = offline_gate(replace(stream, pipeline=alone, previous=None), lookup)
    arrivals = receive(batch, gate.manifest, {})
    verdicts = _SampleVerdicts(arrivals.slots, observing=not enforce)
    forms, homes = gate.screen(arrivals, verdicts)
    if gate.stream.keeps_state:
        for machine in machines_of(forms, verdicts):
            verdicts.excused[machine.rule.name] = _first_moves(machine, arrivals, homes, verdicts)
        identify(forms, arrivals, homes, {0: StateTransaction(lambda _: {})}, verdicts)
    return [
        frozenset((one.rule, one.field) for one in verdicts.violations.get(position, ()))
        for position in range(len(batch))
    ]


class _SampleVerdicts(BatchVerdicts):
    def __init__(self, slots: NDArray[np.intp], *, observing: bool) -> None:
        super().__init__(slots, observing=observing)
        #: By rule: the positions that pass it whatever the gate says.
        self.excused: dict[str, set[int]] = {}

    def breach(self, position: int, violations: list[Violation]) -> bool:
        standing = [one for one in violations if position not in self.excused.get(one.rule, ())]
        return not standing or super().breach(position, standing)


def _first_moves(
    machine: BatchTransitions, arrivals: Arrivals, homes: list[bytes | None], verdicts: BatchVerdicts
) -> set[int]:
    """Each key's first move, if it may follow a state from before the sample."""
    firsts: dict[bytes | None, int] = {}
    for position in verdicts.having(ACCEPTED).tolist():
        if machine.codes[position] is not None or arrivals.batch.values[position] is None:
            firsts.setdefault(homes[position], position)
    last = arrivals.times.min() + machine.rule.lifetime_ms
    return {position for position in firsts.values() if arrivals.times[position] <= last}
