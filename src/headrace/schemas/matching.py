"""Which part of a writer's schema answers to which part of a reader's."""

from collections.abc import Iterator
from dataclasses import replace

from headrace.schemas.types import Field, Type, child_path

_PROMOTIONS = {
    "int": ("long", "float", "double"),
    "long": ("float", "double"),
    "float": ("double",),
    "string": ("bytes",),
    "bytes": ("string",),
}


def unrolled(node: Type) -> Type:
    return node.target or node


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
    """Each of the writer's types but unions, with the reader's that takes it, down to where either recurs."""
    for written in writer.branches:
        if (index := best_branch(written, reader)) is not None:
            read = reader.branches[index]
            yield written, read
            if read.kind in ("array", "map"):
                yield from matched(written.inner, read.inner)
            for field, source in zip(read.fields, sources(written, read), strict=True):
                yield from matched(source.type, field.type) if source else ()


def same_storage(writer: Type, reader: Type) -> bool:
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
