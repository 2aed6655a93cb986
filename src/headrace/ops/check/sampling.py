"""A candidate tried on a stream's recent raw records. Only counts leave here, and no value."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
from confluent_kafka import Message

from headrace.client import headers as h
from headrace.client.catalog import Catalog
from headrace.client.homes import home_keys, key_of
from headrace.client.judging import place_faults, rule_faults
from headrace.client.manifest import Topics
from headrace.cluster import Cluster
from headrace.contracts.stream import Stream
from headrace.ops.check.report import Impact, RuleImpact
from headrace.scans import Scanner, offset_of, partition_of
from headrace.schemas.decoder import Decoded
from headrace.schemas.registry import Registry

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
    messages = [one for one in recent(catalog.cluster, topics.raw, count) if one.value() is not None]
    after = _judged(new, messages, registry)
    if old and old.observes and not new.observes:
        before = _judged(_without_rules(old), messages, registry)
    elif old:
        before = _judged(old, messages, registry)
    else:
        held = h.read_headers(recent(catalog.cluster, topics.quarantine, 2 * count))[0]
        sources = {h.text_of(headers, h.SOURCE) for headers in held}
        named = (f"{partition_of(one)}:{offset_of(one)}" for one in messages)
        before = [now if source in sources else frozenset() for source, now in zip(named, after, strict=True)]
    return _difference(before, after)


def _without_rules(stream: Stream) -> Stream:
    contract = replace(stream.contract, rules=(), transitions=(), forbids_unknown=False)
    return replace(stream, contract=contract, previous=stream.previous and _without_rules(stream.previous))


def _difference(before: list[Broken], after: list[Broken]) -> Impact:
    more = [now for was, now in zip(before, after, strict=True) if now and not was]
    fewer = [was for was, now in zip(before, after, strict=True) if was and not now]
    gained, lost = (Counter(rule for broken in side for rule in broken) for side in (more, fewer))
    rules = (RuleImpact(*rule, gained[rule], lost[rule]) for rule in sorted(gained.keys() | lost.keys()))
    return Impact(len(after), len(more), len(fewer), tuple(sorted(rules, key=lambda one: -one.more)))


def _judged(stream: Stream, messages: list[Message], registry: Registry) -> list[Broken]:
    """Of two versions, a record is taken for the one that it fits better."""
    verdicts = (_broken(version, messages, registry) for version in stream.versions)
    return [min(each, key=len) for each in zip(*verdicts, strict=True)] if messages else []


def _broken(stream: Stream, messages: list[Message], registry: Registry) -> list[Broken]:
    values, headers = [one.value() or b"" for one in messages], h.read_headers(messages)[0]
    decoded = stream.decoder(0, registry.schema).decode(values, headers)
    times = np.array([one.timestamp()[1] for one in messages], dtype=np.int64)
    found = (
        decoded.violations,
        rule_faults(stream, decoded, times)[0],
        place_faults(stream.pipeline.geohash, decoded),
    )
    broken = [
        frozenset((one.rule, one.field) for faults in found for one in faults.get(position, ()))
        for position in range(len(messages))
    ]
    for position, rule in _illegal_moves(stream, decoded, [one.key() for one in messages], broken):
        broken[position] |= {rule}
    return broken


def _illegal_moves(
    stream: Stream, decoded: Decoded, keys: list[bytes | None], broken: list[Broken]
) -> Iterator[tuple[int, tuple[str, str]]]:
    """A key's first record in the sample may follow any state, and a repeat is no move."""
    contract = stream.contract
    for rule in (one for one in contract.transitions if one.severity == "error"):
        homes, states = home_keys(contract, decoded, keys), key_of(decoded.frame, [rule.path]).to_list()
        last: dict[bytes | None, str] = {}
        seen: set[int] = set()
        for position, digest, state in zip(
            decoded.rows.tolist(), decoded.fingerprints().tolist(), states, strict=True
        ):
            home = homes[position]
            if broken[position] or None in (state, home) or (contract.primary_key and digest in seen):
                continue
            if home in last and (last[home], state.decode()) not in rule.moves:
                yield position, (rule.name, rule.path)
            else:
                last[home] = state.decode()
                seen.add(digest)
