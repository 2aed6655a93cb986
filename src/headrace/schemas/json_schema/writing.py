"""Writes each row of a stored column as JSON text, a whole column at a time."""

from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from headrace.schemas.json_schema.documents import encode
from headrace.schemas.json_schema.shapes import key_of, takes_null
from headrace.schemas.json_schema.values import utc_mark, written
from headrace.schemas.model.columns import TEXT, Array, items_of, list_of, nulls_of, values_of
from headrace.schemas.model.types import Type

_LAYOUTS = {"date": "%F", "time": "%T%.f"}


def json_texts(node: Type, array: Array) -> Array:
    """A null row stays null."""
    if array.null_count == len(array):
        return pa.nulls(len(array), TEXT)
    match (node := node.present).kind:
        case "record":
            members = [pa.repeat(_text(""), len(array))]
            for one, column in zip(node.fields, array.flatten(), strict=False):
                texts = json_texts(one.type, column)
                member = _joined(
                    f",{encode(key_of(one)).decode()}:", _or_null(texts) if takes_null(one) else texts
                )
                members.append(member.fill_null(""))
            whole = _joined("{", pc.ascii_ltrim(_joined(*members), ","), "}")
            return pc.if_else(array.is_valid(), whole, None) if array.null_count else whole
        case "union":
            branches = (one for one in node.members if one.kind != "null")
            return pc.coalesce(*map(json_texts, branches, array.flatten()))
        case "array" | "map":
            offsets, items = items_of(array)
            texts = _or_null(json_texts(node.inner, items if node.kind == "array" else items.field(1)))
            if node.kind == "map":
                texts = _joined(_scalars(pl.Series(items.field(0))), ":", texts)
            opening, closing = "[]" if node.kind == "array" else "{}"
            return _joined(
                opening, pc.binary_join(list_of(offsets, texts, nulls_of(array)), _text(",")), closing
            )
        case "recursion" | "bytes" | "fixed" if not node.logical:
            values = (written(node, value) for value in values_of(node, array))
            return pa.array([None if value is None else encode(value) for value in values], TEXT)
    if node.is_text:
        return array
    column = pl.Series(array)
    if node.logical == "decimal":
        return column.cast(pl.String).to_arrow()
    if node.logical == "date" or node.ticks > 1:
        unit: Any = {10**3: "ms", 10**6: "us"}.get(node.ticks, "ns")
        times = (
            column.cast(pl.Date) if node.logical == "date" else column.cast(pl.Int64).cast(pl.Datetime(unit))
        )
        return times.dt.to_string(f'"{_LAYOUTS.get(node.meaning, "%FT%T%.f")}{utc_mark(node)}"').to_arrow()
    return _scalars(column)


def _scalars(column: pl.Series) -> Array:
    """Polars writes only a struct as JSON, so the text is cut out of `{"":...}`."""
    texts = column.rename("").to_frame().to_struct().struct.json_encode().str.strip_prefix('{"":')
    return pc.if_else(column.is_null().to_arrow(), None, texts.str.strip_suffix("}").to_arrow())


def _or_null(texts: Array) -> Array:
    return texts.fill_null("null")


def _text(part: Any) -> Any:
    return pa.scalar(part, TEXT) if isinstance(part, str) else part


def _joined(*parts: Any) -> Array:
    return pc.binary_join_element_wise(*map(_text, parts), _text(""))
