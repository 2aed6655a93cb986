"""The records that the gate produces, from a batch's columns and the headers that it adds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress, repeat
from operator import add
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from headrace.contracts.rules.violation_table import ViolationTable
from headrace.kafka import headers as h
from headrace.kafka.records import LazyRecords, OutputRecord
from headrace.pipelines.gate.batch import GateBatch

#: Headers by name, in order: a value for all records, a list with one for each, or those of some by position.
AddedHeaders = dict[str, bytes | list[bytes] | Mapping[int, bytes]]
OwnHeaders = Sequence[h.Headers | None]

_Item = TypeVar("_Item")


def outputs_of(
    batch: GateBatch,
    positions: Sequence[int] | NDArray[np.intp],
    own: OwnHeaders,
    added: AddedHeaders,
    values: Mapping[int, bytes] = {},
) -> LazyRecords:
    """Each has its `own` headers and then the `added` ones. Any of `values` takes the place of its own."""
    at, sent, keys = np.asarray(positions, np.intp), batch.records.values, batch.records.keys
    partitions, stamps = batch.verdicts.partitions[at], batch.records.stamps[at].clip(0)

    def make() -> Iterator[OutputRecord]:
        written = map(values.get, at.data, taken(sent, at)) if values else taken(sent, at)
        headers = header_lists(at, own, added)
        return zip(written, taken(keys, at), partitions.data, stamps.data, headers, strict=True)

    return LazyRecords(len(at), make)


def header_lists(positions: NDArray[np.intp], own: OwnHeaders, added: AddedHeaders) -> Iterator[h.Headers]:
    columns, sparse = list[Iterable[Any]](), False
    for name, texts in added.items():
        if isinstance(texts, bytes):
            columns.append(repeat((name, texts), len(positions)))
        elif isinstance(texts, list):
            columns.append(zip(repeat(name), texts))
        elif texts:
            pairs = dict(zip(texts, zip(repeat(name), texts.values()), strict=True))
            columns.append(map(pairs.get, positions.data))
            sparse = True
    rows: Iterable[Any] = zip(*columns, strict=True)
    lists = map(list, map(filter, repeat(None), rows) if sparse else rows)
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
