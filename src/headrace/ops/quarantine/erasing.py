"""Erasing records. Kafka deletes only from the front, so the others there are written again first."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from confluent_kafka import TopicPartition

from headrace import kafka
from headrace.client import headers as h
from headrace.errors import Refused
from headrace.ops.quarantine.access import Quarantine
from headrace.ops.quarantine.closing import require_reason
from headrace.ops.quarantine.following import Follower, inbox_sender, send_commands
from headrace.ops.quarantine.held import arrivals_in, message_portions
from headrace.ops.quarantine.selection import Chooser
from headrace.pipelines.engine.plan import Output
from headrace.pipelines.engine.transactions import Writer
from headrace.scans import Partition, offset_of

#: A record's source and first arrival, which all its attempts and commands carry.
_Arrival = tuple[bytes | None, bytes | None]


def erase_records(chooser: Chooser, reason: str) -> dict[str, Any]:
    """Every attempt of each chosen record goes. If it is interrupted, nothing else is lost: run it again."""
    require_reason(reason, "erase")
    quarantine = chooser.quarantine
    if quarantine.topic.name not in quarantine.manifest.own_topics:
        raise Refused(f"{quarantine.topic.name} is not ours, so we delete nothing from it; ask its owner")
    with closing(_Mover(quarantine)) as mover:
        chosen = {_arrival(held.named) for records in chooser.chosen(closed_too=True) for held in records}
        if not chosen:
            return {"erased": 0, "waiting": None}
        quarantine.audit("erase", records=len(chosen), reason=reason, **chooser.recorded())
        cuts, waiting = _close(quarantine, chosen)
        mover.cut(cuts, chosen)
    return {"erased": len(chosen), "waiting": waiting}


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


class _Mover:
    """A newer one fences this one off, and goes on from the offsets that were committed with the copies.

    So no record is copied twice, and none that one erasure has passed over is brought back by another.
    """

    def __init__(self, quarantine: Quarantine) -> None:
        self._cluster, self._topic = quarantine.cluster, quarantine.topic.name
        self._group, most = f"{quarantine.manifest.group}:erase", quarantine.manifest.limits.quarantine_bytes
        self._writer = Writer(self._cluster.env, self._group, most, most)
        self._member = kafka.consumer(self._cluster.env, self._group)

    def cut(self, cuts: Mapping[Partition, int], chosen: set[_Arrival]) -> None:
        committed = self._cluster.committed(
            self._group, self._cluster.topic(self._topic).partitions, stable=True
        )
        moved = {p: one.offset for p, one in committed.items()}
        for partition, start in self._cluster.starts(cuts).items():
            span = range(max(start, moved.get(partition, 0)), cuts[partition])
            for portion in message_portions(self._cluster.read({partition: span})):
                copies: list[Output] = [
                    (one.value(), one.key(), partition.number, 0, _marked(headers or []))
                    for one, headers in zip(portion, h.read_headers(portion)[0], strict=True)
                    if _arrival(dict(headers or ())) not in chosen
                ]
                self._commit(copies, TopicPartition(*partition, offset_of(portion[-1]) + 1))
        self._cluster.trim({p: max(cuts.get(p, 0), moved.get(p, 0)) for p in {*cuts, *moved}})

    def close(self) -> None:
        self._writer.close()
        self._member.close()

    def _commit(self, copies: list[Output], reached: TopicPartition) -> None:
        self._writer.begin()
        self._writer.write(self._topic, copies)
        self._writer.send_offsets([reached], self._member.consumer_group_metadata())
        self._writer.commit()


def _arrival(named: Mapping[str, bytes | None]) -> _Arrival:
    return named.get(h.SOURCE), named.get(h.ARRIVED)


def _marked(headers: h.Headers) -> h.Headers:
    return [*(pair for pair in headers if pair[0] != h.MOVED), (h.MOVED, b"true")]
