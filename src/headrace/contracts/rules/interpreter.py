"""Evaluates a rule's Polars expression on one decoded record, in Python.

Polars takes a tenth of a millisecond for any frame, which is too long for a producer that sends one record a
call. No rule is written again here: the expression's own tree is read. Only operations that are known to give
what Polars gives are listed, and any other raises `NeedsPolars`, so the caller can always ask Polars instead.
"""

import io
import json
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Annotated, Any, NamedTuple

import polars as pl
from pydantic import StringConstraints, TypeAdapter

from headrace.contracts.odcs.properties import FrameField
from headrace.contracts.rules.rule import ARRIVED
from headrace.core.clock import now_ms
from headrace.schemas.model.columns import branch_columns
from headrace.schemas.model.types import COLUMN_DIGITS, Field, Type

#: A decoded record. Within an array or map, it also has the element, under the name of its column.
Row = Mapping[str, Any]


class NeedsPolars(Exception):
    """The expression, or a value that it met, is one on which Python might differ from Polars."""


class _Value(NamedTuple):
    #: int, float, text, bytes, bool or null; `physical` for a time or decimal; else the kind of its type.
    sort: str
    of: Callable[[Row], Any]
    type: Type | None = None
    is_constant: bool = False


def interpret(root: Type, condition: pl.Expr, scope: FrameField | None = None) -> Callable[[Row], object]:
    """A function that is true of a record if the condition is, or with `scope`, if it is for any element.

    Both this and the function may raise NeedsPolars.
    """
    columns, containers = {field.name: field.type for field in root.fields}, list[FrameField]()
    while scope:
        containers.insert(0, scope)
        scope = scope.scope
    try:
        return _within(containers, condition, columns)
    except (pl.exceptions.PolarsError, RecursionError):  # It calls Python, or is very deep.
        raise NeedsPolars from None


def interpret_key_text(root: Type, path: str) -> Callable[[Row], Any]:
    """As `keys.key_text`, for text, integers, dates and timestamps. Raises NeedsPolars for other types."""
    value, node = reduce(_member, path.split("."), _Value("record", lambda row: row, root)), root.at(path)
    if value.sort == "text":
        return value.of
    if value.sort == "int" or (node and node.present.meaning in ("date", "timestamp", "local-timestamp")):
        return _strict("text", str, value).of
    raise NeedsPolars


def _within(scopes: Sequence[FrameField], test: pl.Expr, columns: dict[str, Type]) -> Callable[[Row], object]:
    tree = json.loads((scopes[0].column if scopes else test).meta.serialize(format="json"))
    value = _compile(tree, columns)
    if not scopes:
        return value.of
    if not value.type or value.sort not in ("array", "map"):
        raise NeedsPolars
    name, items, element = scopes[0].element_column, value.of, value.type.inner
    if value.sort == "map":
        element = Type("record", "", fields=(Field("key", Type("string", "")), Field("value", element)))
        items = _strict("", lambda map: [{"key": key, "value": one} for key, one in map.items()], value).of
    holds = _within(scopes[1:], test, columns | {name: element})
    return lambda row: any(holds({**row, name: item}) for item in items(row) or ())


def _compile(node: Any, columns: Mapping[str, Type]) -> _Value:
    match node:
        case {"Column": name}:
            if name == ARRIVED:
                return _Value("int", lambda row: now_ms())
            return _typed(columns[name], operator.itemgetter(name))
        case {"Literal": literal}:
            return _literal(literal)
        case {"Cast": {"expr": inner, "dtype": {"Literal": str(dtype)}}}:
            name, inputs = f"Cast {dtype}", [inner]
        case {"BinaryExpr": {"left": left, "op": name, "right": right}}:
            inputs = [left, right]
        case {"Ternary": {"predicate": test, "truthy": yes, "falsy": no}}:
            name, inputs = "Ternary", [test, yes, no]
        case {"Function": {"input": [inner], "function": {"StructExpr": {"FieldByName": name}}}}:
            return _member(_compile(inner, columns), name)
        case {"Function": {"input": [_, *_] as inputs, "function": function}}:
            name = _words(function)
        case _:
            raise NeedsPolars
    operands = [_compile(one, columns) for one in inputs]
    value = _call(name, operands)
    return _constant(value.sort, value.of({})) if all(one.is_constant for one in operands) else value


def _words(function: Any) -> str:
    """A function's name and all its options, so that one with an unknown option is itself unknown."""
    if isinstance(function, dict):
        return " ".join(f"{key} {_words(value)}" for key, value in function.items())
    return str(function)


def _call(name: str, operands: list[_Value]) -> _Value:
    first, last = operands[0], operands[-1]
    of, sorts = first.of, " ".join(one.sort for one in operands)
    if (name, sorts) in _UNCHANGED:
        return first._replace(sort=_UNCHANGED[name, sorts])
    if (name, sorts) in _STRICT:
        return _strict(*_STRICT[name, sorts], *operands)
    match name, sorts:
        case "Boolean IsNull", _:
            return _Value("bool", lambda row: of(row) is None)
        case "Boolean IsNotNull", _:
            return _Value("bool", lambda row: of(row) is not None)
        case (("And" | "Boolean AllHorizontal" | "Or" | "Boolean AnyHorizontal"), _) if (
            _sort(operands) == "bool"
        ):
            decisive = name in ("Or", "Boolean AnyHorizontal")
            return reduce(lambda left, right: _kleene(decisive, left, right), operands)
        case "Ternary", _:
            yes, no = operands[1].of, last.of
            return _Value(_sort(operands[1:]), lambda row: yes(row) if of(row) else no(row))
        case (("FillNull" | "Coalesce"), _) if len(operands) == 2:
            other = last.of
            return _Value(_sort(operands), lambda row: other(row) if (one := of(row)) is None else one)
        case "StringExpr StripChars", "text null":
            return _strict("text", lambda text: text.strip(_WHITESPACE), first)
        case "Boolean IsIn nulls_equal False", "text set" | "int set":
            return _strict("bool", last.of({}).__contains__, first)
        case "StringExpr Contains literal False strict True", "text text" if last.is_constant:
            return _strict("bool", _search(last.of({})), first)
    raise NeedsPolars


def _sort(values: Sequence[_Value]) -> str:
    """The plain sort that they share."""
    sorts = {one.sort for one in values} - {"null"}
    if len(sorts) != 1 or not sorts <= {*_PLAIN}:
        raise NeedsPolars
    return sorts.pop()


def _constant(sort: str, value: Any) -> _Value:
    return _Value(sort, lambda row: value, is_constant=True)


def _literal(literal: Any) -> _Value:
    match literal:
        case {"Series": _} | {"Scalar": {"List": _}}:
            text = io.StringIO(json.dumps({"Literal": literal}))
            items = pl.select(pl.Expr.deserialize(text, format="json")).to_series()
            if items.dtype in (pl.List(pl.String), pl.List(pl.Int128)):
                return _constant("set", frozenset(items.to_list()[0]))
        case {"Scalar": {"Null": str(dtype)}} if dtype in _LITERALS:
            return _constant(_LITERALS[dtype], None)
        case {"Scalar": scalar} | {"Dyn": scalar}:
            [(dtype, value)] = scalar.items()
            if dtype in _LITERALS and value is not None:  # JSON has null for an infinity.
                return _constant(_LITERALS[dtype], bytes(value) if dtype == "Binary" else value)
    raise NeedsPolars


def _typed(node: Type, of: Callable[[Row], Any]) -> _Value:
    """A decoded value as its column has it. See `model.columns.visible`."""
    node = node.present
    value = _Value(_KINDS.get(node.kind, node.kind), of, node)
    if node.logical == "uuid":
        return _strict("text", str.lower, value)
    if node.meaning == "time":
        return _strict("physical", (10**9 // node.ticks).__mul__, value)
    if node.logical:
        return _Value("wide decimal" if node.precision > COLUMN_DIGITS else "physical", of)
    return _strict("float", _finite, value) if value.sort == "float" else value


def _member(holder: _Value, name: str) -> _Value:
    if holder.type and holder.sort == "union":
        index, branch = branch_columns(holder.type)[name]
        return _typed(branch, _strict("", lambda pair: pair[1] if pair[0] == index else None, holder).of)
    if holder.type and (node := holder.type.at(name)):
        return _typed(node, _strict("", operator.itemgetter(name), holder).of)
    raise NeedsPolars


def _strict(sort: str, function: Callable[..., Any], *operands: _Value) -> _Value:
    """Null where any operand is."""
    first, rest = operands[0].of, [one.of for one in operands[1:]]
    if not rest:
        return _Value(sort, lambda row: None if (one := first(row)) is None else function(one))
    if len(rest) == 1 and operands[1].is_constant and (other := rest[0]({})) is not None:
        return _Value(sort, lambda row: None if (one := first(row)) is None else function(one, other))
    return _Value(
        sort, lambda row: None if None in (all := [one.of(row) for one in operands]) else function(*all)
    )


def _kleene(decisive: bool, left: _Value, right: _Value) -> _Value:
    """SQL's OR, if True is decisive, or its AND."""
    first, second = left.of, right.of
    if left.is_constant and first({}) is (not decisive):
        return right._replace(sort="bool")

    def combined(row: Row) -> Any:
        if (one := first(row)) is decisive or (other := second(row)) is decisive:
            return decisive
        return None if one is None or other is None else not decisive

    return _Value("bool", combined)


def _search(pattern: str) -> Callable[[str], bool]:
    """Pydantic has the engine that Polars has, Rust's. Python's has another syntax, and can backtrack."""
    return TypeAdapter(Annotated[str, StringConstraints(pattern=pattern)]).validator.isinstance_python


def _only_if(holds: Callable[[Any], object], function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, for where its last argument is one for which it gives what Polars does."""

    def guarded(*arguments: Any) -> Any:
        if not holds(arguments[-1]):
            raise NeedsPolars
        return function(*arguments)

    return guarded


def _finite(number: float) -> float:
    """No NaN gets as far as a comparison, since Polars orders it above every number."""
    if not math.isfinite(number):
        raise NeedsPolars
    return number


_PLAIN = ("int", "float", "text", "bytes", "bool")
_KINDS = {
    "long": "int",
    "double": "float",
    "string": "text",
    "enum": "text",
    "fixed": "bytes",
    "boolean": "bool",
}
_LITERALS = {"Null": "null", "Boolean": "bool", "String": "text", "Str": "text", "Binary": "bytes"}
_LITERALS |= dict.fromkeys(("Int", "Int32", "Int64", "Int128"), "int") | {
    "Float": "float",
    "Float64": "float",
}
_COMPARISONS = {"Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtEq": "le", "Gt": "gt", "GtEq": "ge"}
#: Unicode's. Python also counts the separators 0x1C to 0x1F.
_WHITESPACE = "".join(filter(str.isspace, map(chr, [*range(0x1C), *range(0x20, 0x3001)])))

#: By the operation and its operands' sorts: the sort of a result that is the first operand itself.
_UNCHANGED = {
    ("ToPhysical", "physical"): "int",
    ("ToPhysical", "int"): "int",
    ("Cast Int128", "int"): "int",
    ("Cast Float64", "float"): "float",
    ("Cast String", "text"): "text",
    ("Cast Boolean", "bool"): "bool",
    ("Cast Boolean", "null"): "bool",
}
#: Likewise the sort and the function of the results that are null where an operand is. Integers do not wrap,
#: since `sql.exact` gives each one room. A `float` field is always cast to Float64 before it is used.
_STRICT: dict[tuple[str, str], tuple[str, Callable[..., Any]]] = {
    **{
        (name, f"{sort} {sort}"): ("bool", getattr(operator, how))
        for name, how in _COMPARISONS.items()
        for sort in _PLAIN
    },
    ("Boolean Not", "bool"): ("bool", operator.not_),
    ("Cast Int64", "int"): ("int", _only_if(range(-(2**63), 2**63).__contains__, int)),
    ("Cast Float64", "int"): ("float", float),
    ("Cast String", "int"): ("text", str),
    ("Plus", "int int"): ("int", operator.add),
    ("Minus", "int int"): ("int", operator.sub),
    ("Multiply", "int int"): ("int", operator.mul),
    ("FloorDivide", "int int"): ("int", _only_if(bool, operator.floordiv)),
    ("Modulus", "int int"): ("int", _only_if(bool, operator.mod)),
    ("Plus", "float float"): ("float", lambda left, right: _finite(left + right)),
    ("Minus", "float float"): ("float", lambda left, right: _finite(left - right)),
    ("Multiply", "float float"): ("float", lambda left, right: _finite(left * right)),
    ("Abs", "float"): ("float", abs),
    ("Negate", "float"): ("float", operator.neg),
    ("Boolean IsNan", "float"): ("bool", math.isnan),
    ("Boolean IsNotNan", "float"): ("bool", math.isfinite),
    ("Boolean IsFinite", "float"): ("bool", math.isfinite),
    ("Plus", "text text"): ("text", operator.add),
    ("StringExpr LenChars", "text"): ("int", len),
    ("StringExpr LenBytes", "text"): ("int", lambda text: len(text.encode())),
    ("StringExpr Lowercase", "text"): ("text", _only_if(str.isascii, str.lower)),
    ("StringExpr Uppercase", "text"): ("text", _only_if(str.isascii, str.upper)),
    ("StringExpr Head", "text int"): ("text", lambda text, count: text[:count]),
    ("StringExpr StartsWith", "text text"): ("bool", str.startswith),
    ("StringExpr EndsWith", "text text"): ("bool", str.endswith),
    ("StringExpr Contains literal True strict False", "text text"): ("bool", operator.contains),
    ("BinaryExpr Size", "bytes"): ("int", len),
    ("ListExpr Length", "array"): ("int", len),
    ("ListExpr Length", "map"): ("int", len),
}
