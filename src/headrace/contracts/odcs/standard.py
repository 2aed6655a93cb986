"""Holds a file to the standard's JSON Schema, with one plain finding for each fault.

A validator reports one misspelt key as a cascade up through every enclosing object, and takes time
exponential in the nesting. So this walks the schema itself and hands the validator only the leaves.
"""

import json
from collections.abc import Iterator
from functools import cache, reduce
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jsonschema import Draft201909Validator

from headrace.config.documents import suggestion
from headrace.contracts.odcs.node import YamlNode

_JsonSchema = dict[str, Any]
_WORDS = {
    "string": "text",
    "number": "a number",
    "integer": "a whole number",
    "boolean": "true or false",
    "array": "a list",
    "object": "a mapping of keys to values",
    "null": "empty",
}
_LIMITS = {
    "minimum": "must be at least {}",
    "exclusiveMinimum": "must be above {}",
    "minItems": "needs {} or more entries",
    "maxItems": "takes at most {} entries",
    "uniqueItems": "repeats an entry; remove one",
    "pattern": "may hold only letters, digits, _ and -",
}
_TYPES = Draft201909Validator.TYPE_CHECKER


def conform(contract: YamlNode) -> YamlNode:
    """Reports what does not fit, and returns the rest."""
    return contract.holding(_check(contract, _standard()))


def conform_options(options: YamlNode, logical_type: str) -> YamlNode:
    """For a property that left its logicalType to the Avro schema."""
    branches = _parts(_standard()["$defs"]["SchemaBaseProperty"], {"logicalType": logical_type})
    schema = _keys(list(branches))["logicalTypeOptions"]
    return options.holding(_check(options, schema) if options else None)


@cache
def _standard() -> _JsonSchema:
    """The newest schema, eased to take the spellings of 3.0 too."""
    package = find_spec("open_data_contract_standard")
    assert package is not None and package.origin is not None
    schema: _JsonSchema = json.loads(Path(package.origin).with_name("schema.json").read_bytes())
    schema["properties"]["apiVersion"] = {"type": "string"}
    library = schema["$defs"]["DataQualityLibrary"]
    library["properties"]["validValues"] = {"type": "array"}
    library["required"] = []
    for branch in schema["$defs"]["SchemaBaseProperty"]["allOf"][1:]:
        options = branch["then"]["properties"].get("logicalTypeOptions", {}).get("properties", {})
        for key in options.keys() & {"exclusiveMinimum", "exclusiveMaximum"}:
            options[key]["type"] = [options[key]["type"], "boolean"]
    return schema


def _check(part: YamlNode, schema: _JsonSchema) -> Any:
    parts = list(_parts(schema, part.value))
    types = next((_listed(each["type"]) for each in parts if "type" in each), None)
    if types and not any(_TYPES.is_type(part.value, name) for name in types):
        if "string" not in types or not isinstance(part.value, int | float):
            return _wrong_type(part, types)
        part = part.holding(part.text)
    for each in parts:
        if complaint := _beyond_limits(part, each):
            part.fault(f"{part.key} {complaint}")
            return None
    if isinstance(part.value, dict):
        return _check_mapping(part, parts)
    items = next((each["items"] for each in parts if "items" in each), None)
    return [_check(item, items) for item in part.each()] if items and part.each() else part.value


def _wrong_type(part: YamlNode, types: list[str]) -> None:
    if part.value is None and (part.key == "description" or types == ["array"]):
        return
    subject = (
        f"each entry of {part.key}" if part.location and isinstance(part.location[-1], int) else part.key
    )
    hint = f"; write {{value: {part.text}}}" if subject == "each entry of enum" else ""
    if isinstance(part.value, str) and "number" in types:
        hint = ", without quotes or a unit"
    part.fault(f"{subject} must be {' or '.join(_WORDS[name] for name in types)}{hint}")


def _beyond_limits(part: YamlNode, schema: _JsonSchema) -> str | None:
    if "enum" in schema and part.value not in schema["enum"]:
        choices = schema["enum"]
        return f"cannot be {part.text}{suggestion(part.text, choices) or '; use ' + ', '.join(choices)}"
    for key in _LIMITS.keys() & schema.keys():
        if not Draft201909Validator({key: schema[key]}).is_valid(part.value):
            return _LIMITS[key].format(schema[key])
    return None


def _check_mapping(part: YamlNode, parts: list[_JsonSchema]) -> dict[str, Any]:
    keys = _keys(parts)
    closed = any(
        False in (each.get("additionalProperties"), each.get("unevaluatedProperties")) for each in parts
    )
    kept, hints = {}, []
    for key, value in part.value.items():
        if key in keys:
            kept[key] = _check(part[key], keys[key])
        elif (hint := suggestion(str(key), keys.keys() - part.value.keys(), sure=not closed)) or closed:
            hints.append(hint)
            part[str(key)].fault(f"unknown key {key}{hint or _what_fits(keys)}")
        else:
            kept[key] = value
    for key in (key for each in parts for key in each.get("required", ())):
        if key not in part.value and suggestion(key, [key]) not in hints:
            part[key].fault(f"{key} is missing; add it")
    return kept


def _what_fits(keys: _JsonSchema) -> str:
    if len(keys) <= 8:
        return f"; the keys here are {', '.join(keys)}"
    return "; check its indentation, or move it under customProperties"


def _keys(parts: list[_JsonSchema]) -> _JsonSchema:
    """The schema of each key. Parts that surely apply win, the later over the earlier."""
    sure = {key: value for each in parts for key, value in each.get("properties", {}).items()}
    return {key: value for each in parts for key, value in each.get("perhaps", {}).items()} | sure


def _parts(schema: _JsonSchema, value: Any) -> Iterator[_JsonSchema]:
    """The schema and all that it pulls in for this value; where that is open, all that it might."""
    yield schema
    if "$ref" in schema:
        yield from _parts(reduce(dict.__getitem__, schema["$ref"].split("/")[1:], _standard()), value)
    conditional = [each for each in schema.get("allOf", ()) if "if" in each]
    met = [each["then"] for each in conditional if _meets(value, each["if"])]
    for each in [*(each for each in schema.get("allOf", ()) if "if" not in each), *met]:
        yield from _parts(each, value)
    choices = schema.get("oneOf") or schema.get("anyOf") or []
    if len(fitting := [each for each in choices if _has_type(each, value)]) == 1:
        yield from _parts(fitting[0], value)
    elif choices and not fitting:
        yield {"type": sorted({name for each in choices for name in _types(each)})}
    elif isinstance(value, dict):
        for each in fitting + ([] if met else [each["then"] for each in conditional]):
            yield {"perhaps": _keys(list(_parts(each, value)))}


def _meets(value: Any, condition: _JsonSchema) -> bool:
    """The standard's conditions also hold when their key is absent, which it does not mean."""
    if "anyOf" in condition:
        return any(_meets(value, each) for each in condition["anyOf"])
    return isinstance(value, dict) and all(
        key in value and value[key] == wanted.get("const", value[key])
        for key, wanted in condition["properties"].items()
    )


def _has_type(schema: _JsonSchema, value: Any) -> bool:
    types = _types(schema)
    return not types or any(_TYPES.is_type(value, name) for name in types)


def _types(schema: _JsonSchema) -> list[str]:
    if "$ref" in schema:
        return _types(_standard()["$defs"][schema["$ref"].rpartition("/")[2]])
    return _listed(schema.get("type", []))


def _listed(types: str | list[str]) -> list[str]:
    return [types] if isinstance(types, str) else types
