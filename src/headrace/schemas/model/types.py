"""The type model: a schema as a finite tree in which every node knows its field path.

Every format parses into these types, whose names and ranges are Avro's. A *decoded value* is plain Python: a
record or map is a dict, an enum or UUID is text, a date or time is its number, a decimal is its unscaled
integer, and a union of several non-null types is `(branch index, value)` or None.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache, cached_property
from typing import Any

#: How deep records, arrays and maps may lie within one another.
MAX_DEPTH = 100
#: The most digits that a decimal column holds. Wider decimals are text in the frame.
COLUMN_DIGITS = 38
UUID_TEXT = re.compile("-".join(f"[0-9a-fA-F]{{{digits}}}" for digits in (8, 4, 4, 4, 12)))
NO_DEFAULT: Any = object()
#: In a record that came as JSON: the keys that its type lacks, as a JSON object. No field has this name.
UNKNOWN_KEYS = "#unknown"
#: What would make a name read as a path, a column selector, or one of the gate's own columns.
_NOT_IN_NAMES = re.compile(r'[.\[\]{}"\\\x00-\x1f]|^[#^*]|^$')
_TICKS = {"millis": 10**3, "micros": 10**6, "nanos": 10**9}
_DAY = 86_400
_FIRST_DAY, _LAST_DAY = -719_162, 2_932_896  # 0001-01-01 and 9999-12-31
_FLOAT = struct.Struct("<f")


class FieldError(Exception):
    """The value or type at `path` cannot be read as the type that is wanted. The message quotes no value."""

    def __init__(self, path: str, message: str) -> None:
        super().__init__(message)
        self.path = path


@dataclass(eq=False)
class Field:
    name: str
    type: Type
    aliases: tuple[str, ...] = ()
    default: Any = NO_DEFAULT

    @property
    def blank(self) -> Any:
        """What a record without this field is taken to have: its default, else None."""
        return None if self.default is NO_DEFAULT else self.default


@dataclass(eq=False)
class Type:
    #: null, boolean, int, long, float, double, bytes, string, enum, fixed, record, array or map; or
    #: `optional` (T or null), `union` (any other union), or `recursion` (a record inside itself).
    kind: str
    path: str
    name: str = ""
    aliases: tuple[str, ...] = ()
    logical: str = ""
    precision: int = 0
    scale: int = 0
    size: int = 0
    #: The least and greatest number, where the type holds fewer than its kind does: an unsigned integer.
    limits: tuple[int, int] | None = None
    symbols: tuple[str, ...] = ()
    #: Each symbol's number, in a format that numbers them. Of symbols with one number, the first is read.
    numbers: tuple[int, ...] = ()
    #: Whether such an enum also takes any other 32-bit number. Its decoded value is then that number as text.
    is_open: bool = False
    #: An enum's default symbol.
    fallback: str | None = None
    #: In a type from `resolution.widened`: the writer's symbols for which a reader would take the `fallback`.
    added_symbols: tuple[str, ...] = ()
    fields: tuple[Field, ...] = ()
    #: A union's branches, or the one type of an array's items or a map's values.
    members: tuple[Type, ...] = ()
    #: The enclosing record that a `recursion` stands for.
    target: Type | None = field(default=None, repr=False)
    #: Whether it is a string that holds the text of any JSON value.
    is_text: bool = False
    #: For `Format.declare`: the description and tags of the root, or of the field that has this type.
    doc: str = ""
    tags: tuple[str, ...] = ()

    @cached_property
    def inner(self) -> Type:
        """What an array, map or optional holds, or what a recursion repeats."""
        return self.target or next((each for each in self.members if each.kind != "null"), self.members[0])

    @property
    def present(self) -> Type:
        """The type of a value that is not null: what an optional holds, and any other type itself."""
        return self.inner if self.kind == "optional" else self

    @cached_property
    def nullable(self) -> bool:
        return any(each.kind == "null" for each in self.branches)

    @property
    def branches(self) -> tuple[Type, ...]:
        return self.members if self.kind in ("optional", "union") else (self,)

    @property
    def step(self) -> str:
        """The last name in its path. For a branch of a union, that is the branch's label."""
        return self.path.rpartition(".")[2]

    @property
    def meaning(self) -> str:
        """The logical type without its unit: `timestamp` for `timestamp-millis`."""
        return self.logical.rpartition("-")[0] or self.logical

    @property
    def ticks(self) -> int:
        """How many units of a time or timestamp make a second; 1 for other types."""
        return _TICKS.get(self.logical.rpartition("-")[2], 1)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The least and greatest number of an integer, time or decimal that consumers can read."""
        if self.limits:
            return self.limits
        if self.logical == "decimal":
            return 1 - 10**self.precision, 10**self.precision - 1
        if self.logical == "date":
            return _FIRST_DAY, _LAST_DAY
        if self.meaning == "time":
            return 0, _DAY * self.ticks - 1
        if self.logical and self.ticks < _TICKS["nanos"]:
            return _FIRST_DAY * _DAY * self.ticks, (_LAST_DAY + 1) * _DAY * self.ticks - 1
        return (-(2**31), 2**31 - 1) if self.kind == "int" else (-(2**63), 2**63 - 1)

    @property
    def children(self) -> tuple[Type, ...]:
        return (*self.members, *(each.type for each in self.fields))

    def walk(self) -> Iterator[Type]:
        yield self
        for child in self.children:
            yield from child.walk()

    def at(self, path: str) -> Type | None:
        """The type at a dotted path through records, if there is one."""
        node: Type | None = self
        for name in path.split("."):
            node = node and next((each.type for each in node.present.fields if each.name == name), None)
        return node

    def __str__(self) -> str:
        if self.logical == "decimal":
            return f"decimal({self.precision}, {self.scale})"
        if self.kind in ("optional", "union"):
            return " or ".join(map(str, self.members))
        return self.logical or self.name or self.kind


def unrolled(node: Type) -> Type:
    """The record that a recursion stands for; any other type itself."""
    return node.target or node


def child_path(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def respelt(key: str) -> str:
    """A JSON key as a field's name."""
    return _NOT_IN_NAMES.sub("_", key)


def within(path: str, outer: str) -> bool:
    """Whether `path` is `outer` or lies beneath it. The empty path is the whole record."""
    return outer in ("", path) or path.startswith((f"{outer}.", f"{outer}[", f"{outer}{{"))


def overlaps(path: str, others: Collection[str]) -> bool:
    return any(within(path, other) or within(other, path) for other in others)


def holds_personal(outer: str, personal: Collection[str]) -> bool:
    return any(within(path, outer) for path in personal)


def with_recursions(personal: Collection[str], recursions: Mapping[str, str]) -> frozenset[str]:
    """Adds each recursion whose record has a personal field: a recursion is stored as a single value."""
    found = frozenset(personal)
    while more := {
        at for at, target in recursions.items() if at not in found and holds_personal(target, found)
    }:
        found |= more
    return found


def bounded(node: Type, number: int) -> int:
    """The number, if it is within the type's `bounds`. Raises FieldError."""
    low, high = node.bounds
    if low <= number <= high:
        return number
    raise out_of_range(node)


def out_of_range(node: Type) -> FieldError:
    if node.logical == "decimal":
        return FieldError(node.path, f"has more digits than {node} holds")
    if node.meaning == "time":
        return FieldError(node.path, f"is not a time of day as {node}")
    if node.logical and not node.logical.endswith("nanos"):
        return FieldError(node.path, f"lies outside the years 1 to 9999 as {node}; check its unit")
    return FieldError(node.path, f"is out of range for {node}")


def uuid_text(node: Type, text: str) -> str:
    if not UUID_TEXT.fullmatch(text):
        raise FieldError(node.path, "is not a UUID of 8-4-4-4-12 hexadecimal digits")
    return text.lower() if node.kind == "fixed" else text


def utf8(node: Type, data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise FieldError(node.path, "is not UTF-8 text") from None


def single(number: float) -> float:
    """The nearest 32-bit float."""
    try:
        return float(_FLOAT.unpack(_FLOAT.pack(float(number)))[0])
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def decimal_text(unscaled: int, scale: int) -> str:
    return format(Decimal(f"{unscaled}e-{scale}"), "f")


def deferred(build: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """The function that `build` returns, built at its first call, so that a recursive type compiles."""
    built = cache(build)
    return lambda *arguments: built()(*arguments)
