"""All that a version asks of a record, from its contract and its schema alike."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

from headrace.contracts.diff.conditions import (
    Among,
    Bound,
    CheckNormalizer,
    Condition,
    Multiple,
    Opaque,
    Present,
    all_of,
    bound,
    conjuncts,
)
from headrace.contracts.diff.model import ComparedVersion, parent_of
from headrace.contracts.odcs.node import YamlNode, length_ms, unfolded
from headrace.contracts.odcs.properties import Property, subject
from headrace.contracts.rules.metrics import allows_none, metric_name
from headrace.contracts.rules.options import iso_bound, written_bounds
from headrace.contracts.rules.string_formats import ANY_TEXT
from headrace.contracts.sql import times
from headrace.core.errors import Finding
from headrace.schemas.model.types import within

_TIMES = ("date", "timestamp", "time")
_SIZES = ("Length", "Items", "Properties")
_UNORDERED = ("pattern", "format", "timezone", "uniqueItems", "dimensions", "elementType", "normalized")


class Requirement(NamedTuple):
    name: str
    path: str
    condition: Condition
    place: Finding
    #: False for a rule that only warns.
    refuses: bool = True
    #: Further fields that it reads.
    reads: frozenset[str] = frozenset()
    #: The record or element on which it is judged, if that is not the one that holds `path`.
    on: str | None = None

    @property
    def scope(self) -> str:
        """A limit on one field passes where that is null, so it is the same from any record above it."""
        scope = parent_of(self.path) if self.on is None else self.on
        match self.condition:
            case Bound(str(field)) | Among(str(field)) if within(parent_of(field), scope):
                return parent_of(field)
        return scope


def requirements_of(version: ComparedVersion, *, observed: bool) -> list[Requirement]:
    """The contract's first, and none with an AND at its top. The schema's refuse even if `observed`."""
    found = [one for prop in version.properties.values() for one in _of_property(prop, version)]
    found = [one._replace(refuses=one.refuses and not observed) for one in (*found, *_of_whole(version))]
    found += _of_schema(version)
    return [one._replace(condition=part) for one in found for part in conjuncts(one.condition)]


def counted(rule: YamlNode, prop: Property) -> Condition:
    """What a record meets if a library metric does not count it."""
    path, name, arguments = prop.field.path, metric_name(rule), rule["arguments"]
    if name == "invalidValues":
        values, pattern = arguments["validValues"] or rule["validValues"], arguments["pattern"]
        parts: list[Condition] = [_among(prop, values.entries())] if values else []
        return all_of([*parts, _unordered(path, "pattern", pattern.text)] if pattern else parts)
    if name == "missingValues":
        listed = (arguments[name] or arguments.holding([None, ""])).each()
        return all_of(_unordered(path, "not", one.text) if one else Present(path) for one in listed)
    return Present(path) if name == "nullValues" else all_of([])


def _of_schema(version: ComparedVersion) -> Iterator[Requirement]:
    for path, node in version.types.items():
        if path and not node.nullable:
            yield Requirement("required", path, Present(path), version.schema_place(path))
    for node in version.stream.schema.root.walk():
        if node.kind == "enum":
            symbols = Among(node.path, frozenset(node.symbols))
            yield Requirement("enum", node.path, symbols, version.schema_place(node.path))


def _of_whole(version: ComparedVersion) -> Iterator[Requirement]:
    if version.contract.forbids_unknown:
        yield Requirement("unknownFields", "", Opaque("unknownFields"), version.place(""))
    for rule in version.contract.transitions:
        place, moves = min(rule.states.values()), frozenset(f"{a} to {b}" for a, b in rule.moves)
        for condition in Among(("move", rule.path), moves), Among(("start", rule.path), rule.first):
            yield Requirement(rule.name, rule.path, condition, place, rule.severity == "error")


def _of_property(prop: Property, version: ComparedVersion) -> Iterator[Requirement]:
    path, part = prop.field.path, prop.part
    if part["required"].value or part["primaryKey"].value or part["partitioned"].value:
        yield Requirement("required", path, Present(path), part["required"].place)
    for name in prop.options["required"].entries():
        member = version.contract.layout.members(prop.field).get(name.text)
        there = Present(member.path) if member else _unordered(path, "key", name.text)
        yield Requirement("required", member.path if member else path, there, name.place)
    if entries := part["enum"].entries():
        yield Requirement(
            "enum", path, _among(prop, (entry["value"] for entry in entries)), part["enum"].place
        )
    for option, condition in _options(prop):
        yield Requirement(option.key, path, condition, option.place)
    for rule in part["quality"].entries():
        yield from _of_quality(rule, prop, version)


def _options(prop: Property) -> Iterator[tuple[YamlNode, Condition]]:
    path, options, whole = prop.field.path, prop.options, prop.field.dtype.is_integer()
    for name, part in written_bounds(options):
        sign, strict = 1 if name.lower().endswith("minimum") else -1, name.startswith("exclusive")
        try:
            yield part, bound(path, sign, _rank(prop, part), strict, whole=whole)
        except ValueError:
            yield part, _unordered(path, name, part.text)
    for size, (end, sign) in ((size, end) for size in _SIZES for end in (("min", 1), ("max", -1))):
        if (part := options[end + size]) and (part.value or end == "max"):
            yield part, Bound((size, path), sign, part.number)
    if part := options["multipleOf"]:
        yield part, Multiple(path, part.number)
    for part in filter(None, map(options.__getitem__, _UNORDERED)):
        is_idle = part.value is False or (part.key == "format" and part.value in (*ANY_TEXT, "f64"))
        if part.key == "timezone" or not is_idle:
            yield part, _unordered(path, part.key, part.value)
    if prop.logical_type in _TIMES and not prop.field.dtype.is_temporal() and not options["format"]:
        yield prop.part["logicalType"], _unordered(path, "format", prop.logical_type)


def _rank(prop: Property, part: YamlNode) -> Fraction:
    if prop.logical_type not in _TIMES:
        return part.number
    text = iso_bound(prop, part)
    return times.time_of_day(text) if prop.logical_type == "time" else times.instant(text, prop.zone or "UTC")


def _of_quality(rule: YamlNode, prop: Property, version: ComparedVersion) -> Iterator[Requirement]:
    path, layout = prop.field.path, version.contract.layout
    name, refuses = rule["id"].text or rule["name"].text, rule["severity"].text.lower() in ("", "error")
    if rule["engine"].text.lower() != "headrace":
        if rule["type"].value in (None, "library") and allows_none(rule):
            yield Requirement(name or metric_name(rule), path, counted(rule, prop), rule.place, refuses)
        return
    settings = unfolded(rule["implementation"])
    if sql := settings["check"]:
        reading, on = CheckNormalizer(prop.field, layout), path if prop.field.children else None
        condition = reading.condition(sql.text)
        yield Requirement(name or "check", path, condition, sql.place, refuses, frozenset(reading.paths), on)
    elif (arrival := settings["arrival"]) and (timed := subject(arrival, prop, layout)):
        for key in ("maxAge", "maxAhead"):
            if length := length_ms(arrival[key]):
                limit = Bound((key, timed.field.path), -1, Fraction(length))
                yield Requirement(name or "arrival", timed.field.path, limit, arrival[key].place, refuses)


def _among(prop: Property, values: Iterable[YamlNode]) -> Among:
    return Among(prop.field.path, frozenset(_value(prop, one) for one in values if one))


def _value(prop: Property, part: YamlNode) -> Fraction | str:
    with suppress(ValueError):
        if prop.field.dtype.is_numeric():
            return part.number
    return part.text.lower() if prop.logical_type == "boolean" else part.text


def _unordered(path: str, key: str, value: object) -> Opaque:
    return Opaque((key, path, value), frozenset([path]))
