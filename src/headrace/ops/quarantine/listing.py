"""`quarantine list`: the open records, grouped by contract, rule, field and producer.

Two caches on disk make a repeated call quick: an index of the records, and an outline of the contract.
Neither holds a value or a message. Without a usable disk the call is only slower.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from headrace.catalog.ledger import label_of
from headrace.catalog.quarantine import (
    CHUNK,
    CLASSES,
    OF_ROW,
    QuarantineDeadlines,
    deadlines,
    row_state_of,
    since_of,
    unpack_chunk,
)
from headrace.config.stack_directory import data_directory
from headrace.config.units import milliseconds
from headrace.core.clock import now_ms, show_time
from headrace.kafka import headers as h
from headrace.kafka.records import Partition, spans_from
from headrace.kafka.scanner import Scanner
from headrace.ops.quarantine.reader import OpenSetSnapshot, Quarantine
from headrace.ops.quarantine.record import parse_quarantined

_INDEX_VERSION = 1
#: For each cell of a chunk: its FailureKind, counted from 1, and the offset of its record.
_ROW = np.dtype([("kind", "<u4"), ("offset", "<i8")])
#: An example costs a read from Kafka, so only this many of the largest groups get one.
_EXAMPLES = 12


class _GroupKey(NamedTuple):
    contract: str
    rule: str
    field: str
    producer: str


@dataclass
class _GroupStats:
    oldest: int = 2**63
    newest: int = 0
    classes: Counter[str | None] = field(default_factory=Counter)
    states: Counter[str | None] = field(default_factory=Counter)
    #: The slot and offset of one of its records.
    sample: tuple[int, int] = (0, 0)
    example: str | None = None


def list_quarantine(quarantine: Quarantine) -> dict[str, Any]:
    """For JSON, largest group first. A record that broke several rules counts in each of their groups."""
    outline = ContractOutline.current(quarantine)
    groups, states, missing = QuarantineIndex.current(quarantine).grouped(quarantine)
    ranked = sorted(groups.items(), key=lambda pair: (-pair[1].classes.total(), pair[0]))
    with closing(Scanner(quarantine.cluster.env)) as scanner:
        for key, group in ranked[:_EXAMPLES]:
            slot, offset = group.sample
            span = {Partition(quarantine.topic.name, slot): range(offset, offset + 1)}
            for (record,) in parse_quarantined(scanner.read(span)):
                shown = record.shown_violations(outline.hidden)
                group.example = next(v["message"] for v in shown if (v["rule"], v["field"]) == key[1:3])
    expiry = deadlines(quarantine.catalog, manifest := quarantine.catalog.get(quarantine.name))

    def by_state(counts: Counter[str | None]) -> dict[str, int]:
        return {state: counts[state] for state in ("stale", "superseded") if manifest.table}

    described = [_described(outline, key, group, expiry) | by_state(group.states) for key, group in ranked]
    return {"open": states.total(), **by_state(states), "missing": missing, "groups": described}


def _states(cells: NDArray[np.int64]) -> dict[str | None, int]:
    counts = Counter[str | None]()
    for bits, count in enumerate(np.bincount(cells // OF_ROW).tolist()):
        counts[row_state_of(bits * OF_ROW)] += count
    return counts


def _described(
    outline: "ContractOutline", key: _GroupKey, group: _GroupStats, expiry: QuarantineDeadlines | None
) -> dict[str, Any]:
    owner, within = outline.owners.get(key.rule, outline.owners[""])
    due = group.oldest + within if within else None
    return {
        **key._asdict(),
        "count": group.classes.total(),
        "oldest": show_time(group.oldest),
        "newest": show_time(group.newest),
        "age_seconds": max(0, now_ms() - group.oldest) // 1000,
        "owner": owner,
        "repair_by": show_time(due) if due else None,
        "overdue": bool(due and due < now_ms()),
        "classes": {kind: count for kind, count in group.classes.items() if kind and count},
        "example": group.example,
        "expires": show_time(expiry.of(group.oldest)) if expiry else None,
    }


class FailureKind(NamedTuple):
    contract: str
    producer: str
    #: The rule and field of each violation.
    broken: tuple[tuple[str, str], ...]


class QuarantineIndex(msgspec.Struct):
    """The FailureKind and offset of every record that may be open."""

    version: int
    #: The ids of the quarantine and open topics that it was built from.
    of: tuple[str, str]
    open_set: OpenSetSnapshot = msgspec.field(default_factory=OpenSetSnapshot)
    read_to: dict[int, int] = {}
    kinds: list[FailureKind] = []
    #: By slot and chunk: an array of _ROW.
    blocks: dict[tuple[int, int], bytearray] = {}

    @classmethod
    def current(cls, quarantine: Quarantine) -> Self:
        """Reads only what is new since it was last saved."""
        index = cls(_INDEX_VERSION, (quarantine.topic.id, quarantine.open_topic.id))
        with suppress(OSError, msgspec.DecodeError):
            saved = msgspec.msgpack.decode(_cache_path(quarantine, "").read_bytes(), type=cls)
            index = saved if (saved.version, saved.of) == (index.version, index.of) else index
        changed = index.open_set.catch_up(quarantine.cluster, quarantine.open_topic, quarantine.topic.id)
        if index._catch_up(quarantine) or changed:
            _save(quarantine, "", index)
        return index

    def grouped(
        self, quarantine: Quarantine
    ) -> tuple[dict[_GroupKey, _GroupStats], Counter[str | None], int]:
        """The groups, how many open records the topic holds in each row state, and how many it has lost."""
        starts = {p.number: at for p, at in quarantine.cluster.starts(quarantine.topic.partitions).items()}
        groups, found, total = defaultdict[_GroupKey, _GroupStats](_GroupStats), Counter[str | None](), 0
        chunks = ((slot, *chunk) for slot, one in self.open_set.slots.items() for chunk in one.chunks.items())
        for slot, chunk, packed in chunks:
            rows, cells = self._rows(slot, chunk), np.asarray(unpack_chunk(packed))
            present = (cells > 0) & (rows["kind"] > 0) & (rows["offset"] >= starts[slot])
            total += int((cells > 0).sum())
            for number in np.unique(rows["kind"][present]).tolist():
                alike, kind = present & (rows["kind"] == number), self.kinds[number - 1]
                own, sample = cells[alike], (slot, int(rows["offset"][alike][-1]))
                classes = dict(zip(CLASSES, np.bincount(own % len(CLASSES)).tolist(), strict=False))
                found.update(states := _states(own))
                for rule, path in kind.broken:
                    group = groups[_GroupKey(kind.contract, rule, path, kind.producer)]
                    group.classes.update(classes)
                    group.states.update(states)
                    group.oldest = min(group.oldest, int(since_of(own).min()))
                    group.newest, group.sample = max(group.newest, int(since_of(own).max())), sample
        return groups, found, total - found.total()

    def _rows(self, slot: int, chunk: int) -> NDArray[np.void]:
        if (slot, chunk) not in self.blocks:
            self.blocks[slot, chunk] = bytearray(CHUNK * _ROW.itemsize)
        return np.frombuffer(self.blocks[slot, chunk], _ROW)

    def _catch_up(self, quarantine: Quarantine) -> bool:
        spans, heads = quarantine.spans(), self.open_set.heads()

        def may_be_open(slot: int, chunk: int) -> bool:
            """The open set was read first, so the quarantine topic can be ahead of it."""
            return slot not in heads or chunk in heads[slot].live or chunk >= heads[slot].next // CHUNK

        unread = spans_from(spans, {p: self.read_to.get(p.number, 0) for p in spans})
        numbers = {kind: number for number, kind in enumerate(self.kinds, 1)}
        for batch in parse_quarantined(quarantine.cluster.read(unread)):
            for record in batch:
                chunk, cell = divmod(record.number, CHUNK)
                if may_be_open(record.slot, chunk):
                    broken = tuple((one.rule, one.field) for one in record.violations)
                    contract, producer = record.text(h.CONTRACT), label_of(record.named.get(h.PRODUCER))
                    number = numbers.setdefault(FailureKind(contract, producer, broken), len(numbers) + 1)
                    self._rows(record.slot, chunk)[cell] = number, record.offset
        self.kinds, self.read_to = list(numbers), {p.number: span.stop for p, span in spans.items()}
        self.blocks = {place: block for place, block in self.blocks.items() if may_be_open(*place)}
        return any(unread.values())


class ContractOutline(msgspec.Struct):
    """What a listing needs of a stream's contracts. Compiling those takes longer than all the rest."""

    #: The release that built it, and a digest of each file that it was built from.
    version: str
    files: dict[str, str]
    #: The personal paths.
    hidden: frozenset[str]
    #: By rule: its owner, and its repair target in milliseconds. The empty name stands for all other rules.
    owners: dict[str, tuple[str | None, int | None]]

    @classmethod
    def current(cls, quarantine: Quarantine) -> Self:
        workspace, release = quarantine.workspace, version("headrace")
        pipeline_file = workspace.pipeline_file(quarantine.name)
        with suppress(OSError, msgspec.DecodeError):
            saved = msgspec.msgpack.decode(_cache_path(quarantine, ".outline").read_bytes(), type=cls)
            same_source = saved.version == release and pipeline_file in saved.files
            if same_source and saved.files == _digests(workspace.root, saved.files):
                return saved
        names = [
            file
            for one in quarantine.current.versions
            for file in (one.pipeline.contract, *one.pipeline.schema_files, *one.schema.imports)
        ]
        # The contracts are read again after the digests, so that an edit in between invalidates the cache.
        files = _digests(workspace.root, [pipeline_file, *names])
        contracts = [one.contract for one in reversed(workspace.stream(quarantine.name).versions)]
        owners = {
            rule: (owner, milliseconds(within) if within else None)
            for contract in contracts
            for rule in ("", *contract.owners)
            for owner, within in [contract.responsible(rule)]
        }
        outline = cls(release, files, frozenset().union(*(one.personal for one in contracts)), owners)
        _save(quarantine, ".outline", outline)
        return outline


def _cache_path(quarantine: Quarantine, suffix: str) -> Path:
    """In a governed environment it lies outside the approved files, whose folder changes with each change."""
    cache = quarantine.cluster.env.cache
    root = cache.parent if cache else quarantine.workspace.root
    return data_directory(root) / "quarantine" / (quarantine.topic.id + suffix)


def _save(quarantine: Quarantine, suffix: str, cache: msgspec.Struct) -> None:
    with suppress(OSError):
        (path := _cache_path(quarantine, suffix)).parent.mkdir(exist_ok=True)
        with NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(msgspec.msgpack.encode(cache))
        os.replace(file.name, path)


def _digests(root: Path, files: Iterable[str]) -> dict[str, str]:
    return {file: xxhash.xxh3_128_hexdigest((root / file).read_bytes()) for file in files}
