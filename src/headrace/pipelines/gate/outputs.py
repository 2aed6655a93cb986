"""The records that the gate produces, from a batch's columns and the headers that it adds."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np

from headrace.contracts.validation import ViolationsByPosition
from headrace.kafka import headers as h
from headrace.kafka.records import OutputRecord
from headrace.pipelines.gate.batch import GateBatch

#: Headers by name, in order: a value for all records, a list with one for each, or those of some by position.
AddedHeaders = dict[str, bytes | list[bytes] | Mapping[int, bytes | None]]
OwnHeaders = Sequence[h.Headers | None]

_RULE = attrgetter("rule")


def outputs_of(
    batch: GateBatch,
    positions: list[int],
    own: OwnHeaders,
    added: AddedHeaders,
    values: Mapping[int, bytes] = {},
) -> list[OutputRecord]:
    """Each has its `own` headers and then the `added` ones. Any of `values` takes the place of its own."""
    records, at = batch.records, np.fromiter(positions, np.intp, len(positions))
    columns, sparse = list[Iterable[Any]](), False
    for name, texts in added.items():
        if isinstance(texts, bytes):
            columns.append(repeat((name, texts), len(positions)))
        elif isinstance(texts, list):
            columns.append(zip(repeat(name), texts))
        elif texts:
            columns.append([None if text is None else (name, text) for text in map(texts.get, positions)])
            sparse = sparse or not all(columns[-1])
    rows: Iterable[Any] = zip(*columns, strict=True)
    rows = map(filter, repeat(None), rows) if sparse else rows
    if any(own):
        headers = [[*(own[position] or ()), *row] for position, row in zip(positions, rows, strict=True)]
    else:
        headers = list(map(list, rows))
    sent, keys = ([column[position] for position in positions] for column in (records.values, records.keys))
    partitions, stamps = batch.verdicts.partitions[at].tolist(), records.stamps[at].clip(0).tolist()
    written = map(values.get, positions, sent) if values else sent
    return list(zip(written, keys, partitions, stamps, headers, strict=True))


def replay_headers(batch: GateBatch) -> AddedHeaders:
    attempts = {at: b"%d" % one.attempts for at, one in batch.replays.items()}
    return {h.REPLAYED: attempts, h.REPAIRED: {at: b"true" for at in attempts if batch.replays[at].repaired}}


def rule_names(marks: ViolationsByPosition) -> dict[int, bytes]:
    """By position, separated by commas. A comma within a name becomes a semicolon."""
    joined = cache(lambda *rules: ",".join(dict.fromkeys(one.replace(",", ";") for one in rules)).encode())
    return {at: joined(*map(_RULE, each)) for at, each in marks.items()}
