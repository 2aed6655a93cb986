"""The headers that the gate produces. Each record's list is made only as it is produced."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress, repeat
from operator import add, iadd
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from headrace.contracts.rules.violation_table import ViolationTable
from headrace.kafka import headers as h
from headrace.pipelines.gate.batch import GateBatch

#: Headers by name, in order: a value for all records, a list with one for each, or those of some by position.
AddedHeaders = dict[str, bytes | list[bytes] | Mapping[int, bytes]]
OwnHeaders = Sequence[h.Headers | None]

_Item = TypeVar("_Item")


def header_lists(positions: NDArray[np.intp], own: OwnHeaders, added: AddedHeaders) -> Iterator[h.Headers]:
    """Each has its `own` headers and then the `added` ones."""
    parts, dense = list[Iterable[Any]](), list[Iterable[Any]]()  # A part gives a tuple of headers for each.
    for name, texts in added.items():
        if isinstance(texts, bytes):
            dense.append(repeat((name, texts), len(positions)))
        elif isinstance(texts, list):
            dense.append(zip(repeat(name), texts))
        elif len(texts) >= len(positions) and all(each := list(map(texts.get, positions.data))):
            dense.append(zip(repeat(name), each))
        elif texts:
            parts += [zip(*dense, strict=True)] if dense else []
            singles = dict(zip(texts, zip(zip(repeat(name), texts.values())), strict=True))
            parts.append(map(singles.get, positions.data, repeat(())))
            dense = []
    parts += [zip(*dense, strict=True)] if dense else []
    lists: Iterator[Any] = map(list, parts[0])
    for part in parts[1:]:
        lists = map(iadd, lists, part)
    if not any(own):
        return lists
    return map(add, taken(own if all(own) else [one or [] for one in own], positions), lists)


def taken(column: Sequence[_Item], positions: NDArray[np.intp]) -> Iterator[_Item]:
    """The items at those positions, which must ascend."""
    chosen = np.zeros(len(column), bool)
    chosen[positions] = True
    return compress(column, chosen.tobytes())


def replay_headers(batch: GateBatch) -> AddedHeaders:
    attempts = {at: b"%d" % one.attempts for at, one in batch.replays.items()}
    return {h.REPLAYED: attempts, h.REPAIRED: {at: b"true" for at in attempts if batch.replays[at].repaired}}


def rule_names(marks: ViolationTable) -> dict[int, bytes]:
    """By position, separated by commas. A comma within a name becomes a semicolon."""
    if not marks:
        return {}
    found = marks.by(lambda rule, _: rule.replace(",", ";").encode())
    return found.joined(np.array(found.labels, object)[found.codes])
