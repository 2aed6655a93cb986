"""Erasing records from the quarantine topic, such that neither a replay nor a seek brings them back."""

import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from headrace.client import headers as h
from headrace.client.manifest import HEARING_SECONDS
from headrace.errors import Refused
from headrace.ops.quarantine.access import Quarantine
from headrace.ops.quarantine.closing import require_reason
from headrace.ops.quarantine.following import Follower, inbox_sender, send_commands
from headrace.ops.quarantine.held import arrivals_in
from headrace.ops.quarantine.selection import Chooser
from headrace.pipelines.engine.batch import OFFSET_BITS
from headrace.pipelines.gate.erasures import Erasures, Source
from headrace.pipelines.gate.mover import Mover
from headrace.scans import Partition

#: A record's source and first arrival, which all its attempts and commands carry.
_Arrival = tuple[bytes | None, bytes | None]


def erase_records(chooser: Chooser, reason: str) -> dict[str, Any]:
    """Every attempt of each chosen record goes. If it is interrupted, nothing else is lost: run it again."""
    require_reason(reason, "erase")
    quarantine = chooser.quarantine
    if quarantine.topic.name not in quarantine.manifest.own_topics:
        raise Refused(f"{quarantine.topic.name} is not ours, so we delete nothing from it; ask its owner")
    with closing(Mover(quarantine.cluster, quarantine.manifest)) as mover:
        chosen, sources = _choose(chooser)
        if not chosen:
            return {"erased": 0, "waiting": None}
        quarantine.audit("erase", records=len(chosen), listed=True, reason=reason, **chooser.recorded())
        _list(quarantine, sources)
        cuts, waiting = _close(quarantine, chosen)
        mover.cut(cuts, lambda named: _arrival(named) in chosen)
    return {"erased": len(chosen), "waiting": waiting}


def _choose(chooser: Chooser) -> tuple[set[_Arrival], set[Source]]:
    chosen, sources, raw = set[_Arrival](), set[Source](), chooser.quarantine.manifest.topics.raw
    for records in chooser.chosen(closed_too=True):
        for held in records:
            chosen.add(_arrival(held.named))
            topic, partition, offset = held.source
            if topic == raw:
                sources.add((partition << OFFSET_BITS | offset, int(held.named[h.TIMESTAMP])))
    return chosen, sources


def _list(quarantine: Quarantine, sources: set[Source]) -> None:
    """Tells the gate. After a seek it may be reading them again, so it is given time to hear of it."""
    Erasures().add(quarantine.catalog, quarantine.manifest, sources)
    if len(quarantine.catalog.get(quarantine.name).moves) > 1:
        time.sleep(2 * HEARING_SECONDS)


def _close(quarantine: Quarantine, chosen: set[_Arrival]) -> tuple[dict[Partition, int], str | None]:
    """Goes on until no replay can bring one of them back. Gives the offsets below which they all lie."""
    follower, told = Follower(quarantine), set[tuple[int, int]]()
    while True:
        waiting = follower.wait()["waiting"]
        if not _on_their_way(quarantine, chosen):
            before, cuts = len(told), _close_open(quarantine, chosen, told)
            if len(told) == before:
                return cuts, waiting if told else None
        elif waiting:
            raise Refused(f"a replay of these records is queued ({waiting}); erase them after it")


def _close_open(
    quarantine: Quarantine, chosen: set[_Arrival], told: set[tuple[int, int]]
) -> dict[Partition, int]:
    cuts: dict[Partition, int] = {}
    with inbox_sender(quarantine) as sender:
        for portion in quarantine.read(quarantine.register(), quarantine.spans()):
            records = [held for held in portion if _arrival(held.named) in chosen]
            cuts |= {Partition(quarantine.topic.name, held.slot): held.offset + 1 for held in records}
            # The topic can be ahead of the register, so those that look closed are told too.
            untold = [held for held in records if (held.slot, held.number) not in told]
            send_commands(quarantine, sender, untold, "erase")
            told.update((held.slot, held.number) for held in untold)
    return cuts


def _on_their_way(quarantine: Quarantine, chosen: set[_Arrival]) -> bool:
    cluster, manifest = quarantine.cluster, quarantine.manifest
    spans = cluster.spans(cluster.topic(manifest.topics.inbox).partitions)
    read = {partition: one.offset for partition, one in cluster.committed(manifest.group, spans).items()}
    unread = {p: range(max(span.start, read.get(p, 0)), span.stop) for p, span in spans.items()}
    return any(
        (source.encode(), arrived.encode()) in chosen and (command is None or command.action == "replay")
        for source, arrived, command in arrivals_in(cluster.read(unread), manifest.partitions)
    )


def _arrival(named: Mapping[str, bytes | None]) -> _Arrival:
    return named.get(h.SOURCE), named.get(h.ARRIVED)
