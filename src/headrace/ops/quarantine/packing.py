"""From chosen records to replays that are ready to send. Nothing leaves until all are ready."""

from collections import Counter
from functools import partial
from typing import Any

from msgspec.structs import replace

from headrace.client import headers as h
from headrace.client.homes import home_partitions
from headrace.client.inferred import home_of
from headrace.client.sizes import record_bytes, room
from headrace.clock import now_ms
from headrace.durations import milliseconds
from headrace.ops.quarantine.access import Quarantine
from headrace.ops.quarantine.following import Progress
from headrace.ops.quarantine.held import Held
from headrace.ops.quarantine.later_versions import LaterVersions
from headrace.ops.quarantine.repairs import Repair
from headrace.ops.quarantine.rewriting import Rewriter, Unrepairable
from headrace.ops.quarantine.selection import Chooser
from headrace.ops.quarantine.showing import values_of
from headrace.ops.quarantine.spool import Parcel, Spool

_SAMPLE = 5
_GONE = "quarantined by reference, and the source no longer holds the record"
_TOO_BIG = "too big for the inbox; make it smaller with --set"
_OTHER_VERSION = "of the other major version; repair those by themselves, with --version"
_UNMET = "named in the file, and not open or not chosen"


class Packer:
    def __init__(self, chooser: Chooser, repair: Repair | None, spool: Spool) -> None:
        self._chooser, self._repair, self._spool = chooser, repair, spool
        self._quarantine, self._stream = chooser.quarantine, chooser.quarantine.stream
        self._rewriter = Rewriter(self._quarantine)
        self.later_versions = LaterVersions(self._quarantine)
        self._skipped: Counter[str] = Counter()
        self._old = self._restored = 0
        #: The first few that are repaired, before and after.
        self._sample: list[tuple[Held, Held]] = []
        self._any_moved = False

    def pack(self, progress: Progress) -> dict[str, Any]:
        """Fills the spool, and says what went into it and what did not."""
        seen = 0
        for records in self._chooser.chosen():
            self._add(list(filter(self._repair.covers, records)) if self._repair else records)
            progress("read", seen := seen + len(records), None)
        self._skipped[_UNMET] = self._repair.unmet() if self._repair else 0
        # One that `erase` is moving may have been read twice.
        selected = sum(1 for _ in self._spool.in_order()) if self._any_moved else self._spool.added
        notes = {"older_than_window": self._old, "repaired_before": self._restored}
        return {"selected": selected, "skipped": dict(+self._skipped), **notes}

    def sample(self) -> list[dict[str, Any]]:
        """Masked. It has unchanged records too, so it does not tell whether a hidden value was changed."""
        shown = partial(values_of, self._quarantine, display=self._chooser.display)
        return [
            dict(zip(("id", "before", "after"), (pair[0].id, *shown(pair)), strict=True))
            for pair in self._sample
        ]

    def _add(self, records: list[Held]) -> None:
        self._quarantine.make_whole(records)
        whole = [held for held in records if held.whole]
        self._skipped[_GONE] += len(records) - len(whole)
        ready = (
            self._repaired(whole, self._repair)
            if self._repair and whole
            else [(held, False) for held in whole]
        )
        most = room(self._quarantine.manifest.limits.inbox_bytes)
        fitting = [
            pair for pair in ready if record_bytes(pair[0].key, pair[0].value, pair[0].headers) <= most
        ]
        self._skipped[_TOO_BIG] += len(ready) - len(fitting)
        self._any_moved = self._any_moved or any(h.MOVED in held.named for held in whole)
        self._restored += sum(held.original is not None for held, _ in fitting)
        parcels = self._parcels(fitting)
        self.later_versions.note([held for held, _ in fitting], parcels)
        if self._stream.contract.primary_key:
            opened = now_ms() - milliseconds(self._stream.pipeline.dedupe.window)
            self._old += len([parcel for parcel in parcels if parcel.command.arrived < opened])
        self._spool.add(parcels)

    def _parcels(self, ready: list[tuple[Held, bool]]) -> list[Parcel]:
        owners = homes_of(self._quarantine, [held for held, _ in ready])
        homes = home_partitions(owners, self._quarantine.manifest.partitions)
        return [
            Parcel(
                held.key,
                held.value,
                held.headers,
                held.command("replay", changed),
                owner,
                held.slot if home < 0 else home,
            )
            for (held, changed), owner, home in zip(ready, owners, homes, strict=True)
        ]

    def _repaired(self, records: list[Held], repair: Repair) -> list[tuple[Held, bool]]:
        """Those that could be repaired, and whether each was changed."""
        values, headers = [held.value for held in records], [held.headers for held in records]
        others = set[int]()
        for version in self._quarantine.versions:
            if version is not self._quarantine:
                others = set(range(len(records))) - version.of_other_version(values, headers)
        self._skipped[_OTHER_VERSION] += len(others)
        records = [held for at, held in enumerate(records) if at not in others]
        decoded, ready = self._quarantine.decode(records), []
        for position, (held, changes) in enumerate(
            zip(records, repair.changes(records, decoded), strict=True)
        ):
            if isinstance(changes, Unrepairable):
                self._skipped[str(changes)] += 1
                continue
            try:
                before = replace(held) if len(self._sample) < _SAMPLE else None
                if changes:
                    self._rewriter.rewrite(held, changes, has_more=decoded.has_more(position))
                ready.append((held, bool(changes)))
                if before:
                    self._sample.append((before, held))
            except Unrepairable as reason:
                self._skipped[str(reason)] += 1
        return ready


def homes_of(quarantine: Quarantine, records: list[Held]) -> list[bytes | None]:
    if not (records and quarantine.stream.keeps_state):
        return [None] * len(records)
    home, homes = home_of(quarantine.catalog, quarantine.manifest), [held.key for held in records]
    if home.reads_values(homes):
        for version in quarantine.versions:
            homes = home.keys(version.decode(records), homes)
    return homes
