"""Passes a valid JSON record without making a frame of it, for a producer that sends one record a call."""

from collections.abc import Mapping, Sequence
from typing import Any

from headrace.contracts.home_key import HomeKeyExtractor
from headrace.contracts.rules.interpreter import NeedsPolars, RowFunction, interpret
from headrace.contracts.stream import Stream
from headrace.contracts.validation import coordinate_rules
from headrace.schemas.format import JsonOptions
from headrace.schemas.model.json_data import parse_object
from headrace.schemas.model.keys import column_at
from headrace.schemas.model.types import FieldError, Type
from headrace.schemas.records import record_writer


class Precheck:
    """Says only that `Validator` would find no error in a record, and no unknown field. It never rejects."""

    def __init__(self, stream: Stream, schema_id: int, home: HomeKeyExtractor) -> None:
        """`home` must have no inferred key format. Raises NeedsPolars if a rule or a key does."""
        schema, contract, root = stream.schema, stream.contract, stream.schema.root
        self._convert = schema.format.json_converter(root, JsonOptions(contract.timezones, contract.personal))
        self._write = None if stream.pipeline.input == "json" else record_writer(schema, schema_id)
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

    def passed(self, text: bytes, key: bytes | None) -> tuple[bytes, bytes | None] | None:
        """The value to produce, and the home key. None if the record needs the validator."""
        try:
            record, fits = self._convert(parse_object(text))
            if not fits:
                return None
            for broken in self._rules:
                if broken(record):
                    return None
            home = self._own_key(record) if key is None or self._overrules_keys else key
            if self._needs_home and home in (None, self._unshared_key(record)):
                return None
        except (FieldError, NeedsPolars):
            return None
        if self._key_is_home and key not in (None, home):
            return None
        return self._write(record) if self._write else text, home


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
