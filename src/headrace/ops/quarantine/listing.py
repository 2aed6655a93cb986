"""What kind of trouble each open record is in, cached on disk. It holds no values and no messages.

The little that `list` needs of a contract, cached on disk: compiling one takes longer than the rest.

The open records, in groups.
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
from headrace.catalog.quarantine import CHUNK, CLASSES, deadlines, since_of
from headrace.config.stack_directory import data_directory
from headrace.config.units import milliseconds
from headrace.core.clock import now_ms, show_time
from headrace.kafka import headers as h
from headrace.kafka.records import Partition
from headrace.kafka.scanner import Scanner
from headrace.ops.quarantine.reader import OpenSetSnapshot, Quarantine
from headrace.ops.quarantine.record import QuarantinedRecord, parse_quarantined

_VERSION = 1
#: For each cell of a chunk: its kind, counted from 1, and where the topic holds its record.
ROW = np.dtype([("kind", "<u4"), ("offset", "<i8")])


class FailureKind(NamedTuple):
    contract: str
    producer: str
    #: Rules and fields.
    broken: tuple[tuple[str, str], ...]


class QuarantineIndex(msgspec.Struct):
    version: int
    #: The ids of the topics that it was made from.
    of: tuple[str, str]
    open_set: OpenSetSnapshot = msgspec.field(default_factory=OpenSetSnapshot)
    read_to: dict[int, int] = {}
    kinds: list[FailureKind] = []
    blocks: dict[tuple[int, int], bytearray] = {}

    @classmethod
    def current(cls, quarantine: Quarantine) -> Self:
        """Reads only what is new since the last time. Without a usable disk it is merely slower."""
        index = cls(_VERSION, (quarantine.topic.id, quarantine.open_topic.id))
        with suppress(OSError, msgspec.DecodeError):
            saved = msgspec.msgpack.decode(path_of(quarantine).read_bytes(), type=cls)
            index = saved if (saved.version, saved.of) == (index.version, index.of) else index
        news = index.open_set.catch_up(quarantine.cluster, quarantine.open_topic, quarantine.topic.id)
        if index._catch_up(quarantine) or news:
            with suppress(OSError):
                save(path_of(quarantine), index)
        return index

    def rows(self, slot: int, chunk: int) -> NDArray[np.void]:
        if (slot, chunk) not in self.blocks:
            self.blocks[slot, chunk] = bytearray(CHUNK * ROW.itemsize)
        return np.frombuffer(self.blocks[slot, chunk], ROW)

    def _catch_up(self, quarantine: Quarantine) -> bool:
        spans = quarantine.spans()
        unread = {p: range(max(s.start, self.read_to.get(p.number, 0)), s.stop) for p, s in spans.items()}
        numbers = {kind: number for number, kind in enumerate(self.kinds, 1)}
        for portion in parse_quarantined(quarantine.cluster.read(unread)):
            for record in filter(
                lambda record: self._may_be_open(record.slot, record.number // CHUNK), portion
            ):
                kind = numbers.setdefault(_kind_of(record), len(numbers) + 1)
                self.rows(record.slot, record.number // CHUNK)[record.number % CHUNK] = kind, record.offset
        self.kinds, self.read_to = list(numbers), {p.number: span.stop for p, span in spans.items()}
        self.blocks = {place: block for place, block in self.blocks.items() if self._may_be_open(*place)}
        return any(unread.values())

    def _may_be_open(self, slot: int, chunk: int) -> bool:
        """The register was read first, so the topic can be ahead of it."""
        head = self.open_set.slots[slot].head if slot in self.open_set.slots else None
        return head is None or chunk in head.live or chunk >= head.next // CHUNK


def _kind_of(record: QuarantinedRecord) -> FailureKind:
    broken = tuple((one.rule, one.field) for one in record.violations)
    return FailureKind(record.text(h.CONTRACT), label_of(record.named.get(h.PRODUCER)), broken)


def path_of(quarantine: Quarantine) -> Path:
    """Not among the approved files of a governed environment, which move with each change."""
    cache = quarantine.cluster.env.cache
    return (
        data_directory(cache.parent if cache else quarantine.workspace.root)
        / "quarantine"
        / quarantine.topic.id
    )


def save(path: Path, cache: msgspec.Struct) -> None:
    path.parent.mkdir(exist_ok=True)
    with NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(msgspec.msgpack.encode(cache))
    os.replace(file.name, path)


class ContractOutline(msgspec.Struct):
    #: The release that made it, and a digest of each file that it was made from.
    version: str
    files: dict[str, str]
    hidden: frozenset[str]
    #: Each rule's owner, and its repair target in milliseconds; for any other rule, under the empty name.
    owners: dict[str, tuple[str | None, int | None]]

    @classmethod
    def current(cls, quarantine: Quarantine) -> Self:
        workspace, path = quarantine.workspace, path_of(quarantine).with_suffix(".outline")
        with suppress(OSError, msgspec.DecodeError):
            saved = msgspec.msgpack.decode(path.read_bytes(), type=cls)
            alike = saved.version == version("headrace") and saved.files == _digests(
                workspace.root, saved.files
            )
            if alike and workspace.pipeline_file(quarantine.name) in saved.files:
                return saved
        outline = cls._made(quarantine)
        with suppress(OSError):
            save(path, outline)
        return outline

    @classmethod
    def _made(cls, quarantine: Quarantine) -> Self:
        """The digests are taken before the contract is read, so an edit meanwhile cannot pass for seen."""
        workspace, pipelines = quarantine.workspace, [one.pipeline for one in quarantine.loaded.versions]
        names = [file for one in pipelines for file in (one.contract, one.schema_file)]
        files = _digests(workspace.root, [workspace.pipeline_file(quarantine.name), *names])
        stream = workspace.stream(quarantine.name)
        contracts = [one.contract for one in reversed(stream.versions)]
        owners = {
            rule: (owner, milliseconds(within) if within else None)
            for contract in contracts
            for rule in ("", *contract.owners)
            for owner, within in [contract.responsible(rule)]
        }
        personal = frozenset(path for contract in contracts for path in contract.personal)
        return cls(version("headrace"), files, personal, owners)

    def responsible(self, rule: str) -> tuple[str | None, int | None]:
        return self.owners.get(rule, self.owners[""])


def _digests(root: Path, files: Iterable[str]) -> dict[str, str]:
    return {file: xxhash.xxh3_128_hexdigest((root / file).read_bytes()) for file in files}


#: An example is a read from Kafka, so only the largest groups get one.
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
    #: The slot and offset of one of its records.
    sample: tuple[int, int] = (0, 0)


def list_quarantine(quarantine: Quarantine) -> dict[str, Any]:
    """Ready for JSON, most first. A record that broke several rules counts in each of their groups."""
    outline = ContractOutline.current(quarantine)
    groups, found, missing = _grouped(quarantine, QuarantineIndex.current(quarantine))
    names = sorted(groups, key=lambda name: (-groups[name].classes.total(), name))
    examples = _examples(quarantine, outline, {name: groups[name].sample for name in names[:_EXAMPLES]})
    expiry = deadlines(quarantine.catalog, quarantine.catalog.get(quarantine.name))
    described = [
        _described(outline, name, groups[name], examples.get(name))
        | {"expires": show_time(expiry.of(groups[name].oldest)) if expiry else None}
        for name in names
    ]
    return {"open": found, "missing": missing, "groups": described}


def _grouped(quarantine: Quarantine, index: QuarantineIndex) -> tuple[dict[_GroupKey, _GroupStats], int, int]:
    """With how many open records the topic holds, and how many it no longer does."""
    starts = {p.number: start for p, start in quarantine.cluster.starts(quarantine.topic.partitions).items()}
    groups: defaultdict[_GroupKey, _GroupStats] = defaultdict(_GroupStats)
    found = total = 0
    for slot, chunk, packed in index.open_set.chunks():
        rows, cells = index.rows(slot, chunk), np.asarray(packed)
        there = (cells > 0) & (rows["kind"] > 0) & (rows["offset"] >= starts[slot])
        found, total = found + int(there.sum()), total + int((cells > 0).sum())
        for number in np.unique(rows["kind"][there]).tolist():
            alike, kind = there & (rows["kind"] == number), index.kinds[number - 1]
            own, sample = cells[alike], (slot, int(rows["offset"][alike][-1]))
            classes = dict(zip(CLASSES, np.bincount(own % len(CLASSES)).tolist(), strict=False))
            for rule, path in kind.broken:
                group = groups[_GroupKey(kind.contract, rule, path, kind.producer)]
                group.classes.update(classes)
                group.oldest = min(group.oldest, since_of(int(own.min())))
                group.newest, group.sample = max(group.newest, since_of(int(own.max()))), sample
    return groups, found, total - found


def _examples(
    quarantine: Quarantine, outline: ContractOutline, samples: dict[_GroupKey, tuple[int, int]]
) -> dict[_GroupKey, str]:
    examples: dict[_GroupKey, str] = {}
    with closing(Scanner(quarantine.cluster.env)) as scanner:
        for name, (slot, offset) in samples.items():
            span = {Partition(quarantine.topic.name, slot): range(offset, offset + 1)}
            for (record,) in parse_quarantined(scanner.read(span)):
                told = record.evidence(outline.hidden)
                examples[name] = next(
                    one["message"] for one in told if (one["rule"], one["field"]) == name[1:3]
                )
    return examples


def _described(
    outline: ContractOutline, name: _GroupKey, group: _GroupStats, example: str | None
) -> dict[str, Any]:
    owner, within = outline.responsible(name.rule)
    due = group.oldest + within if within else None
    return {
        **name._asdict(),
        "count": group.classes.total(),
        "oldest": show_time(group.oldest),
        "newest": show_time(group.newest),
        "age_seconds": max(0, now_ms() - group.oldest) // 1000,
        "owner": owner,
        "repair_by": show_time(due) if due else None,
        "overdue": bool(due and due < now_ms()),
        "classes": {kind: count for kind, count in group.classes.items() if kind and count},
        "example": example,
    }
