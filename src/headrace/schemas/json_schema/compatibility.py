"""Compatibility of JSON Schemas as Confluent's registry judges it, and what else the reader would refuse.

The registry takes a schema apart, so that each part is one type, enum, const or combination. It then compares
part with part, under its default policy, `STRICT`.
"""

from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain
from typing import Any, NamedTuple

import jsonschema_rs

from headrace.schemas.format import RecordSchema
from headrace.schemas.json_schema.compatibility_parts import COMBINATIONS, SchemaPart, SchemaParts
from headrace.schemas.json_schema.documents import REFERENCES, encode
from headrace.schemas.model.resolution import Incompatibility
from headrace.schemas.model.types import child_path

_FITS, _TOLERATED, _REFUSED = range(3)
_BOUNDS = {
    "string": ("minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    "array": ("minItems", "maxItems", "minContains", "maxContains"),
    "object": ("minProperties", "maxProperties"),
}
#: The keywords of which one value is never stricter than another, only different.
_UNORDERED = {"string": ("pattern", "format"), "array": ("uniqueItems",), "const": ("const",)}
_DEFAULT = ("keep the default as it was",) * 2
_OPEN = (
    "first set `compatibility: FORWARD`, in a change of its own, which lets an open model gain properties;"
    " or set `additionalProperties: false` in a new major version",
    "keep the property",
)
_CLOSED = (
    "keep the property",
    "first set `compatibility: BACKWARD`, in a change of its own, which lets a closed model gain properties",
)


class _PartPair(NamedTuple):
    """The reader's part must allow what the writer's does. `path` starts at the pair that holds them."""

    writer: SchemaPart
    reader: SchemaPart
    path: str = ""
    tolerated: bool = False


Found = Iterator[Incompatibility | _PartPair]


def record_incompatibilities(reader: RecordSchema, writer: RecordSchema) -> list[Incompatibility]:
    """Of the two record types, by field path; and then of the rest of two unions, by each member's name."""
    (read, reads), (written, writes) = _with_members(reader), _with_members(writer)
    whole = incompatibilities(read, written)
    if not (reads or writes):
        return whole
    own = incompatibilities(reads.get(reader.name, read), writes.get(writer.name, written))
    others = [
        (name, one)
        for name in sorted((reads.keys() & writes.keys()) - {reader.name})
        for one in incompatibilities(reads[name], writes[name])
    ]
    explained = {one[:4] for one in (*own, *(one for _, one in others))}
    named = (one._replace(path=f"{name}.{one.path}".rstrip(".")) for name, one in others)
    rest = (one for one in whole if not (one.tolerated or one[:4] in explained))
    return [*own, *named, *rest]


def _with_members(schema: RecordSchema) -> tuple[SchemaPart, dict[str, SchemaPart]]:
    """The whole schema, and each member if it is a union."""
    root, parts = schema.parsed.document.root, SchemaParts(schema.parsed.document)
    by_uri = {one.uri: one for branch in root.under("oneOf", "anyOf") for one in branch.under("$ref")}
    members = (one for one in schema.format.records(schema) if one.in_union)
    return parts.of(root), {one.name: parts.of(by_uri[one.parsed.member]) for one in members}


def incompatibilities(reader: SchemaPart, writer: SchemaPart) -> list[Incompatibility]:
    """A difference in a shared definition is given once, at its shortest path."""
    comparison, pairs, found = _PartComparison(writer, reader), [_PartPair(writer, reader)], []
    seen = set()
    for pair in pairs:
        for one in comparison.differences[pair.writer, pair.reader]:
            path = (
                pair.path + one.path if one.path[:2] in ("", "[]", "{}") else child_path(pair.path, one.path)
            )
            one = one._replace(path=path, tolerated=one.tolerated or pair.tolerated)
            if isinstance(one, Incompatibility):
                found.append(one)
            elif (key := (one.writer, one.reader, one.tolerated)) not in seen:
                seen.add(key)
                pairs.append(one)
    return list(dict.fromkeys(found))


class _PartComparison:
    """Each pair is taken to fit, and is compared again when one that it needs does not. So recursion ends."""

    def __init__(self, writer: SchemaPart, reader: SchemaPart) -> None:
        self._pair = (writer, reader)
        self._verdicts, self._pending = {self._pair: _FITS}, {self._pair: None}
        self._needed_by: dict[object, dict[tuple[SchemaPart, SchemaPart], None]] = defaultdict(dict)
        self.differences = {}
        while self._pending:
            pairs, self._pending = self._pending, {}
            for self._pair in pairs:
                found = self.differences[self._pair] = list(self._compare(*self._pair))
                if (verdict := max(map(self._verdict, found), default=_FITS)) > self._verdicts[self._pair]:
                    self._verdicts[self._pair] = verdict
                    self._pending |= self._needed_by[self._pair]

    def _verdict(self, one: Incompatibility | _PartPair) -> int:
        worst = _TOLERATED if one.tolerated else _REFUSED
        if isinstance(one, Incompatibility):
            return worst
        if (pair := (one.writer, one.reader)) not in self._verdicts:
            self._verdicts[pair], self._pending[pair] = _FITS, None
        self._needed_by[pair][self._pair] = None
        return min(self._verdicts[pair], worst)

    def _compare(self, writer: SchemaPart, reader: SchemaPart) -> Found:
        if writer.kind == "nothing" or reader.kind == "anything":
            return
        if writer.kind in REFERENCES or reader.kind in REFERENCES:
            was, now = (one.child(one.kind) if one.kind in REFERENCES else one for one in (writer, reader))
            yield _PartPair(was, now)
        elif writer.kind in COMBINATIONS or reader.kind in COMBINATIONS:
            yield from self._combinations(writer, reader)
        elif writer.kind != reader.kind or (str(writer), str(reader)) == ("number", "integer"):
            if not writer.get("connect.type") == reader.get("connect.type") == "bytes":
                yield _retyped(writer, reader)
        elif reader.kind in ("not", "if"):
            opposite = _PartPair(reader.child(reader.kind), writer.child(writer.kind))
            if self._verdict(opposite) or (
                reader.kind == "if" and self._verdict(_under(writer, reader, "if"))
            ):
                is_tolerated = reader.kind == "if" or self._verdict(opposite) == _TOLERATED
                yield _limit(writer, reader, reader.kind, tolerated=is_tolerated)
            yield from (_under(writer, reader, key, tolerated=True) for key in ("then", "else"))
        else:
            yield from _limits(writer, reader)
            yield from _arrays(writer, reader) if reader.kind == "array" else ()
            yield from _objects(writer, reader) if reader.kind == "object" else ()

    def _combinations(self, writer: SchemaPart, reader: SchemaPart) -> Found:
        """Each member of the shorter combination needs a member of its own in the other."""
        written, read = writer.members or (writer,), reader.members or (reader,)
        is_sum, was_sum = (one.kind != "allOf" and len(one.members) > 1 for one in (reader, writer))
        # A member that is unchanged needs no other, which keeps a long `oneOf` quick.
        twins = {one.spelling: one for one in read} if was_sum else {}
        table = []
        for one in written:
            twin = twins.pop(one.spelling, None)
            own = [_PartPair(one, twin)] if twin else []
            table.append(
                own if own and not self._verdict(*own) else [_PartPair(one, other) for other in read]
            )
        fitting = [[pair.reader for pair in row if self._verdict(pair) < _REFUSED] for row in table]
        fits = (
            (reader.kind in (writer.kind, "anyOf") or len(written) == 1 or len(read) == 1)
            and (len(written) >= len(read) or is_sum)
            and (len(written) <= len(read) or not was_sum)
            and _matched(fitting) == min(len(written), len(read))
        )
        choices: Any = table if was_sum else [list(chain(*table))] if is_sum else zip(*table, strict=True)
        nearest = [min(one, key=lambda pair: (self._verdict(pair), _distance(pair))) for one in choices]
        unlike = [pair for pair in nearest if _distance(pair)[0] and self._verdict(pair)]
        alike = [pair._replace(tolerated=fits) for pair in nearest if pair not in unlike]
        if was_sum and len(written) > len(read):  # One is gone, and its nearest would only mislead.
            alike = [pair for pair in alike if self._verdict(pair) < _REFUSED]
        yield from alike
        if unlike:
            is_limit = not was_sum and not is_sum and len(alike) > 0
            yield _retyped(writer, reader)._replace(cause="limit" if is_limit else "type", tolerated=fits)
        elif not fits and max(map(self._verdict, alike), default=_FITS) < _REFUSED:
            shapes = (
                f"{one.kind} of {len(one.members)}" if one.members else str(one) for one in (writer, reader)
            )
            fix = "keep its combination and members as they were"
            yield Incompatibility("declaration", "", next(shapes), next(shapes), (fix, fix))


def _distance(pair: _PartPair) -> tuple[bool, bool, int]:
    """Orders members by how likely one is to be the successor of the other: by type, tag and properties."""
    was, now = (one.get("properties", {}) for one in pair[:2])
    changed = [now.get(name) for name in was | now if was.get(name) != now.get(name)]
    is_retagged = any(isinstance(one, dict) and "const" in one for one in changed)
    return pair.writer.kinds.isdisjoint(pair.reader.kinds), is_retagged, len(changed)


def _matched(fitting: list[list[SchemaPart]]) -> int:
    """The most rows that can each have one of their columns to themselves."""
    owners: dict[SchemaPart, int] = {}

    def assign(row: int, tried: set[SchemaPart]) -> bool:
        for column in sorted(fitting[row], key=owners.__contains__):
            if column not in tried:
                tried.add(column)
                if column not in owners or assign(owners[column], tried):
                    owners[column] = row
                    return True
        return False

    return sum(assign(row, set()) for row in range(len(fitting)))


def _limits(writer: SchemaPart, reader: SchemaPart) -> Found:
    for key in _BOUNDS.get(reader.kind, ()):
        was, now = writer.get(key), reader.get(key)
        if isinstance(was, bool):  # Draft 4 marks a bound as exclusive, and the registry overlooks it.
            was = writer.get(key.removeprefix("exclusive").lower()) if was else None
        if is_mark := isinstance(now, bool):
            now = reader.get(key.removeprefix("exclusive").lower()) if now else None
        if now is not None and (was is None or (was < now if "min" in key.lower() else was > now)):
            yield _limit(writer, reader, key, tolerated=is_mark)
    for key in _UNORDERED.get(reader.kind, ()):
        if key in reader.keywords and (key == "const" or reader.get(key)) and not writer.has(key, reader):
            yield _limit(writer, reader, key, tolerated=key == "format")
    was, now = (Fraction(str(one.get("multipleOf", 0))) for one in (writer, reader))
    if reader.kind == "number" and now and (not was or was % now):
        yield _limit(writer, reader, "multipleOf")
    if "default" in reader.keywords and "default" in writer.keywords and not writer.has("default", reader):
        yield _limit(writer, reader, "default", tolerated=True)._replace(cause="logical", fixes=_DEFAULT)
    if reader.kind == "enum" and (lost := writer.values - reader.values):
        yield Incompatibility("limit", "", f"the enum value {', '.join(sorted(lost))}", "not")


def _arrays(writer: SchemaPart, reader: SchemaPart) -> Found:
    for key in ("items", "additionalItems", "unevaluatedItems", "contains"):
        yield from _rest(writer, reader, key, "[]")
    written, read = writer.children("prefixItems"), reader.children("prefixItems")
    yield from (_PartPair(written[at], read[at], "[]") for at in written.keys() & read.keys())
    for at in written.keys() ^ read.keys():
        rests = (_undeclared(one, "Items") for one in (writer, reader))
        yield from _one_sided(written.get(at), read.get(at), *rests, path="[]", title=f"item {at}")


def _objects(writer: SchemaPart, reader: SchemaPart) -> Found:
    written, read = writer.children("properties"), reader.children("properties")
    for name in written | read:
        if name in written and name in read:
            yield _PartPair(written[name], read[name], name)
        else:
            rests = (_undeclared(one, "Properties", name) for one in (writer, reader))
            yield from _one_sided(written.get(name), read.get(name), *rests, path=name, title="the property")
    for name in (one for one in reader.get("required", ()) if one not in writer.get("required", ())):
        is_overlooked = name not in read or "default" in read[name].keywords
        yield Incompatibility("limit", name, "no `required`", "`required`", tolerated=is_overlooked)
    for key in ("additionalProperties", "unevaluatedProperties", "propertyNames"):
        yield from _rest(writer, reader, key, "" if key == "propertyNames" else "{}")
    for name, needed in reader.get("dependentRequired", {}).items():
        if not set(needed) <= set(writer.get("dependentRequired", {}).get(name, ())):
            yield _limit(writer, reader, "dependentRequired")
    for key, path, tolerated in (("dependentSchemas", "", False), ("patternProperties", "{}", True)):
        written, is_closed = writer.children(key), writer.get("additionalProperties") is False
        for name, part in reader.children(key).items():
            if name in written:
                yield _PartPair(written[name], part, path, tolerated)
            elif not (tolerated and is_closed):
                yield _limit(writer, reader, key, tolerated=tolerated)
        if tolerated and written.keys() - reader.get(key, {}) and reader.get("additionalProperties") is False:
            yield _limit(writer, reader, key, tolerated=True)


def _rest(writer: SchemaPart, reader: SchemaPart, key: str, path: str) -> Found:
    """For a keyword whose schema, if it is left out, allows anything."""
    was, now, tolerated = writer.get(key, True), reader.get(key, True), key in ("contains", "propertyNames")
    if now is not True and was is not False and (was is True or now is False):
        yield _limit(writer, reader, key, tolerated=tolerated)
    else:
        yield _under(writer, reader, key, path, tolerated)


def _undeclared(part: SchemaPart, what: str, name: str | None = None) -> SchemaPart | bool:
    """True for an open content model, False for a closed one, and else the schema of what it leaves out."""
    patterns = part.children("patternProperties") if name is not None else {}
    for pattern, schema in patterns.items():
        if jsonschema_rs.is_valid({"pattern": pattern}, name):
            return schema
    key = next(
        (one + what for one in ("additional", "unevaluated") if part.get(one + what, True) is not True), ""
    )
    return part.child(key) if key and part.get(key) is not False else not (key or patterns)


def _one_sided(
    written: SchemaPart | None, read: SchemaPart | None, *rests: SchemaPart | bool, path: str, title: str
) -> Found:
    """For a property or item that only one of the schemas declares."""
    was, now = written or rests[0], read or rests[1]
    if isinstance(was, SchemaPart) and isinstance(now, SchemaPart):
        yield _PartPair(was, now, path)
    elif was is True and read and read.kind != "anything":
        yield Incompatibility("declaration", path, "an open content model without it", title, _OPEN)
    elif now is False and written and written.kind != "nothing":
        yield Incompatibility("declaration", path, title, "a closed content model without it", _CLOSED)


def _under(
    writer: SchemaPart, reader: SchemaPart, key: str, path: str = "", tolerated: bool = False
) -> _PartPair:
    return _PartPair(writer.child(key), reader.child(key), path, tolerated)


def _retyped(writer: SchemaPart, reader: SchemaPart) -> Incompatibility:
    return Incompatibility("type", "", str(writer), str(reader))


def _limit(writer: SchemaPart, reader: SchemaPart, key: str, tolerated: bool = False) -> Incompatibility:
    shown = (
        f"`{key}: {encode(one.get(key)).decode():.200}`" if key in one.keywords else f"no `{key}`"
        for one in (writer, reader)
    )
    return Incompatibility("limit", "", next(shown), next(shown), tolerated=tolerated)
