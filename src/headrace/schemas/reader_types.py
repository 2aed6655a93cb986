"""The record types that a decoder reads, and which of them a writer, a header or JSON keys name."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from operator import methodcaller
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.kafka import headers as h
from headrace.kafka.header_table import HeaderTable
from headrace.schemas.envelope import Positions
from headrace.schemas.format import JsonOptions, RecordSchema
from headrace.schemas.model.types import NO_DEFAULT

UNKNOWN_TYPE = "unknown_type"
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_without_bom = methodcaller("removeprefix", b"\xef\xbb\xbf")


class ReaderType(NamedTuple):
    #: The name of its schema object in the contract.
    name: str
    schema: RecordSchema
    schema_id: int
    options: JsonOptions


def typed_rule(type_name: str, rule: str) -> str:
    """A rule's name in a stream of several types."""
    return f"{type_name}/{rule}"


def short_name(name: str) -> str:
    return name.rpartition(".")[2]


def type_of_writer(readers: Sequence[RecordSchema], writer: RecordSchema) -> int | None:
    """The one with the writer's name; else, as Avro resolves, with its short name or that as an alias."""
    exact = [at for at, one in enumerate(readers) if one.name == writer.name]
    names = ({*map(short_name, (one.name, *one.root.aliases))} for one in readers)
    found = exact or [at for at, own in enumerate(names) if short_name(writer.name) in own]
    return found[0] if len(found) == 1 else None


def by_type_header(
    types: Sequence[ReaderType], headers: HeaderTable, positions: Positions
) -> Iterator[tuple[int | str | None, Positions]]:
    """Groups records by their header: the index of a type, the name of another, or None with no header."""
    if h.TYPE not in headers.names:
        yield None, positions
        return
    named = headers.last(h.TYPE).take(positions).dictionary_encode()
    texts = [text.decode(errors="replace").strip() for text in named.dictionary.to_pylist()]
    meant = [*(_named(types, text) if text else None for text in texts), None]
    distinct = {one: code for code, one in enumerate(dict.fromkeys(meant))}
    codes = np.array([distinct[one] for one in meant])[np.asarray(named.indices.fill_null(len(texts)))]
    groups = np.split(positions[np.argsort(codes, kind="stable")], np.bincount(codes).cumsum())
    yield from ((one, group) for one, group in zip(distinct, groups, strict=False) if len(group))


def key_shapes(values: Iterable[bytes]) -> tuple[list[tuple[str, ...] | None], Positions]:
    """The distinct keys of JSON objects, with None for any other value; and which of them each value has."""
    shapes, codes = defaultdict[tuple[str, ...] | None, int](count().__next__), list[int]()
    pending = map(shapes.__getitem__, map(tuple, map(_members, map(_without_bom, values))))
    while True:
        try:
            codes.extend(pending)
            break
        except (ValueError, RecursionError):
            codes.append(shapes[None])
    return list(shapes), np.array(codes, np.intp)


def by_keys(types: Sequence[ReaderType], values: Iterable[bytes]) -> NDArray[np.bool_]:
    """For each type, marks the JSON objects that have every key it needs, and none that only others have."""
    shapes, codes = key_shapes(values)
    fields = [[({one.name, *one.aliases}, one) for one in own.schema.root.fields] for own in types]
    declared = [{key for keys, _ in own for key in keys} for own in fields]
    marks = []
    for own, known in zip(fields, declared, strict=True):
        foreign = set().union(*declared) - known
        needed = [keys for keys, one in own if one.default is NO_DEFAULT and not one.type.nullable]
        marks.append(
            [
                has is not None
                and foreign.isdisjoint(has)
                and not any(keys.isdisjoint(has) for keys in needed)
                for has in shapes
            ]
        )
    return np.array(marks, bool)[:, codes]


def _named(types: Sequence[ReaderType], text: str) -> int | str:
    """In any case: a type's name, else its record's, with or without the namespace."""
    names = [(one.name, one.schema.name, short_name(one.schema.name)) for one in types]
    for spellings in zip(*names, strict=True):
        if len(found := [at for at, name in enumerate(spellings) if name.lower() == text.lower()]) == 1:
            return found[0]
    return text
