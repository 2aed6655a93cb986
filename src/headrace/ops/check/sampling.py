"""A candidate tried on a stream's recent raw records. Only counts leave here, and no value."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
from confluent_kafka import Message
from numpy.typing import NDArray

from headrace.client import headers as h
from headrace.client.catalog import Catalog
from headrace.client.manifest import Topics
from headrace.cluster import Cluster
from headrace.contracts.stream import Stream
from headrace.ops.bench import offline_gate
from headrace.ops.check.report import Impact, RuleImpact
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.gate.arrivals import Arrivals, receive
from headrace.pipelines.gate.identity import identify, machines_of
from headrace.pipelines.gate.moves import Machine
from headrace.pipelines.gate.verdicts import ACCEPTED, Verdicts
from headrace.pipelines.state.overlay import Overlay
from headrace.scans import Scanner, offset_of, partition_of
from headrace.schemas.registry import Registry
from headrace.schemas.violation import Violation

#: The rules that one record breaks, each with its field.
Broken = frozenset[tuple[str, str]]


def recent(cluster: Cluster, name: str, count: int) -> list[Message]:
    """The newest of a topic, oldest first. Empty if there is no such topic."""
    if not (topic := cluster.topics([name]).get(name)):
        return []
    with closing(Scanner(cluster.env)) as scanner:
        last = scanner.last(cluster.spans(topic.partitions), count, wait=False)
    return sorted((one for found in last.values() for one in found), key=Message.timestamp)[-count:]


def impact(old: Stream | None, new: Stream, catalog: Catalog, registry: Registry, count: int) -> Impact:
    """With no old version to judge by, what the gate has quarantined does not count as more."""
    topics = Topics.of(old or new, catalog.cluster.env.prefix)
    messages = recent(catalog.cluster, topics.raw, count)
    after = _judged(new, messages, registry)
    if old and old.observes and not new.observes:
        before = _judged(old, messages, registry, enforce=False)
    elif old:
        before = _judged(old, messages, registry)
    else:
        held = h.read_headers(recent(catalog.cluster, topics.quarantine, 2 * count))[0]
        sources = {h.text_of(headers, h.SOURCE) for headers in held}
        named = (f"{partition_of(one)}:{offset_of(one)}" for one in messages)
        before = [now if source in sources else frozenset() for source, now in zip(named, after, strict=True)]
    return _difference(before, after)


def _difference(before: list[Broken], after: list[Broken]) -> Impact:
    more = [now for was, now in zip(before, after, strict=True) if now and not was]
    fewer = [was for was, now in zip(before, after, strict=True) if was and not now]
    gained, lost = (Counter(rule for broken in side for rule in broken) for side in (more, fewer))
    rules = (RuleImpact(*rule, gained[rule], lost[rule]) for rule in sorted(gained.keys() | lost.keys()))
    return Impact(len(after), len(more), len(fewer), tuple(sorted(rules, key=lambda one: -one.more)))


def _judged(
    stream: Stream, messages: list[Message], registry: Registry, *, enforce: bool = True
) -> list[Broken]:
    """Of two versions, a record is taken for the one that it fits better."""
    verdicts = (_broken(version, messages, registry, enforce) for version in stream.versions)
    return [min(each, key=len) for each in zip(*verdicts, strict=True)] if messages else []


def _broken(stream: Stream, messages: list[Message], registry: Registry, enforce: bool) -> list[Broken]:
    """By the gate's own stages for this one version, with no state from before the sample."""
    alone = stream.pipeline.model_copy(update={"previous": None, "masked": None})
    gate = offline_gate(replace(stream, pipeline=alone, previous=None), registry.schema)
    arrivals = receive(Batch.of(messages), gate.manifest, {})
    verdicts = _SampleVerdicts(arrivals.slots, observing=not enforce)
    forms, homes = gate.screen(arrivals, verdicts)
    if gate.stream.keeps_state:
        for machine in machines_of(forms, verdicts):
            verdicts.excused[machine.rule.name] = _first_moves(machine, arrivals, homes, verdicts)
        identify(forms, arrivals, homes, {0: Overlay(lambda _: {})}, verdicts)
    return [
        frozenset((one.rule, one.field) for one in verdicts.violations.get(position, ()))
        for position in range(len(messages))
    ]


class _SampleVerdicts(Verdicts):
    def __init__(self, slots: NDArray[np.intp], *, observing: bool) -> None:
        super().__init__(slots, observing=observing)
        #: By rule: the positions that pass it whatever the gate says.
        self.excused: dict[str, set[int]] = {}

    def breach(self, position: int, violations: list[Violation]) -> bool:
        standing = [one for one in violations if position not in self.excused.get(one.rule, ())]
        return not standing or super().breach(position, standing)


def _first_moves(
    machine: Machine, arrivals: Arrivals, homes: list[bytes | None], verdicts: Verdicts
) -> set[int]:
    """Each key's first move, if it may follow a state from before the sample."""
    firsts: dict[bytes | None, int] = {}
    for position in verdicts.having(ACCEPTED).tolist():
        if machine.codes[position] is not None or arrivals.batch.values[position] is None:
            firsts.setdefault(homes[position], position)
    last = arrivals.times.min() + machine.rule.lifetime_ms
    return {position for position in firsts.values() if arrivals.times[position] <= last}
