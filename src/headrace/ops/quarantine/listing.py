"""The open records, in groups."""

from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from headrace.clock import now_ms, show_time
from headrace.ops.quarantine.access import Quarantine
from headrace.ops.quarantine.held import held_in
from headrace.ops.quarantine.index import Index
from headrace.ops.quarantine.outline import Outline
from headrace.pipelines.gate.cells import CLASSES, since_of
from headrace.pipelines.gate.expiry import deadlines
from headrace.scans import Partition, Scanner

#: An example is a read from Kafka, so only the largest groups get one.
_EXAMPLES = 12


class _Name(NamedTuple):
    contract: str
    rule: str
    field: str
    producer: str


@dataclass
class _Group:
    oldest: int = 2**63
    newest: int = 0
    classes: Counter[str | None] = field(default_factory=Counter)
    #: The slot and offset of one of its records.
    sample: tuple[int, int] = (0, 0)


def list_quarantine(quarantine: Quarantine) -> dict[str, Any]:
    """Ready for JSON, most first. A record that broke several rules counts in each of their groups."""
    outline = Outline.current(quarantine)
    groups, found, missing = _grouped(quarantine, Index.current(quarantine))
    names = sorted(groups, key=lambda name: (-groups[name].classes.total(), name))
    examples = _examples(quarantine, outline, {name: groups[name].sample for name in names[:_EXAMPLES]})
    expiry = deadlines(quarantine.catalog, quarantine.catalog.get(quarantine.name))
    described = [
        _described(outline, name, groups[name], examples.get(name))
        | {"expires": show_time(expiry.of(groups[name].oldest)) if expiry else None}
        for name in names
    ]
    return {"open": found, "missing": missing, "groups": described}


def _grouped(quarantine: Quarantine, index: Index) -> tuple[dict[_Name, _Group], int, int]:
    """With how many open records the topic holds, and how many it no longer does."""
    starts = {p.number: start for p, start in quarantine.cluster.starts(quarantine.topic.partitions).items()}
    groups: defaultdict[_Name, _Group] = defaultdict(_Group)
    found = total = 0
    for slot, chunk, packed in index.register.chunks():
        rows, cells = index.rows(slot, chunk), np.asarray(packed)
        there = (cells > 0) & (rows["kind"] > 0) & (rows["offset"] >= starts[slot])
        found, total = found + int(there.sum()), total + int((cells > 0).sum())
        for number in np.unique(rows["kind"][there]).tolist():
            alike, kind = there & (rows["kind"] == number), index.kinds[number - 1]
            own, sample = cells[alike], (slot, int(rows["offset"][alike][-1]))
            classes = dict(zip(CLASSES, np.bincount(own % len(CLASSES)).tolist(), strict=False))
            for rule, path in kind.broken:
                group = groups[_Name(kind.contract, rule, path, kind.producer)]
                group.classes.update(classes)
                group.oldest = min(group.oldest, since_of(int(own.min())))
                group.newest, group.sample = max(group.newest, since_of(int(own.max()))), sample
    return groups, found, total - found


def _examples(
    quarantine: Quarantine, outline: Outline, samples: dict[_Name, tuple[int, int]]
) -> dict[_Name, str]:
    examples: dict[_Name, str] = {}
    with closing(Scanner(quarantine.cluster.env)) as scanner:
        for name, (slot, offset) in samples.items():
            span = {Partition(quarantine.topic.name, slot): range(offset, offset + 1)}
            for (held,) in held_in(scanner.read(span)):
                told = held.evidence(outline.hidden)
                examples[name] = next(
                    one["message"] for one in told if (one["rule"], one["field"]) == name[1:3]
                )
    return examples


def _described(outline: Outline, name: _Name, group: _Group, example: str | None) -> dict[str, Any]:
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
