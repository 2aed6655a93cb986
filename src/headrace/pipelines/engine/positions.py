"""Where a slot reads on from. The ledger decides; the group's offsets mirror it, for fencing and tools."""

import logging
from collections.abc import Mapping

from confluent_kafka import TopicPartition
from msgspec.structs import replace

from headrace.client.manifest import OLDEST, Place
from headrace.cluster import Cluster, Committed
from headrace.errors import Refused
from headrace.pipelines.engine.plan import Wiring
from headrace.pipelines.ledger import Entry
from headrace.scans import Partition

log = logging.getLogger(__name__)

_MARK = "headrace/1 moves="


class Gap(Refused):
    """Records that were never judged are gone from an input. Only a person can decide to go on."""


def resumed(
    cluster: Cluster, wiring: Wiring, slot: int, entry: Entry | None, committed: Mapping[Partition, Committed]
) -> Entry:
    """`entry` with the moves that it has not seen applied, and a position for every input."""
    inputs = wiring.inputs(slot)
    ours = {p: committed[p] for p in inputs if p in committed and committed[p].metadata.startswith(_MARK)}
    if entry is None:
        moves = min((int(one.metadata.removeprefix(_MARK)) for one in ours.values()), default=0)
        entry = at(Entry(moves=moves), {partition: one.offset for partition, one in ours.items()})
    offsets = entry.offsets
    for partition in inputs:
        if partition in committed and offsets.get(partition) not in (None, committed[partition].offset):
            log.warning(
                "%s: the group's offset was changed; going by the ledger. Use `headrace seek`", partition
            )
    moved = entry.moved(wiring.moves)
    offsets = {partition: moved.get(partition, 0) for partition in inputs}
    offsets |= cluster.starts(partition for partition in inputs if offsets[partition] == OLDEST)
    return at(replace(entry, moves=len(wiring.moves)), offsets)


def at(entry: Entry, offsets: Mapping[Partition, int]) -> Entry:
    return replace(entry, positions=tuple(Place(*partition, offset) for partition, offset in offsets.items()))


def for_group(entry: Entry) -> list[TopicPartition]:
    return [TopicPartition(*place, metadata=f"{_MARK}{entry.moves}") for place in entry.positions]


def mirrored(entry: Entry, committed: Mapping[Partition, Committed]) -> bool:
    return all(committed.get(p) == (offset, f"{_MARK}{entry.moves}") for p, offset in entry.offsets.items())


def current(wiring: Wiring, committed: Mapping[Partition, Committed]) -> dict[Partition, int]:
    """The group's offsets, less those that a seek has overtaken or that someone else wrote."""
    return {p: one.offset for p, one in committed.items() if one.metadata == f"{_MARK}{len(wiring.moves)}"}


def require_no_gap(cluster: Cluster, offsets: Mapping[Partition, int]) -> None:
    gaps = []
    for partition, span in cluster.spans(list(offsets)).items():
        offset = offsets[partition]
        if offset < span.start:
            gaps.append(
                f"offsets {offset} to {span.start - 1} of {partition} were deleted before they were read"
            )
        elif offset > span.stop:
            gaps.append(f"{partition} was read up to offset {offset} and now ends at {span.stop}")
    if gaps:
        raise Gap(f"{'; '.join(gaps)}. To go on without them, run `headrace seek STREAM past-gap`")
