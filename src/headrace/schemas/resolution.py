"""A writer's decoded values as a reader's: Avro's schema resolution, with logical types kept by meaning."""

import uuid
from collections.abc import Callable
from typing import Any

from headrace.schemas.matching import best_branch, sources, unrolled
from headrace.schemas.scalars import bounded, single, utf8, uuid_text
from headrace.schemas.types import NO_DEFAULT, Field, Misfit, Type, deferred

Convert = Callable[[Any], Any]


def resolver(writer: Type, reader: Type) -> Convert:
    """Raises Misfit if no record could be resolved; the function does if one record cannot."""
    return _Resolution().convert(writer, reader)


def _same(value: Any) -> Any:
    return value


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
            raise Misfit(reader.path, f"is written as {writer}, which cannot be read as {reader}")
        convert = self._matched(unrolled(writer), unrolled(reader.branches[index]))
        if reader.kind == "union" and writer.kind != "null":
            return lambda value: (index, convert(value))
        return convert

    def _written_union(self, writer: Type, reader: Type) -> Convert:
        """A branch that the reader cannot take spoils only the records that use it."""
        branches, misfits = [], []
        for branch in writer.members:
            try:
                branches.append(self.convert(branch, reader))
            except Misfit as misfit:
                misfits.append(misfit)
                branches.append(_refusal(misfit.path, str(misfit)))
        if len(misfits) == len(branches):
            raise misfits[-1]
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
            except Misfit as misfit:
                self._records[pair] = _refusal(misfit.path, str(misfit))
                raise
            self._records[pair] = lambda record: {name: field(record) for name, field in fields}
        return self._records[pair]

    def _field(self, source: Field | None, field: Field) -> Convert:
        if source:
            convert, name = self.convert(source.type, field.type), source.name
            return (lambda record: record[name]) if convert is _same else lambda record: convert(record[name])
        if field.default is NO_DEFAULT:
            raise Misfit(field.type.path, "is not in the writer's schema, and has no default")
        return lambda record: field.default


def _refusal(path: str, message: str) -> Convert:
    def refuse(value: Any) -> Any:
        raise Misfit(path, message)

    return refuse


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
    if reader.fallback is None:
        raise Misfit(reader.path, f"is a symbol that {reader} lacks, and the enum has no default")
    return reader.fallback


def _rescaled(reader: Type, times: int, per: int) -> Convert:
    def convert(number: int) -> int:
        whole, rest = divmod(number * times, per)
        if rest:
            raise Misfit(reader.path, f"is finer than {reader} holds")
        return bounded(reader, whole)

    return convert
