"""Fetches the records that a stream's objectives need, and has them judged."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from headrace.client.catalog import Catalog
from headrace.client.manifest import Manifest
from headrace.contracts.counterparts import counterpart_fault
from headrace.contracts.objectives import Counterpart, Objective
from headrace.contracts.stream import Stream
from headrace.errors import InvalidFiles, Unreachable
from headrace.ops.monitor.backlog import unread
from headrace.ops.monitor.evidence import Evidence, Reading, Window
from headrace.ops.monitor.measures import NO_START
from headrace.ops.monitor.sampled import reconcile, threshold
from headrace.ops.monitor.samples import Validated
from headrace.pipelines.ledger import last_entries
from headrace.schemas.registry import Registry


class RecordJudge:
    def __init__(self, stream: Stream, streams: Mapping[str, Stream], catalog: Catalog) -> None:
        """Raises InvalidFiles for an objective that cannot be judged."""
        self._stream, self._streams, self._catalog = stream, streams, catalog
        self._registry = Registry(catalog.cluster.env.registry)
        kinds = ("metric", "expectation", "reconciliation")
        self._objectives = [one for one in stream.contract.objectives if one.kind in kinds]
        for objective in self._objectives:
            self._require_sound(objective)

    def judge(self, evidence: Evidence) -> dict[str, Reading]:
        """By name. An outage leaves these unknown, and the ledger's objectives go on."""
        readings = dict.fromkeys((one.name for one in self._objectives), NO_START)
        try:
            for length in {one.window_ms for one in self._objectives if not one.counterpart}:
                if window := evidence.windows.get(length):
                    readings.update(self._on_sample(length, window))
            for one in self._objectives:
                if one.counterpart:
                    readings[one.name] = self._reconciled(one, one.counterpart, evidence.now)
        except Unreachable:
            return dict.fromkeys(
                readings, Reading(None, None, "Kafka or the registry did not give the records")
            )
        return readings

    def _on_sample(self, length: int, window: Window) -> Iterator[tuple[str, Reading]]:
        due = [one for one in self._objectives if one.window_ms == length]
        sample = self._validated(self._stream).sample(window, max(one.least_records for one in due))
        yield from (
            (one.name, threshold(one, sample, window.count("accepted")))
            for one in due
            if one.kind == "metric"
        )
        if suite := [one for one in due if one.expectation]:
            from headrace.ops.monitor.expectations import expect

            yield from expect(suite, sample, self._stream.contract.personal).items()

    def _reconciled(self, objective: Objective, other: Counterpart, now: int) -> Reading:
        """Only over time in which both validated topics existed, and which both gates have passed."""
        manifests = [self._catalog.reading(one) for one in (self._stream, self._streams[other.stream])]
        end = now - other.delay_ms
        start = max(end - objective.window_ms, *(one.began for one in manifests))
        if behind := next((one.stream for one in manifests if self._is_behind(one, end)), None):
            return Reading(None, None, f"the gate of {behind} has not yet passed the window")
        sides = list(
            zip((self._stream, self._streams[other.stream]), other.sums or (None, None), strict=True)
        )
        ours, theirs = (self._validated(one).total(start, end, path) for one, path in sides)
        personal = any(path in one.contract.personal for one, path in sides)
        return reconcile(objective, other, ours, theirs, personal=personal)

    def _is_behind(self, manifest: Manifest, time: int) -> bool:
        cluster = self._catalog.cluster
        entries = last_entries(cluster, cluster.topic(manifest.topics.ledger).partitions, wait=False)
        return bool(unread(cluster, manifest, entries, time))

    def _validated(self, stream: Stream) -> Validated:
        return Validated(stream, self._catalog, self._registry)

    def _require_sound(self, objective: Objective) -> None:
        if objective.expectation:
            from headrace.ops.monitor.expectations import require_sound

            require_sound(self._stream, objective)
        elif objective.counterpart and (fault := counterpart_fault(objective.counterpart, self._streams)):
            raise InvalidFiles([replace(objective.place, message=fault)])
