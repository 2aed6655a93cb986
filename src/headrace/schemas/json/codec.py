"""JSON's fast path: objects that have the schema's own keys and no fault, converted a column at a time.

msgspec checks text, numbers and symbols as it parses. Other fields go through the usual converters. Whatever
either objects to is left for those to judge, one record at a time.
"""

from collections.abc import Sequence
from decimal import Decimal
from itertools import compress
from operator import attrgetter
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import pyarrow as pa

from headrace.schemas.avro.columnar import NotColumnar
from headrace.schemas.avro.encoding import encoder, encodes_as_column, joined, pieces_of
from headrace.schemas.json.records import ConversionNotes, JsonConverter
from headrace.schemas.model.columns import BINARY, Array, build, struct_of
from headrace.schemas.model.types import MAX_DEPTH, NO_DEFAULT, Field, Type

_ABSENT = msgspec.UNSET
Cut = dict[int, list[tuple[str, str]]]


class ConvertedColumns(NamedTuple):
    positions: list[int]
    records: Array
    #: Each as framed Avro.
    values: list[bytes]
    #: By position, as `Notes.cut`.
    cut: Cut


class ColumnarJson:
    def __init__(self, reader: Type, converter: JsonConverter, prefix: bytes) -> None:
        """Raises NotColumnar where a value that fits could be nested past the limit."""
        nodes = list(reader.walk())
        deep = any(
            node.kind == "recursion" or sum(map(node.path.count, ".[{")) > MAX_DEPTH // 4 for node in nodes
        )
        if deep or not reader.fields:
            raise NotColumnar
        self._fields = {f"f{index}": field for index, field in enumerate(reader.fields)}
        shape = msgspec.defstruct(
            "Record",
            [_declared(slot, field) for slot, field in self._fields.items()],
            rename={slot: field.name for slot, field in self._fields.items()},
            kw_only=True,
            forbid_unknown_fields=True,
            gc=False,
        )
        self._parse = msgspec.json.Decoder(shape, float_hook=Decimal).decode
        self._converters = {f: converter.compile(f.type) for f in reader.fields if _checked_as(f.type) is Any}
        self._encoders = {f: encoder(f.type) for f in reader.fields if not encodes_as_column(f.type)}
        self._prefix = pa.scalar(prefix, BINARY)

    def read(self, batch: Sequence[bytes], positions: list[int]) -> ConvertedColumns | None:
        """Of the records at those positions, the ones that it is sure of."""
        parse, documents, taken = self._parse, [], []
        for position in positions:
            try:
                documents.append(parse(batch[position]))
            except (msgspec.DecodeError, UnicodeDecodeError, ArithmeticError, RecursionError):
                continue
            taken.append(position)
        columns = {field: list(map(attrgetter(slot), documents)) for slot, field in self._fields.items()}
        sure, by_row = [True] * len(taken), Cut()
        for field in self._converters:
            self._convert(field, columns[field], sure, by_row)
        cut = {taken[row]: times for row, times in by_row.items() if sure[row]}
        if not all(sure):
            taken = list(compress(taken, sure))
            columns = {field: list(compress(column, sure)) for field, column in columns.items()}
        return self._stored(taken, columns, cut) if taken else None

    def _convert(self, field: Field, column: list[Any], sure: list[bool], cut: Cut) -> None:
        convert, notes = self._converters[field], ConversionNotes()
        for row, value in enumerate(column):
            column[row] = field.blank if value is _ABSENT else convert(value, notes)
            if notes.cut:
                cut.setdefault(row, []).extend(notes.cut)
                notes.cut.clear()
            if notes.violations or notes.unknown:
                sure[row], notes = False, ConversionNotes()
            elif notes.tried:  # It goes by the addresses of values, which the next row's may reuse.
                notes = ConversionNotes()

    def _stored(self, taken: list[int], columns: dict[Field, list[Any]], cut: Cut) -> ConvertedColumns:
        children, pieces = {}, [self._prefix]
        for field, column in columns.items():
            children[field.name] = stored = build(field.type, column)
            if encode := self._encoders.get(field):
                pieces.append(pa.array(list(map(encode, column)), BINARY))
            else:
                pieces += pieces_of(field.type, stored)
        values = joined(pieces).to_numpy(zero_copy_only=False).tolist()
        return ConvertedColumns(taken, struct_of(children, len(taken)), values, cut)


def _declared(slot: str, field: Field) -> Any:
    checked = _checked_as(field.type)
    if field.default is NO_DEFAULT and not field.type.nullable:
        return slot, checked
    return slot, checked, _ABSENT if checked is Any else field.blank


def _checked_as(node: Type) -> Any:
    """A type under which msgspec takes only what the converter would, with the same result; else Any."""
    if node.kind == "optional" and node.nullable and (inner := _checked_as(node.inner)) is not Any:
        return inner | None
    if node.logical:
        return Any
    if node.kind in ("int", "long"):
        return Annotated[int, msgspec.Meta(ge=node.bounds[0], le=node.bounds[1])]
    if node.kind == "enum" and node.symbols:
        return Literal[node.symbols]
    return {"string": str, "boolean": bool, "double": float}.get(node.kind, Any)
