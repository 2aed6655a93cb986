"""Schema resolution on the type model: reading a writer's decoded values as a reader's.

The rules are those of the Avro specification, except that logical types resolve by their meaning.
"""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from headrace.schemas.model.types import (
    NO_DEFAULT,
    Field,
    FieldError,
    Type,
    bounded,
    child_path,
    deferred,
    single,
    unrolled,
    utf8,
    uuid_text,
)

_PROMOTIONS = {
    "int": ("long", "float", "double"),
    "long": ("float", "double"),
    "float": ("double",),
    "string": ("bytes",),
    "bytes": ("string",),
}
Convert = Callable[[Any], Any]
CompatibilityLevel = Literal[
    "NONE", "BACKWARD", "BACKWARD_TRANSITIVE", "FORWARD", "FORWARD_TRANSITIVE", "FULL", "FULL_TRANSITIVE"
]


class Incompatibility(NamedTuple):
    """Why a reader cannot read a writer. `path` is the reader's; `written` and `read` are for messages."""

    #: `logical`: values would be misread. `name`: a field is the same on the wire, under another name.
    #: `limit`: the reader allows fewer values. `declaration`: any other rule of the format.
    cause: Literal["type", "logical", "symbols", "default", "name", "limit", "declaration"]
    path: str
    written: str
    read: str
    #: What to do if the reader is the new schema, and if the writer is, where the cause does not say.
    fixes: tuple[str, str] | None = None
    #: Whether a registry takes the schema all the same.
    tolerated: bool = False

    def reason(self, writer: str, reader: str) -> str:
        """`writer` and `reader` are the words for the two schemas, such as `that` and `this`."""
        path = self.path or "the record"
        if self.cause == "default":
            return f"{writer} schema lacks {path}, and {reader} one has no default for it"
        if self.cause in ("limit", "declaration"):
            subject = f"for {path}, " if self.path else ""
            return f"{subject}{writer} schema has {self.written}, and {reader} one has {self.read}"
        return (
            f"{writer} schema writes {path} as {self.written}, which {reader} one's {self.read} cannot read"
        )


def level_checks(level: CompatibilityLevel) -> frozenset[str]:
    """Of BACKWARD, FORWARD and TRANSITIVE, those that the level asks for."""
    return frozenset(level.replace("FULL", "BACKWARD_FORWARD").split("_")) - {"NONE"}


def resolver(writer: Type, reader: Type) -> Convert:
    """Raises FieldError if no value can be resolved. The converter raises it for each value that cannot."""
    return _Resolution().convert(writer, reader)


class _Resolution:
    def __init__(self) -> None:
        self._records: dict[tuple[Type, Type], Convert] = {}

    def convert(self, writer: Type, reader: Type) -> Convert:
        if writer is reader:
            return _same
        if writer.kind in ("optional", "union"):
            return self._written_union(writer, reader)
        index = best_branch(writer, reader)
        if index is None:
            raise FieldError(reader.path, f"is written as {writer}, which cannot be read as {reader}")
        convert = self._matched(unrolled(writer), unrolled(reader.branches[index]))
        if reader.kind == "union" and writer.kind != "null":
            return lambda value: (index, convert(value))
        return convert

    def _written_union(self, writer: Type, reader: Type) -> Convert:
        """A branch that the reader cannot take fails only the records that use it."""
        branches, errors = [], []
        for branch in writer.members:
            try:
                branches.append(self.convert(branch, reader))
            except FieldError as error:
                errors.append(error)
                branches.append(_failing(error.path, str(error)))
        if len(errors) == len(branches):
            raise errors[-1]
        null = next((branches[i] for i, each in enumerate(writer.members) if each.kind == "null"), _same)
        if writer.kind == "union":
            return lambda value: null(None) if value is None else branches[value[0]](value[1])
        present = branches[writer.members.index(writer.inner)]
        return lambda value: null(None) if value is None else present(value)

    def _matched(self, writer: Type, reader: Type) -> Convert:
        if reader.kind == "record":
            return self._record(writer, reader)
        if reader.kind not in ("array", "map"):
            return _scalar(writer, reader)
        item = self.convert(writer.inner, reader.inner)
        if item is _same:
            return _same
        if reader.kind == "array":
            return lambda items: [item(each) for each in items]
        return lambda items: {key: item(each) for key, each in items.items()}

    def _record(self, writer: Type, reader: Type) -> Convert:
        pair = writer, reader
        if pair not in self._records:
            self._records[pair] = deferred(lambda: self._records[pair])
            try:
                pairs = zip(reader.fields, sources(writer, reader), strict=True)
                fields = [(field.name, self._field(source, field)) for field, source in pairs]
            except FieldError as error:
                self._records[pair] = _failing(error.path, str(error))
                raise
            self._records[pair] = lambda record: {name: field(record) for name, field in fields}
        return self._records[pair]

    def _field(self, source: Field | None, field: Field) -> Convert:
        if source:
            convert, name = self.convert(source.type, field.type), source.name
            return (lambda record: record[name]) if convert is _same else lambda record: convert(record[name])
        if field.default is NO_DEFAULT:
            raise FieldError(field.type.path, "is not in the writer's schema, and has no default")
        return lambda record: field.default


def _same(value: Any) -> Any:
    return value


def _failing(path: str, message: str) -> Convert:
    def fail(value: Any) -> Any:
        raise FieldError(path, message)

    return fail


def _scalar(writer: Type, reader: Type) -> Convert:
    if reader.kind == "enum":
        return lambda symbol: _symbol(reader, symbol)
    if reader.logical == "decimal":
        return _rescaled(reader, 10**reader.scale, 10**writer.scale)
    if reader.kind in ("int", "long") and reader.logical:
        return _rescaled(reader, reader.ticks, writer.ticks if writer.logical else reader.ticks)
    if reader.kind in ("float", "double"):
        return single if reader.kind == "float" else float
    if reader.kind == "fixed" and writer.logical != reader.logical:
        return lambda value: str(uuid.UUID(bytes=value)) if reader.logical else uuid.UUID(value).bytes
    if (writer.kind, reader.kind) == ("string", "bytes"):
        return str.encode
    if reader.kind == "string" and (writer.kind, writer.logical) != (reader.kind, reader.logical):
        return lambda value: _text(reader, value)
    return _same


def _text(reader: Type, value: str | bytes) -> str:
    text = value if isinstance(value, str) else utf8(reader, value)
    return uuid_text(reader, text) if reader.logical else text


def _symbol(reader: Type, symbol: str) -> str:
    if symbol in reader.symbols or symbol in reader.added_symbols:
        return symbol
    if reader.is_open and symbol.removeprefix("-").isdecimal():
        return symbol
    if reader.fallback is None:
        raise FieldError(reader.path, f"is a symbol that {reader} lacks, and the enum has no default")
    return reader.fallback


def _rescaled(reader: Type, times: int, per: int) -> Convert:
    def convert(number: int) -> int:
        whole, rest = divmod(number * times, per)
        if rest:
            raise FieldError(reader.path, f"is finer than {reader} holds")
        return bounded(reader, whole)

    return convert


def sources(writer: Type, reader: Type) -> list[Field | None]:
    """For each field of the reader's record, the writer's field of that name, else of one of its aliases."""
    written = {field.name: field for field in writer.fields}
    named = [written.pop(field.name, None) for field in reader.fields]
    return [
        found or next((written.pop(alias) for alias in field.aliases if alias in written), None)
        for field, found in zip(reader.fields, named, strict=True)
    ]


def best_branch(writer: Type, reader: Type) -> int | None:
    """The index among the reader's branches of the one that takes `writer`, which is no union."""
    written = unrolled(writer)
    ranked = [
        (branch.kind != written.kind, branch.name != written.name, branch.logical != written.logical, index)
        for index, branch in enumerate(map(unrolled, reader.branches))
        if same_storage(written, branch) and _same_meaning(written, branch)
    ]
    return min(ranked)[-1] if ranked else None


def matched(writer: Type, reader: Type) -> Iterator[tuple[Type, Type]]:
    """Pairs each of the writer's types with the reader's that takes it. Stops where either recurs."""
    for written in writer.branches:
        if (index := best_branch(written, reader)) is not None:
            read = reader.branches[index]
            yield written, read
            if read.kind in ("array", "map"):
                yield from matched(written.inner, read.inner)
            for field, source in zip(read.fields, sources(written, read), strict=True):
                yield from matched(source.type, field.type) if source else ()


def same_storage(writer: Type, reader: Type) -> bool:
    """Whether the reader takes the writer's kind and name, leaving logical types aside."""
    if writer.is_text != reader.is_text:  # A string is not the JSON text of itself.
        return False
    if writer.kind != reader.kind:
        return reader.kind in _PROMOTIONS.get(writer.kind, ())
    names = {name.rpartition(".")[2] for name in (reader.name, *reader.aliases)}
    return writer.name.rpartition(".")[2] in names and writer.size == reader.size


def _same_meaning(writer: Type, reader: Type) -> bool:
    """Avro itself ignores logical types here, and would read days as milliseconds."""
    if writer.meaning == reader.meaning:
        return True
    if writer.logical and reader.logical:
        return False
    return "decimal" not in (writer.logical, reader.logical) and reader.kind not in ("float", "double")


def widened(writer: Type, reader: Type, records: dict[Type, Type] | None = None) -> Type:
    """The reader's type, with the fields and the enum symbols that only the writer has."""
    records = {} if records is None else records
    if reader.kind == "recursion":
        return replace(reader, target=records.get(reader.inner, reader.inner))
    if reader.kind in ("optional", "union"):
        chosen = {best_branch(branch, reader): branch for branch in writer.branches}
        members = (
            widened(writer if each.kind == "enum" else chosen.get(i, each), each, records)
            for i, each in enumerate(reader.members)
        )
        return replace(reader, members=tuple(members))
    if reader.fallback is not None:
        symbols = {one for enum, _ in matched(writer, reader) for one in enum.symbols}
        return replace(reader, added_symbols=tuple(sorted(symbols.difference(reader.symbols))))
    written = next((unrolled(b) for b in writer.branches if best_branch(b, reader) is not None), reader)
    if reader.kind in ("array", "map"):
        return replace(reader, members=(widened(written.inner, reader.inner, records),))
    return _widened_record(written, reader, records) if reader.kind == "record" else reader


def _widened_record(writer: Type, reader: Type, records: dict[Type, Type]) -> Type:
    record = records[reader] = replace(reader)
    found = sources(writer, reader)
    known = [
        replace(field, type=widened((source or field).type, field.type, records))
        for field, source in zip(reader.fields, found, strict=True)
    ]
    record.fields = (*known, *(replace(field, aliases=()) for field in writer.fields if field not in found))
    return record


def added_paths(reader: Type, wide: Type) -> Iterator[str]:
    """The paths of the fields that `widened` added."""
    for field in wide.fields[len(reader.fields) :]:
        yield child_path(reader.path, field.name)
    for field, wide_field in zip(reader.fields, wide.fields, strict=False):
        yield from added_paths(field.type, wide_field.type)
    for member, wide_member in zip(reader.members, wide.members, strict=True):
        yield from added_paths(member, wide_member)
