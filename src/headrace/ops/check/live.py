"""What only an environment can say: its registry's verdict, and who reads a stream. Writes nothing.

A candidate tried on a stream's recent raw records. Only counts leave here, and no value.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np
from confluent_kafka import Message
from numpy.typing import NDArray

from headrace.catalog.catalog import Catalog
from headrace.catalog.manifest import StreamTopics
from headrace.contracts.stream import Stream
from headrace.core.errors import Refused
from headrace.kafka import headers as h
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import offset_of, partition_of
from headrace.kafka.scanner import Scanner
from headrace.ops.check.report import CheckFinding, RuleImpact, SampleImpact
from headrace.pipelines.gate.batch import ACCEPTED, Arrivals, BatchVerdicts, receive
from headrace.pipelines.gate.offline import offline_gate
from headrace.pipelines.gate.stages.dedupe import identify, machines_of
from headrace.pipelines.gate.stages.transitions import BatchTransitions
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.state.changes import StateTransaction
from headrace.schemas.model.violations import Violation
from headrace.schemas.registry import Registry


def live_remarks(stream: Stream, catalog: Catalog, registry: Registry) -> Iterator[CheckFinding]:
    env, manifest = catalog.cluster.env, catalog.find(stream.name)
    topics, applied = StreamTopics.of(stream, env.prefix), manifest.editions if manifest else {}
    # A new major version is expected not to fit, and `apply` makes room for it.
    if not stream.previous or stream.major in applied:
        yield from _verdict(stream, registry, f"{topics.raw}-value", env.name)
    for version in stream.versions:
        if edition := applied.get(version.major):
            yield from _undeclared(version, catalog, edition.validated)
        elif version is stream.versions[-1]:
            yield from _undeclared(version, catalog, topics.validated)


def _verdict(stream: Stream, registry: Registry, subject: str, env: str) -> Iterator[CheckFinding]:
    try:
        fits = registry.find(subject, stream.schema) is not None or registry.compatible(
            subject, stream.schema
        )
    except Refused:
        fits = False
    if not fits:
        message = f"the registry of {env} finds the schema incompatible with the subject {subject}"
        fix = "make the change compatible, or make it a new major version"
        yield CheckFinding(
            stream.pipeline.schema_file, 1, "error", "registry", message, fix, breaks=("producers",)
        )


def _undeclared(stream: Stream, catalog: Catalog, name: str) -> Iterator[CheckFinding]:
    cluster, prefix = catalog.cluster, catalog.cluster.env.prefix
    known = ["headrace.*", *(group for one in stream.contract.consumers for group in one.groups)]
    place, topic = stream.contract.source["customProperties"].place, cluster.topics([name]).get(name)
    for group in sorted(cluster.group_offsets(topic)) if topic else ():
        if not any(fnmatchcase(spelt, one) for one in known for spelt in (group, group.removeprefix(prefix))):
            message = f"the consumer group {group} reads {name}, and nobody has declared it"
            yield CheckFinding(place.file, place.line, "warning", "consumer", message, "add it to consumers")


#: The rules that one record breaks, each with its field.
Broken = frozenset[tuple[str, str]]


def recent(cluster: Cluster, name: str, count: int) -> list[Message]:
    """The newest of a topic, oldest first. Empty if there is no such topic."""
    if not (topic := cluster.topics([name]).get(name)):
        return []
    with closing(Scanner(cluster.env)) as scanner:
        last = scanner.last(cluster.spans(topic.partitions), count, wait=False)
    return sorted((one for found in last.values() for one in found), key=Message.timestamp)[-count:]


def impact(old: Stream | None, new: Stream, catalog: Catalog, registry: Registry, count: int) -> SampleImpact:
    """With no old version to judge by, what the gate has quarantined does not count as more."""
    topics = StreamTopics.of(old or new, catalog.cluster.env.prefix)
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


def _difference(before: list[Broken], after: list[Broken]) -> SampleImpact:
    more = [now for was, now in zip(before, after, strict=True) if now and not was]
    fewer = [was for was, now in zip(before, after, strict=True) if was and not now]
    gained, lost = (Counter(rule for broken in side for rule in broken) for side in (more, fewer))
    rules = (RuleImpact(*rule, gained[rule], lost[rule]) for rule in sorted(gained.keys() | lost.keys()))
    return SampleImpact(len(after), len(more), len(fewer), tuple(sorted(rules, key=lambda one: -one.more)))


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
    arrivals = receive(RecordBatch.of(messages), gate.manifest, {})
    verdicts = _SampleVerdicts(arrivals.slots, observing=not enforce)
    forms, homes = gate.screen(arrivals, verdicts)
    if gate.stream.keeps_state:
        for machine in machines_of(forms, verdicts):
            verdicts.excused[machine.rule.name] = _first_moves(machine, arrivals, homes, verdicts)
        identify(forms, arrivals, homes, {0: StateTransaction(lambda _: {})}, verdicts)
    return [
        frozenset((one.rule, one.field) for one in verdicts.violations.get(position, ()))
        for position in range(len(messages))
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
