"""Each record's outcome. A duplicate leaves no trace, so it is named only when all else is ruled out."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from headrace.client.display import Display
from headrace.clock import show_time
from headrace.ops.quarantine import Quarantine
from headrace.ops.quarantine.held import Held
from headrace.ops.trace.evidence import Evidence, Likeness, Place
from headrace.ops.trace.search import Sent, searches_kafka_keys, sent_under
from headrace.pipelines.gate.cells import DISCARDED, DUPLICATED

MOST_RECORDS = 1_000

Fate = dict[str, Any]


def trace(
    quarantine: Quarantine, key: bytes, display: Display | None = None, *, since: int = 0
) -> dict[str, Any]:
    """The oldest raw records with this Kafka key or home key, from `since` on. Ready for JSON."""
    display = display or Display(quarantine.stream)
    cluster, raw = quarantine.cluster, quarantine.manifest.topics.raw
    notes = (
        []
        if searches_kafka_keys(quarantine, display)
        else ["Kafka keys may be personal, and only --reveal searches them"]
    )
    spans = cluster.spans(cluster.topic(raw).partitions)
    starts = cluster.offsets_at(list(spans), since) if since else {p: span.start for p, span in spans.items()}
    notes += [
        f"cannot tell what {partition} held before offset {span.start}: those records have expired"
        for partition, span in spans.items()
        if 0 < span.start == starts[partition]
    ]
    searched = {p: range(starts[p], spans[p].stop) for p in spans}
    found = (
        one for version in quarantine.versions for one in sent_under(key, version, display, searched, since)
    )
    records = heapq.nsmallest(MOST_RECORDS + 1, found, key=attrgetter("timestamp", "partition", "offset"))
    if records[MOST_RECORDS:]:
        notes.append(f"there are more; go on with --since {show_time(max(0, records.pop().timestamp))}")
    fates: dict[Sent, Fate] = {}
    for version in quarantine.versions:
        if own := [one for one in records if one.major == version.stream.major]:
            fates.update(_Fates(version, own, display).all())
    return {"records": [_described(raw, one) | fates[one] for one in records], "notes": notes}


class _Fates:
    def __init__(self, quarantine: Quarantine, records: list[Sent], display: Display) -> None:
        self._stream, self._manifest, self._records = quarantine.stream, quarantine.manifest, records
        self._evidence, self._hidden = Evidence(quarantine, records), display.personal

    def all(self) -> Iterator[tuple[Sent, Fate]]:
        evidence = self._evidence
        twins: defaultdict[Likeness, list[Sent]] = defaultdict(list)
        for one in self._records:
            if one in evidence.held:
                yield one, self._quarantined(one, evidence.held[one])
            else:
                twins[evidence.likeness(one)].append(one)
        for likeness, alike in twins.items():
            yield from self._of_twins(alike, evidence.accepted[likeness])

    def _of_twins(self, alike: list[Sent], places: list[Place]) -> Iterator[tuple[Sent, Fate]]:
        """Of equal records in one raw partition, the first are the accepted ones."""
        judged = [one for one in alike if not self._unsettled(one)]
        doubtful = len(judged) > len(places) and (
            len({one.partition for one in judged}) > 1 or any(map(self._maybe_skipped, judged))
        )
        accepted = dict(zip(judged, places, strict=False))
        for one in alike:
            if places and doubtful and one in judged:
                yield one, _cannot_tell(f"it or an equal record was accepted at {self._at(places[0])}")
            elif one in accepted:
                yield one, {"outcome": "accepted", "at": self._at(accepted[one])}
            else:
                yield one, self._unsettled(one) or self._traceless(one)

    def _unsettled(self, one: Sent) -> Fate | None:
        if not self._evidence.was_read(one):
            return {"outcome": "not yet read"}
        if one in self._evidence.in_inbox:
            return {"outcome": "not yet read", "why": "it is in the inbox, on its way home"}
        return None

    def _traceless(self, one: Sent) -> Fate:
        if self._maybe_skipped(one):
            return _cannot_tell("the stream's start or a seek may have skipped it")
        if not self._evidence.validated_is_whole(one):
            return _cannot_tell("validated records that may include it have expired")
        if not self._evidence.quarantine_is_whole(one):
            return _cannot_tell("quarantined records that may include it have been removed")
        if one.is_tombstone or one.fingerprint is None or not self._stream.contract.primary_key:
            return _cannot_tell("it cannot be a duplicate, and no output has it")
        return {"outcome": "duplicate"}

    def _maybe_skipped(self, one: Sent) -> bool:
        here = self._manifest.topics.raw, one.partition
        places = (place for move in self._manifest.moves for place in move.places)
        return any(place[:2] == here and place.offset > one.offset for place in places)

    def _quarantined(self, one: Sent, held: Held) -> Fate:
        history = {"violations": held.evidence(self._hidden), "id": held.id}
        if place := self._evidence.recovered.get(held.id):
            return {"outcome": "accepted", "at": self._at(place), "why": "on a replay", **history}
        fate = {"outcome": "quarantined", "open": bool(held.cell), "attempts": held.attempts, **history}
        if held.cell:
            return fate
        end = self._evidence.ends.get((held.slot, held.number))
        if end == DUPLICATED:
            return {"outcome": "duplicate", "why": "on a replay", **history}
        if end == DISCARDED:
            return fate | {"why": "discarded"}
        if one in self._evidence.in_inbox:
            return fate | {"why": "a command for it is under way"}
        if not self._evidence.validated_is_whole(one):
            return fate | {"why": "it may have been replayed, and since expired"}
        return fate | {"why": "no topic says how; an erasure may be under way"}

    def _at(self, place: Place) -> str:
        return f"{self._manifest.topics.validated}:{place[0]}:{place[1]}"


def _cannot_tell(why: str) -> Fate:
    return {"outcome": "cannot tell", "why": why}


def _described(raw: str, one: Sent) -> dict[str, Any]:
    return {"source": f"{raw}:{one.partition}:{one.offset}", "timestamp": one.timestamp, "value": one.shown}
