"""Whether one Avro schema can read all that another writes. Unlike Avro's own rules, logical types count."""

from collections.abc import Iterator

from headrace.schemas.model.resolution import Incompatibility, same_storage, sources
from headrace.schemas.model.types import NO_DEFAULT, Type, unrolled


def mismatches(reader: Type, writer: Type) -> list[Incompatibility]:
    """Empty if the reader takes every value of the writer's for what it was meant to be."""
    return list(dict.fromkeys(_compare(reader, writer, set())))


def _compare(reader: Type, writer: Type, seen: set[tuple[Type, Type]]) -> Iterator[Incompatibility]:
    for written in map(unrolled, writer.branches):
        fitting = [branch for branch in map(unrolled, reader.branches) if same_storage(written, branch)]
        if not fitting:
            yield Incompatibility("type", reader.path, _spelled(written), _spelled(reader))
            continue
        read = min(fitting, key=lambda one: (one.kind != written.kind, one.name != written.name))
        if (read, written) not in seen:
            seen.add((read, written))
            yield from _within(read, written, seen)


def _within(reader: Type, writer: Type, seen: set[tuple[Type, Type]]) -> Iterator[Incompatibility]:
    if not _same_logic(reader, writer):
        yield Incompatibility("logical", reader.path, str(writer), str(reader))
    elif reader.kind in ("array", "map"):
        yield from _compare(reader.inner, writer.inner, seen)
    elif reader.kind == "enum":
        lacking = [symbol for symbol in writer.symbols if symbol not in reader.symbols]
        if lacking and reader.fallback is None:
            yield Incompatibility("symbols", reader.path, ", ".join(lacking), str(reader))
    for field, source in zip(reader.fields, sources(writer, reader), strict=True):
        if source:
            yield from _compare(field.type, source.type, seen)
        elif field.default is NO_DEFAULT:
            yield Incompatibility("default", field.type.path, "nothing", str(field.type))


def _same_logic(reader: Type, writer: Type) -> bool:
    if reader.logical == writer.logical:
        return reader.scale == writer.scale and reader.precision >= writer.precision
    return writer.logical == "uuid" and writer.kind == "string" and not reader.logical


def _spelled(node: Type) -> str:
    return f"{node} of {node.size} bytes" if node.kind == "fixed" else str(node)
