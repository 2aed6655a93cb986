"""The type model of a JSON Schema. It only shapes the columns: the validator says what is valid.

A *shape* is all that applies to one value: subschemas, and choices, which are tuples of shapes.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import lru_cache
from typing import Any

from headrace.schemas.json_schema.documents import REFERENCES, Subschema
from headrace.schemas.model.types import (
    COLUMN_DIGITS,
    MAX_DEPTH,
    NO_DEFAULT,
    Field,
    Type,
    child_path,
    respelt,
)

Shape = tuple[Any, ...]
#: What a subschema allows of something, or None if it does not say.
_Allows = Callable[[Subschema], set[Any] | None]
#: The kind and logical type of each `format` that has a column of its own.
FORMATS = {
    "date-time": ("long", "timestamp-micros"),
    "date-time-local": ("long", "local-timestamp-micros"),
    "date": ("int", "date"),
    "time": ("long", "time-micros"),
    "time-local": ("long", "time-micros"),
    "uuid": ("string", "uuid"),
}
_KINDS = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_IMPLIED = {
    "properties": "object",
    "additionalProperties": "object",
    "items": "array",
    "prefixItems": "array",
}
_ITEMS = "prefixItems", "items", "additionalItems", "unevaluatedItems"
_VALUES = "patternProperties", "additionalProperties", "unevaluatedProperties"
#: The work for one schema, counted in types and in the subschemas that are looked at for them.
_MOST_TYPES, _MOST_WORK, _DEPTHS = 10_000, 500_000, (MAX_DEPTH // 2, 8, 4, 2, 1)


@dataclass(eq=False)
class JsonType(Type):
    #: The subschemas that may apply to it.
    sources: tuple[Subschema, ...] = field(default=(), repr=False)
    format: str = ""

    def __str__(self) -> str:
        return "any JSON value" if self.is_text else super().__str__()


@dataclass(eq=False)
class JsonField(Field):
    #: The property's name in a record.
    key: str = ""
    #: Whether None is written as null. If not, the property is left out.
    takes_null: bool = True


def key_of(one: Field) -> str:
    return one.key if isinstance(one, JsonField) else one.name


def takes_null(one: Field) -> bool:
    return one.takes_null if isinstance(one, JsonField) else one.type.nullable


def shape_of(one: Subschema) -> Shape:
    parts: list[Any] = [one]
    for child in one.under(*REFERENCES, "allOf"):
        parts += shape_of(child)
    parts += [tuple(map(shape_of, one.under(key))) for key in ("anyOf", "oneOf") if key in one.children]
    sometimes = one.under("then", "else", "dependencies", "dependentSchemas")
    return tuple(dict.fromkeys([*parts, *((shape_of(each), ()) for each in sometimes)]))


def is_object(shape: Shape) -> bool:
    return "object" in (_kinds(shape) or ("object",))


def record_type(shape: Shape, name: str) -> Type:
    """Of a schema that is too large to write out, the deeper values are JSON text. Raises ValueError."""
    for depth in _DEPTHS:
        with suppress(OverflowError):
            root = _JsonTypeBuilder(depth).record(_only(shape, "object"), "", 0)
            root.name = name
            # A recursion's columns are known by its type, which must so be the type of the kernel's rows.
            return with_nulls(root) if any(node.target for node in root.walk()) else root
    raise ValueError(
        f"the schema has over {_MOST_TYPES:,} properties, or too many choices and values for them"
    )


def with_nulls(node: Type, keyed: bool = False, copies: dict[Type, Type] | None = None) -> Type:
    """The type with null allowed for all that it holds. With `keyed`, fields are named as in the JSON."""
    known = {} if copies is None else copies
    copy = known[node] = replace(node, target=node.target and known[node.target])

    def inside(child: Type) -> Type:
        made = with_nulls(child, keyed, known)
        return made if node.kind in ("optional", "union") else _nullable(made)

    copy.members, copy.fields = tuple(map(inside, node.members)), ()
    for one in node.fields:
        named: Any = {"name": key_of(one), "aliases": ()} if keyed else {}
        copy.fields += (replace(one, type=inside(one.type), **named),)
    return copy


def _nullable(node: Type) -> Type:
    kind, null = "union" if node.kind == "union" else "optional", Type("null", node.path)
    return node if node.nullable else Type(kind, node.path, members=(null, *node.branches))


class _JsonTypeBuilder:
    def __init__(self, deepest: int) -> None:
        self._deepest, self._types, self._work = deepest, 0, 0
        self._enclosing: dict[frozenset[Subschema], Type] = {}
        #: For each value that is being built: the subschemas for its parts, and how many records enclose it.
        self._open: list[tuple[frozenset[Subschema], int]] = []

    def build(self, shape: Shape, path: str, depth: int, optional: bool = False) -> Type:
        sources = tuple(_subschemas(shape))
        self._count(1 + len(path) // 256, sum(one.weight for one in sources))
        kinds = _kinds(shape)
        if kinds is None:
            kinds = _allowed(shape, _implied_kinds)
        # Only a record can recur, so an array or map that holds itself ends as text.
        place = frozenset(one for one in sources if one.under(*_ITEMS, *_VALUES)), len(self._enclosing)
        ends = depth >= self._deepest or (bool(place[0]) and place in self._open)
        if not kinds or kinds == {"null"} or (ends and kinds & {"array", "object"}):
            return _nullable(JsonType("string", path, sources=sources, is_text=True))
        present = sorted(kinds - {"null", "integer" if "number" in kinds else ""})
        members = []
        self._open.append(place)
        for kind in present:
            only = _only(shape, kind)
            label = path if len(present) == 1 else child_path(path, self._branch(only, kind, "", None).step)
            members.append(self._branch(only, kind, label, depth))
            members[-1].sources = sources if len(present) == 1 else tuple(_subschemas(only))
        self._open.pop()
        node = members[0] if len(members) == 1 else JsonType("union", path, members=tuple(members))
        return _nullable(node) if optional or "null" in kinds else node

    def record(self, shape: Shape, path: str, depth: int) -> JsonType:
        sources = tuple(_subschemas(shape))
        declaring = frozenset(one for one in sources if one.under("properties"))
        if target := self._enclosing.get(declaring):
            return JsonType("recursion", path, target=target)
        record = self._enclosing[declaring] = JsonType("record", path, sources=sources)
        keys = {key for one in sources for key in (*one.children.get("properties", ()), *one.required)}
        fields = (self._field(shape, key, child_path(path, name), name, depth) for key, name in _names(keys))
        self._count(0, len(keys) * len(sources))
        record.fields = tuple(fields)
        del self._enclosing[declaring]
        return record

    def _field(self, record: Shape, key: str, path: str, name: str, depth: int) -> Field:
        def own(one: Subschema) -> Subschema | None:
            return one.children.get("properties", {}).get(key)

        def declared(one: Subschema) -> list[Subschema]:
            others = [] if "patternProperties" in one.children else one.under("additionalProperties")
            return self._counted([found] if (found := own(one)) else others)

        if _kinds(shape := _inside(record, declared)) is None:  # Only some branches of a choice declare it.
            shape = _inside(record, declared, skip_silent=True)
        required = _allowed(record, lambda one: {key} if key in one.required else None)
        always = required or _allowed(record, lambda one: {key} if own(one) else None)
        null = bool(always) and ((kinds := _kinds(shape)) is None or "null" in kinds)
        node = self.build(shape, path, depth + 1, optional=not required)
        return JsonField(name, node, (key,) * (key != name), NO_DEFAULT if required else None, key, null)

    def _branch(self, shape: Shape, kind: str, path: str, depth: int | None) -> JsonType:
        """With no `depth`, just a type whose path is its label in a union."""
        sources = list(_subschemas(shape))
        if kind == "object" and any(one.under("properties") for one in sources):
            return JsonType("record", "record") if depth is None else self.record(shape, path, depth)
        if kind not in ("object", "array"):
            node = _scalar(shape, kind, path)
            return replace(node, path=node.logical or node.kind) if depth is None else node
        keywords = _VALUES if kind == "object" else _ITEMS
        kind, mark = ("map", "{}") if kind == "object" else ("array", "[]")
        if depth is None:
            return JsonType(kind, kind)
        inner = _inside(shape, lambda one: self._counted(one.under(*keywords)))
        return JsonType(kind, path, members=(self.build(inner, path + mark, depth + 1),))

    def _counted(self, subschemas: list[Subschema]) -> list[Subschema]:
        self._count(0, sum(one.cost for one in subschemas))
        return subschemas

    def _count(self, types: int, work: int) -> None:
        self._types, self._work = self._types + types, self._work + work
        if self._types > _MOST_TYPES or self._work > _MOST_WORK:
            raise OverflowError


def _scalar(shape: Shape, kind: str, path: str) -> JsonType:
    formats = _allowed(shape, lambda one: {str(one.keywords["format"])} if "format" in one.keywords else None)
    name = next(iter(formats)) if formats and len(formats) == 1 else ""
    if kind == "boolean":
        return JsonType(kind, path)
    if kind == "string" and name in FORMATS:
        return JsonType(FORMATS[name][0], path, logical=FORMATS[name][1], format=name)
    if kind == "string":
        allowed = _allowed(shape, lambda one: None if _listed(one) is None else set(_symbols(one))) or set()
        symbols = dict.fromkeys(
            each for one in _subschemas(shape) for each in _symbols(one) if each in allowed
        )
        return JsonType("enum" if symbols else kind, path, symbols=tuple(symbols))
    for given in (one.keywords for one in _subschemas(shape)):
        match name, given.get("precision"), given.get("scale", 0):
            case "decimal", int(precision), int(scale) if 0 <= scale <= precision and 0 < precision <= 1_000:
                return JsonType("bytes", path, logical="decimal", precision=precision, scale=scale)
        bounds = (given.get(key) for key in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"))
        wide = any(isinstance(one, int | Decimal) and not -(2**63) <= one <= 2**63 for one in bounds)
        if kind == "integer" and (wide or name == "uint64"):
            return JsonType("bytes", path, logical="decimal", precision=COLUMN_DIGITS)
    return JsonType("long" if kind == "integer" else "double", path)


def _names(keys: set[str]) -> Iterator[tuple[str, str]]:
    """Each key with its field's name. Sorted, so that a masked schema has its source's order of columns."""
    taken = set(keys)
    for key in sorted(keys):
        name = respelt(key)
        while name != key and name in taken:
            name += "_"
        taken.add(name)
        yield key, name


def _subschemas(shape: Shape) -> Iterator[Subschema]:
    for part in shape:
        yield from (part,) if isinstance(part, Subschema) else (one for b in part for one in _subschemas(b))


def _allowed(shape: Shape, allows: _Allows) -> set[Any] | None:
    found = None
    for part in shape:
        each = [allows(part)] if isinstance(part, Subschema) else [_allowed(one, allows) for one in part]
        if None not in each:
            either = set().union(*filter(None, each))
            found = either if found is None else found & either
    return found


def _only(shape: Shape, kind: str) -> Shape:
    """Without the branches that take no value of that kind."""
    parts: list[Any] = []
    for part in shape:
        if isinstance(part, Subschema):
            parts.append(part)
        else:
            left = [_only(one, kind) for one in part if (kinds := _kinds(one)) is None or kind in kinds]
            parts += left[0] if len(left) == 1 else [tuple(left)]
    return tuple(parts)


def _inside(shape: Shape, of: Callable[[Subschema], list[Subschema]], skip_silent: bool = False) -> Shape:
    """The shape of a part of a value, for which each subschema allows any one of those that `of` gives."""
    parts: list[Any] = []
    for part in shape:
        if isinstance(part, Subschema):
            branches = list(map(shape_of, of(part)))
        else:
            branches = [found for one in part if (found := _inside(one, of, skip_silent)) or not skip_silent]
        parts += branches[0] if len(branches) == 1 else [tuple(branches)] if any(branches) else []
    return tuple(dict.fromkeys(parts))


def _kinds(shape: Shape) -> set[str] | None:
    return _allowed(shape, _own_kinds)


@lru_cache(maxsize=4096)
def _own_kinds(one: Subschema) -> set[str] | None:
    if (given := one.keywords.get("type")) is None:
        if (values := _listed(one)) is None:
            return None
        given = [_KINDS.get(type(each)) or ("integer" if each == int(each) else "number") for each in values]
    kinds = set(map(str, given)) if isinstance(given, list) else {str(given)}
    return kinds | {"integer"} if "number" in kinds else kinds


def _implied_kinds(one: Subschema) -> set[str] | None:
    """A schema with `properties` and no `type` is meant for objects, though it takes any other value."""
    implied = {kind for keyword, kind in _IMPLIED.items() if keyword in one.keywords}
    return _own_kinds(one) if "type" in one.keywords or not implied else implied


def _listed(one: Subschema) -> list[Any] | None:
    values = [one.keywords["const"]] if "const" in one.keywords else one.keywords.get("enum")
    return values if isinstance(values, list) else None


def _symbols(one: Subschema) -> list[str]:
    return [each for each in _listed(one) or () if isinstance(each, str)]
