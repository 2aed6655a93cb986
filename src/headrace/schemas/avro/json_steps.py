"""Makes the tables by which the kernel in `avro.json_walk` writes JSON as one schema's Avro."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache

import numpy as np

from headrace.schemas.avro import json_walk as w
from headrace.schemas.avro.encoding import Encode, encoder
from headrace.schemas.json import tokens as t
from headrace.schemas.json.records import JsonConverter, candidates, item_width, wrappers
from headrace.schemas.model.json_data import to_json
from headrace.schemas.model.types import NO_DEFAULT, Field, Type, unrolled

_UNIONS = "optional", "union"
_ACTIONS = {
    **dict.fromkeys(_UNIONS, w.UNION),
    **dict.fromkeys(("bytes", "fixed"), w.OTHER_TEXT),
    **dict.fromkeys(("float", "double"), w.REAL),
    **dict.fromkeys(("int", "long"), w.INTEGER),
    "record": w.RECORD,
    "array": w.ARRAY,
    "map": w.MAP,
    "null": w.NULL,
    "boolean": w.BOOLEAN,
    "string": w.STRING,
    "enum": w.ENUM,
}
_FORMS = {"date": t.DATE, "time": t.CLOCK, "local-timestamp": t.LOCAL, "timestamp": t.INSTANT}


class JsonStepTable:
    """A step for each type. A type's children have steps in a row, and a recursion has those of its record.

    A `lenient` table writes the type `with_nulls`, and defers unions and UUIDs, whose faults it cannot place.
    """

    def __init__(self, root: Type, prefix: bytes, converter: JsonConverter, lenient: bool) -> None:
        self.nodes, self.text = [Type("string", ""), root], bytearray()
        self._converter, self._lenient, self._choices = converter, lenient, list[int]()
        self._children: dict[Type, int] = {}
        self._names: list[list[int]] = []
        self._zones = cache(lambda zone: self._listed(_offsets(zone)))
        places: list[tuple[int, Field | None]] = [(-1, None)] * 2
        for node in self.nodes:  # The lists grow.
            self._children[node] = len(self.nodes) if node.children else -len(self._children)
            self.nodes += node.children
            for index, child in enumerate(node.children):
                tag = (
                    index
                    if node.kind in _UNIONS
                    else 0
                    if lenient and child.kind not in (*_UNIONS, "null")
                    else -1
                )
                places.append((tag, node.fields[index] if node.fields else None))
        steps = np.array([self._step(node, *place) for node, place in zip(self.nodes, places, strict=True)])
        steps[w.ROOT, w.DEFAULT :] = self._span(prefix)
        names = np.full((4 * len(self._names) + 1, 4), w.UNKNOWN)
        text = np.frombuffer(self.text + bytes(t.PADDING), np.uint8)
        for owner, begin, end, meaning in self._names:
            slot = w.first_slot(text, begin, end, owner, len(names))
            while names[slot, -1] != w.UNKNOWN:
                slot = (slot + 1) % len(names)
            names[slot] = owner, begin, end, meaning
        self.arrays = steps, np.array(self._choices, np.int64), names

    def encoder(self, node: Type) -> Encode:
        return encoder(_nullable(node) if self._lenient else node)

    def _step(self, node: Type, tag: int, field: Field | None) -> list[int]:
        name = default = -1, -1
        if field:
            name = self._span(to_json(field.name))
            if field.default is not NO_DEFAULT or node.nullable:
                default = self._span(self.encoder(node)(field.blank))
        children, deferred = self._children[unrolled(node)], self._lenient and node.kind == "union"
        for text, meaning in () if deferred else _meanings(node, children).items():
            # An alias may hold half of a surrogate pair, which then matches no key.
            self._names.append([children, *self._span(text.encode(errors="surrogatepass")), meaning])
        node, zone = unrolled(node), -1
        action, size, scale = _ACTIONS[node.kind], node.size or len(node.fields), node.scale
        if node.logical == "decimal":
            action = w.DECIMAL
        elif node.logical == "uuid" and self._lenient:
            action = w.OTHER_TEXT
        elif node.meaning in _FORMS:
            action, size, scale = w.TIME, _FORMS[node.meaning], len(str(node.ticks)) - 1
            if size == t.INSTANT and self._converter.zone(node) is not UTC:
                zone = self._zones(self._converter.zone(node))
        elif action == w.REAL:
            size = 4 if node.kind == "float" else 8
        elif action in (w.ARRAY, w.MAP):
            size = item_width(node)
        elif action == w.UNION:
            size = self._branches(node, children, {} if deferred else candidates(node))
        low, high = node.bounds if action >= w.DECIMAL else (0, 0)
        low, high = max(low, -(2**63)), min(high, 2**63 - 1)
        return [action, tag, children, size, scale, zone, low, high, *name, *default]

    def _branches(self, union: Type, children: int, order: dict[type, list[int]]) -> int:
        if union.kind == "optional":
            order = {kind: [union.members.index(union.inner)] for kind in order}
        order[type(None)] = [index for index, branch in enumerate(union.members) if branch.kind == "null"]
        lists = ([*(children + index for index in order.get(kind, ())), -1] for kind in t.PYTHON_TYPES)
        return self._listed(list(map(self._listed, lists)))

    def _listed(self, choices: list[int]) -> int:
        self._choices += choices
        return len(self._choices) - len(choices)

    def _span(self, text: bytes) -> tuple[int, int]:
        self.text += text
        return len(self.text) - len(text), len(self.text)


def with_nulls(node: Type) -> Type:
    """The type, which must not recur, with null allowed wherever a value lies within it."""
    fields = tuple(replace(field, type=_nullable(field.type)) for field in node.fields)
    members = tuple(map(with_nulls if node.kind in _UNIONS else _nullable, node.members))
    return replace(node, fields=fields, members=members)


def _nullable(node: Type) -> Type:
    if (node := with_nulls(node)).nullable:
        return node
    kind = "union" if node.kind == "union" else "optional"
    return Type(kind, node.path, members=(*node.branches, Type("null", node.path)))


def _meanings(node: Type, children: int) -> dict[str, int]:
    """By name: a union's branch as its step, and a symbol or a field as its index."""
    if node.kind in _UNIONS:
        return {name: children + index for name, index in wrappers(node).items()}
    aliases: dict[str, int] = {}
    for index, field in enumerate(node.fields):
        aliases |= {alias: w.AMBIGUOUS if alias in aliases else index for alias in field.aliases}
    return aliases | {name: index for index, name in enumerate(node.symbols or [f.name for f in node.fields])}


@cache
def _offsets(zone: tzinfo) -> list[int]:
    """The second fold of a day's end differs from its start also if the clock changes at midnight."""
    starts = [datetime(1970, 1, 1) + timedelta(day) for day in range(w.FIRST_DAY, w.LAST_DAY + 1)]
    pairs = (
        (zone.utcoffset(start), zone.utcoffset((start + timedelta(1)).replace(fold=1))) for start in starts
    )
    return [
        int(first.total_seconds()) if first is not None and first == last else t.DAY for first, last in pairs
    ]
