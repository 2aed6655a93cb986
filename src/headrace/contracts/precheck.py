"""Passes a valid record without making a frame of it, for a producer that sends one record a call."""

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from headrace.contracts.home_key import HomeKeyExtractor
from headrace.contracts.rules.interpreter import NeedsPolars, RowFunction, interpret
from headrace.contracts.stream import Stream
from headrace.contracts.validation import as_json, coordinate_rules
from headrace.schemas.format import JsonOptions
from headrace.schemas.model.json_data import from_json, parse_object
from headrace.schemas.model.keys import column_at
from headrace.schemas.model.types import MAX_DEPTH, NO_DEFAULT, FieldError, Type, deferred
from headrace.schemas.records import record_writer

#: From an application's value to the decoded value that its JSON would give. Raises NeedsPolars if none.
_Convert = Callable[[Any], Any]
_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)


class Precheck:
    """Says only that `Validator` would find no error in a record, and no unknown field. It never rejects."""

    def __init__(self, stream: Stream, schema_id: int, home: HomeKeyExtractor) -> None:
        """`home` must have no inferred key format. Raises NeedsPolars if a rule or a key does."""
        schema, contract, root = stream.schema, stream.contract, stream.schema.root
        options = JsonOptions(contract.timezones, contract.personal)

        def through_json(node: Type) -> _Convert:
            convert = deferred(lambda: schema.format.json_converter(node, options))
            parse = parse_object if node is root else from_json

            def converted(value: Any) -> Any:
                text, unwritable = as_json(node, value)
                value, fits = (None, False) if unwritable else convert(parse(text))
                if not fits:
                    raise NeedsPolars
                return value

            return converted

        # Only the JSON of a whole record shows whether it is within the limits on depth and on fields.
        deep = any(one.target or sum(map(one.path.count, ".[{")) > MAX_DEPTH // 4 for one in root.walk())
        sends_json = stream.pipeline.input == "json"
        self._convert = through_json(root) if deep or sends_json else _converter(root, through_json)
        self._root, self._write = root, None if sends_json else record_writer(schema, schema_id)
        conditions = [(rule.broken, rule.field.scope) for rule in contract.rules if rule.severity == "error"]
        conditions += [(outside, None) for _, outside in coordinate_rules(stream.pipeline.geohash)]
        self._rules = [] if stream.observes else [interpret(root, *one) for one in conditions]
        self._own_key = _key_function(root, home.fields or home.primary_key)
        self._overrules_keys = home.overrules_keys
        self._key_is_home = stream.pipeline.tombstones == "pass" and bool(home.fields)
        self._needs_home = not stream.observes and any(
            one.severity == "error" for one in contract.transitions
        )
        unshared = self._needs_home and not stream.moves_within_primary_key
        self._unshared_key = _key_function(root, contract.primary_key if unshared else ())

    def passed(self, given: Mapping[str, Any], key: bytes | None) -> tuple[bytes, bytes | None] | None:
        """The value to produce, and the home key. None if the record needs the validator."""
        try:
            record = self._convert(given)
            for broken in self._rules:
                if broken(record):
                    return None
            home = self._own_key(record) if key is None or self._overrules_keys else key
            if self._needs_home and home in (None, self._unshared_key(record)):
                return None
            if self._key_is_home and key not in (None, home):
                return None
            return self._write(record) if self._write else as_json(self._root, given)[0], home
        except (FieldError, NeedsPolars, UnicodeEncodeError):
            return None


def _converter(node: Type, through_json: Callable[[Type], _Convert]) -> _Convert:
    """Takes a value of its type's own Python class as it is, and any other by way of JSON."""
    held, as_text = node.present, through_json(node)
    other = (lambda value: None if value is None else as_text(value)) if node.nullable else as_text
    match held.kind, held.meaning:
        case "string" | "boolean", "":
            own = str if held.kind == "string" else bool
            return lambda value: value if type(value) is own else other(value)
        case "enum", _:
            return lambda value: value if type(value) is str and value in held.symbols else other(value)
        case "double", _:
            return lambda value: value if type(value) is float and math.isfinite(value) else other(value)
        case "int" | "long", meaning:
            (low, high), ticks = held.bounds, held.ticks

            def number(value: Any) -> Any:
                found = value
                if type(value) is datetime and value.tzinfo is UTC and meaning == "timestamp":
                    found = (value - _EPOCH) // _MICROSECOND * ticks // 10**6
                return found if type(found) is int and low <= found <= high else other(value)

            return number
        case "array", _:
            item = _converter(held.inner, through_json)
            return lambda value: list(map(item, value)) if type(value) is list else other(value)
        case "record", _:
            fields = [(one.name, _converter(one.type, through_json), one.blank) for one in held.fields]
            names = {one.name for one in held.fields}
            needed = {one.name for one in held.fields if one.default is NO_DEFAULT and not one.type.nullable}
            return lambda value: (
                {name: each(value[name]) if name in value else blank for name, each, blank in fields}
                if type(value) is dict and needed <= value.keys() <= names
                else other(value)
            )
    return other


def _key_function(root: Type, paths: Sequence[str]) -> RowFunction:
    """As `home_key.key_of`, for text and integers. It leaves a key with a null or an escape to that."""
    nodes = (root.at(path) for path in paths)
    if not all(one and one.present.kind in ("string", "enum", "int", "long") for one in nodes):
        raise NeedsPolars
    parts = [interpret(root, column_at(path)) for path in paths]

    def key_of(record: Mapping[str, Any]) -> bytes | None:
        values = [part(record) for part in parts]
        text = "|".join(map(str, values))
        if None in values or (len(parts) > 1 and ("\\" in text or text.count("|") >= len(parts))):
            raise NeedsPolars
        return text.encode() if parts else None

    return key_of
