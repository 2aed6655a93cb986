"""Erasing records from the quarantine topic, such that neither a replay nor a seek brings them back."""

import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from headrace.catalog.erasures import ErasedSource, Erasures
from headrace.catalog.manifest import MANIFEST_MAX_AGE_SECONDS
from headrace.core.errors import Refused
from headrace.kafka import headers as h
from headrace.kafka.records import OFFSET_BITS, Partition
from headrace.ops.quarantine.commands import CommandTracker, inbox_sender, require_reason, send_commands
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.quarantine.record import parse_inbox
from headrace.ops.quarantine.selection import RecordSelector
from headrace.pipelines.gate.quarantine_deletion import QuarantineDeleter

#: A record's source and first arrival, which all its attempts and commands carry.
_Arrival = tuple[bytes | None, bytes | None]


def erase_records(selector: RecordSelector, reason: str) -> dict[str, Any]:
    """Every attempt of each chosen record goes. If it is interrupted, nothing else is lost: run it again."""
    require_reason(reason, "erase")
    quarantine = selector.quarantine
    if quarantine.topic.name not in quarantine.manifest.own_topics:
        raise Refused(f"{quarantine.topic.name} is not ours, so we delete nothing from it; ask its owner")
    with closing(QuarantineDeleter(quarantine.cluster, quarantine.manifest)) as mover:
        selected, sources = _choose(selector)
        if not selected:
            return {"erased": 0, "waiting": None}
        quarantine.audit("erase", records=len(selected), listed=True, reason=reason, **selector.recorded())
        _list(quarantine, sources)
        cuts, waiting = _close(quarantine, selected)
        mover.cut(cuts, lambda named: _arrival(named) in selected)
    return {"erased": len(selected), "waiting": waiting}


def _choose(selector: RecordSelector) -> tuple[set[_Arrival], set[ErasedSource]]:
    selected, sources, raw = set[_Arrival](), set[ErasedSource](), selector.quarantine.manifest.topics.raw
    for records in selector.selected(include_closed=True):
        for record in records:
            selected.add(_arrival(record.named))
            topic, partition, offset = record.source
            if topic == raw:
                sources.add((partition << OFFSET_BITS | offset, int(record.named[h.TIMESTAMP])))
    return selected, sources


def _list(quarantine: Quarantine, sources: set[ErasedSource]) -> None:
    """Tells the gate. After a seek it may be reading them again, so it is given time to hear of it."""
    Erasures().add(quarantine.catalog, quarantine.manifest, sources)
    if len(quarantine.catalog.get(quarantine.name).moves) > 1:
        time.sleep(2 * MANIFEST_MAX_AGE_SECONDS)


def _close(quarantine: Quarantine, selected: set[_Arrival]) -> tuple[dict[Partition, int], str | None]:
    """Goes on until no replay can bring one of them back. Gives the offsets below which they all lie."""
    follower, told = CommandTracker(quarantine), set[tuple[int, int]]()
    while True:
        waiting = follower.wait()["waiting"]
        if not _on_their_way(quarantine, selected):
            before, cuts = len(told), _close_open(quarantine, selected, told)
            if len(told) == before:
                return cuts, waiting if told else None
        elif waiting:
            raise Refused(f"a replay of these records is queued ({waiting}); erase them after it")


def _close_open(
    quarantine: Quarantine, selected: set[_Arrival], told: set[tuple[int, int]]
) -> dict[Partition, int]:
    cuts: dict[Partition, int] = {}
    with inbox_sender(quarantine) as sender:
        for portion in quarantine.read(quarantine.open_set(), quarantine.spans()):
            records = [record for record in portion if _arrival(record.named) in selected]
            cuts |= {Partition(quarantine.topic.name, record.slot): record.offset + 1 for record in records}
            # The topic can be ahead of the register, so those that look closed are told too.
            untold = [record for record in records if (record.slot, record.number) not in told]
            send_commands(quarantine, sender, untold, "erase")
            told.update((record.slot, record.number) for record in untold)
    return cuts


def _on_their_way(quarantine: Quarantine, selected: set[_Arrival]) -> bool:
    cluster, manifest = quarantine.cluster, quarantine.manifest
    spans = cluster.spans(cluster.topic(manifest.topics.inbox).partitions)
    read = {partition: one.offset for partition, one in cluster.committed(manifest.group, spans).items()}
    unread = {p: range(max(span.start, read.get(p, 0)), span.stop) for p, span in spans.items()}
    return any(
        (source.encode(), arrived.encode()) in selected and (command is None or command.action == "replay")
        for source, arrived, command in parse_inbox(cluster.read(unread), manifest.partitions)
    )


def _arrival(named: Mapping[str, bytes | None]) -> _Arrival:
    return named.get(h.SOURCE), named.get(h.ARRIVED)
