"""The types that a contract gives its fields, in the type model."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from headrace.contracts.odcs.node import YamlNode
from headrace.schemas.model.types import COLUMN_DIGITS, Field, Type, child_path

#: The logical type that each plain `physicalType` stands for, without any size in brackets.
_PHYSICAL = {
    "string": "string|text|n?(var)?char|uuid|bytes|(var)?binary",
    "integer": "(tiny|small|big)?int|integer|long|int(32|64)",
    "number": "float(32|64)?|double( precision)?|real|decimal|numeric|number",
    "boolean": "bool(ean)?",
    "date": "date",
    "time": "time(-m[a-z]+)?",
    "timestamp": "(local-)?timestamp.*|datetime",
}
#: The logical type that each option implies.
_OPTIONS = {
    "string": "(min|max)Length|pattern|format",
    "array": "(min|max|unique)Items",
    "object": "(min|max)Properties|required",
}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_VALUES = {bool: "boolean", int: "integer", float: "number", str: "string"}
_DECIMAL = re.compile(r"(?:decimal|numeric|number) ?\( ?(\d{1,2}) ?(?:, ?(\d{1,2}) ?)?\)")
#: The digits of the integer formats that a long cannot hold.
_WIDE = {"u64": 20, "i128": COLUMN_DIGITS, "u128": COLUMN_DIGITS}


def written_name(node: YamlNode) -> str:
    return (node["physicalName"] or node["name"]).text


def record_name(schema_object: YamlNode) -> str:
    """Its `physicalName` if that is like a record's, `shop.Order`, and not like a topic's or a table's."""
    physical = schema_object["physicalName"].text
    return physical if physical.rpartition(".")[2][:1].isupper() else schema_object["name"].text


def stored_properties(holder: YamlNode) -> list[YamlNode]:
    """Those that describe a field of a record."""
    return [one for one in holder["properties"].entries() if one["semanticType"].value != "measure"]


@dataclass
class DeclaredTypes:
    """Turns one contract's schema objects into record types. The contract need not be free of faults."""

    #: The type of a property that gives no sign of one, by its path.
    untyped: Callable[[YamlNode, str], Type]
    #: Whether `required` and formats narrow the types. If not, only the contract's own rules judge those.
    strict: bool = False
    #: Gives a schema object or a property its name, from the one that it would have.
    name_of: Callable[[YamlNode, str], str] = lambda _, name: name
    _names: set[str] = field(default_factory=set)

    def records(self, objects: list[YamlNode]) -> list[Type]:
        names = [self.name_of(one, record_name(one)) for one in objects]
        self._names.update(names)
        return [self._record(one, "", name) for one, name in zip(objects, names, strict=True)]

    def _record(self, holder: YamlNode, path: str, name: str) -> Type:
        listed = {one.text for one in holder["logicalTypeOptions"]["required"].entries()}
        fields: dict[str, Field] = {}
        for node in stored_properties(holder):
            if (own := self.name_of(node, written_name(node))) and own not in fields:
                stem = name + "".join(word[0].upper() + word[1:] for word in re.findall(r"[^\W_]+", own))
                required = is_required(node) or bool({own, node["name"].text} & listed)
                inner = self._type(node, child_path(path, own), stem)
                declared = inner if required and self.strict else optional(inner)
                declared.doc = node["description"].text.strip()
                fields[own] = (
                    Field(own, declared) if declared is inner else Field(own, declared, default=None)
                )
        doc = "" if path else holder["description"].text.strip()
        return Type("record", path, name, fields=tuple(fields.values()), doc=doc)

    def _type(self, node: YamlNode, path: str, name: str) -> Type:
        match logical_type(node):
            case "object" if stored_properties(node):
                return self._record(node, path, self._unused(name))
            case "map" if logical_type(node["map"]["key"]) not in ("", "string"):
                sides = [
                    Field(side, self._element(node["map"][side], f"{path}[].{side}", name + side.title()))
                    for side in ("key", "value")
                ]
                entry = Type("record", f"{path}[]", self._unused(name), fields=tuple(sides))
                return Type("array", path, members=(entry,))
            case "object" | "map":
                return Type("map", path, members=(self._element(node["map"]["value"], path + "{}", name),))
            case "array":
                return Type("array", path, members=(self._element(node["items"], path + "[]", name),))
            case "vector":
                return Type("array", path, members=(Type("double", path + "[]"),))
            case "":
                return self.untyped(node, path)
            case "date" | "time" | "timestamp" as kind:
                return _time(node, kind, path, self.strict)
            case kind:
                return _scalar(node, kind, path, self.strict)

    def _element(self, node: YamlNode, path: str, name: str) -> Type:
        inner = self._type(node, path, name)
        return inner if self.strict else optional(inner)

    def _unused(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name


def optional(inner: Type) -> Type:
    return Type("optional", inner.path, members=(Type("null", inner.path), inner))


def is_required(node: YamlNode) -> bool:
    """A key is required, and so is each object that holds one."""
    return bool(node["required"].value) or _holds_key(node)


def _holds_key(node: YamlNode) -> bool:
    is_key = node["primaryKey"].value or node["partitioned"].value
    return bool(is_key) or any(map(_holds_key, node["properties"].entries()))


def logical_type(node: YamlNode) -> str:
    """As written, or else what the property's other keys imply. Empty if none does."""
    options, physical = node["logicalTypeOptions"], _physical_type(node).partition("(")[0].strip()
    values = {_VALUES.get(type(one["value"].value)) for one in node["enum"].entries()} - {None}
    bounds = [
        options[key].value for key in _BOUNDS if options[key] and not isinstance(options[key].value, bool)
    ]
    signs = [
        node["logicalType"].text,
        *(kind for key, kind in (("map", "map"), ("items", "array"), ("properties", "object")) if node[key]),
        *(kind for kind, names in _PHYSICAL.items() if re.fullmatch(names, physical)),
        *("timestamp" if isinstance(bound, str) else "number" for bound in bounds),
        *(
            kind
            for kind, keys in _OPTIONS.items()
            for key in options.value or ()
            if re.fullmatch(keys, str(key))
        ),
        *(kind for kind in ("string", "number", "integer", "boolean") if kind in values),
    ]
    return next(filter(None, signs), "")


def _physical_type(node: YamlNode) -> str:
    return node["physicalType"].text.strip().lower()


def _scalar(node: YamlNode, kind: str, path: str, strict: bool) -> Type:
    physical, form = _physical_type(node), node["logicalTypeOptions"]["format"].text.lower()
    sizes = {physical, form} if strict else set()
    if kind == "string":
        if strict and re.fullmatch(r"bytes|(var)?binary(\(.*)?", physical):
            return Type("bytes", path)
        return Type("string", path, logical="uuid" if "uuid" in sizes else "")
    if digits := _DECIMAL.fullmatch(physical):
        precision, scale = int(digits[1]), int(digits[2] or 0)
        if (
            scale <= precision <= COLUMN_DIGITS
            and precision
            and kind in ("number", "" if scale else "integer")
        ):
            return Type("bytes", path, logical="decimal", precision=precision, scale=scale)
    if kind == "integer" and form in _WIDE:
        return Type("bytes", path, logical="decimal", precision=_WIDE[form])
    if kind == "integer":
        is_small = sizes & {"i8", "i16", "i32", "u8", "u16", "tinyint", "smallint", "int", "int32"}
        return Type("int" if is_small and form not in ("u32", "i64") else "long", path)
    return Type(kind if kind == "boolean" else "float" if sizes & {"f32", "float32"} else "double", path)


def _time(node: YamlNode, kind: str, path: str, strict: bool) -> Type:
    """Text, which the contract's own rules read, unless the formats have a type with the same spelling."""
    options, physical = node["logicalTypeOptions"], _physical_type(node)
    form, zoned = options["format"].text, options["timezone"]
    if kind == "date" and re.fullmatch(_PHYSICAL["timestamp"], physical):
        kind = "timestamp"
    # Version 3.0 has only `date` for all times.
    is_old = re.match(r"v3\.0\.", str(node.findings.document.data.get("apiVersion"))) and physical != "date"
    if re.match(_PHYSICAL["string"], physical):
        return Type("string", path)
    if kind == "date" and (form == "yyyy-MM-dd" or not (form or is_old)):
        return Type("int", path, logical="date")
    if form or kind == "date" or (kind == "time" and (zoned.value or not strict)):
        return Type("string", path)
    if kind == "time":
        return Type("long", path, logical="time-micros")
    is_local = not zoned.value if zoned else bool(re.search("^local-|ntz|without", physical))
    unit = re.search("millis|nanos", physical) if strict else None
    return Type("long", path, logical=f"{'local-' * is_local}timestamp-{unit[0] if unit else 'micros'}")
