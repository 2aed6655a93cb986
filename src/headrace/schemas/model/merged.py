"""One view over several record types, for the settings that name a field which they share."""

from collections import defaultdict
from collections.abc import Sequence

import polars as pl

from headrace.schemas.model.types import Field, Type

#: Kinds that one column can hold together. The last is that column's.
_ALIKE = (("int", "long"), ("int", "long", "float", "double"), ("enum", "string"))


def merged_record(records: Sequence[Type]) -> Type:
    """Every field of any of them, but for those that have unlike types. All are nullable."""
    by_name = defaultdict(list)
    for field in (field for record in records for field in record.fields):
        by_name[field.name].append(field.type.present)
    fields = (
        Field(name, Type("optional", node.path, members=(Type("null", node.path), node)))
        for name, nodes in by_name.items()
        if (node := _merged(nodes))
    )
    return Type("record", records[0].path, records[0].name, fields=tuple(fields))


def _merged(nodes: Sequence[Type]) -> Type | None:
    first, kinds = nodes[0], {node.kind for node in nodes}
    if kinds == {"record"}:
        return record if (record := merged_record(nodes)).fields else None
    if len({tuple((one.path, str(one)) for one in node.walk()) for node in nodes}) == 1:
        return first
    meanings = {node.meaning for node in nodes}
    if meanings in ({"timestamp"}, {"local-timestamp"}):
        return Type("long", first.path, logical=f"{first.meaning}-micros")
    alike = next((one for one in _ALIKE if kinds <= set(one) and meanings <= {"", "uuid"}), None)
    return alike and Type(alike[-1], first.path)


def conformed(column: pl.Expr, own: pl.DataType | None, merged: pl.DataType) -> pl.Expr:
    """One type's column as the merged record has it. `own` is None if the type lacks the field."""
    if own is None:
        return pl.lit(None, merged)
    if own == merged or not (isinstance(own, pl.Struct) and isinstance(merged, pl.Struct)):
        return column.cast(merged)
    has = pl.Schema(own.to_schema())
    fields = (
        conformed(column.struct.field(name), has.get(name), dtype).alias(name)
        for name, dtype in pl.Schema(merged.to_schema()).items()
    )
    return pl.when(column.is_not_null()).then(pl.struct(fields))
