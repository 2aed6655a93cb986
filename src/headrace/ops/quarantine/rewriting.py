"""Writing a record again with other values in some fields, and all else as it was."""

from collections.abc import Callable, Mapping
from functools import cache, reduce
from typing import Any

import msgspec

from headrace.client import headers as h
from headrace.ops.quarantine.access import Quarantine
from headrace.ops.quarantine.held import Held
from headrace.schemas.encoding import encoder
from headrace.schemas.framing import Framing, frame, sort_batch
from headrace.schemas.json_records import JsonConverter, Notes
from headrace.schemas.json_text import parse_object
from headrace.schemas.reference import ReferenceReader
from headrace.schemas.resolution import resolver
from headrace.schemas.types import Type
from headrace.schemas.unknown import to_json, unknown_values

#: New values by path, as a JSON record would give them. The empty path is the whole record.
Changes = Mapping[str, Any]

_JSON = msgspec.json.Encoder(decimal_format="number")
_SCHEMA_HEADER = "__value_schema_id"


class Unrepairable(Exception):
    """Why a record is left as it is, in words that hold none of its values."""


class Rewriter:
    def __init__(self, quarantine: Quarantine) -> None:
        self._quarantine, self._stream = quarantine, quarantine.stream
        self._json = JsonConverter(self._stream.schema.root, {}, (), keep=True)
        self._avro = cache(self._avro_rewriter)
        self._setter = cache(self._field_setter)

    def rewrite(self, held: Held, changes: Changes, *, has_more: bool) -> None:
        """JSON stays JSON. Avro takes the pipeline's schema, unless its own `has_more` fields than that."""
        if "" in changes:
            held.value = _JSON.encode(changes[""])
            held.headers = [
                *_less(held.headers, h.CONTENT_TYPE, _SCHEMA_HEADER, h.VERSION),
                h.version_header(self._stream.major),
                (h.CONTENT_TYPE, b"application/json"),
            ]
            return
        value = held.value or b""
        framings = [] if self._stream.pipeline.input == "json" else sort_batch([value], [held.headers]).avro
        if framings:
            held.value = self._avro(framings[0][0], has_more)(value, changes)
            held.headers = held.headers if has_more else _less(held.headers, _SCHEMA_HEADER)
            return
        document = parse_object(value)
        if replaced := self._unknown_within(document, changes):
            held.headers = [*held.headers, (h.UNKNOWN_FIELDS, to_json(replaced))]
        for path, new in changes.items():
            _assign(document, path, new)
        held.value = _JSON.encode(document)

    def _unknown_within(self, document: dict[str, Any], changes: Changes) -> dict[str, Any]:
        """The unknown keys inside lists and objects that are replaced whole. Nobody was shown them."""
        root, replaced = self._stream.schema.root, dict[str, Any]()
        if self._stream.contract.drops_unknown or not any(
            isinstance(_at(document, path), dict | list) for path in changes
        ):
            return replaced
        unknown = unknown_values(root, root, self._json.convert(document, Notes()))
        for path in changes:
            if isinstance(_at(document, path), dict | list) and (inside := _at(unknown, path)):
                *outer, name = path.split(".")
                reduce(lambda holder, step: holder.setdefault(step, {}), outer, replaced)[name] = inside
        return replaced

    def _avro_rewriter(self, framing: Framing, has_more: bool) -> Callable[[bytes, Changes], bytes]:
        writer = self._quarantine.registry.schema(framing.ref).root
        root = writer if has_more else self._stream.schema.root
        read, resolve, encode = ReferenceReader(writer).read, resolver(writer, root), encoder(root)
        ours = frame(self._quarantine.manifest.schema_id, b"")

        def rewrite(value: bytes, changes: Changes) -> bytes:
            record = resolve(read(value, framing.start))
            for path, new in changes.items():
                self._setter(root, path)(record, new)
            return (value[: framing.start] if has_more else ours) + encode(record)

        return rewrite

    def _field_setter(self, root: Type, path: str) -> Callable[[Any, Any], None]:
        node, contract = root, self._stream.contract
        for name in path.split("."):
            fields = (node.inner if node.kind == "optional" else node).fields
            if not (found := [one.type for one in fields if one.name == name]):
                raise Unrepairable(f"the record's own schema has no field {path} that can be set")
            node = found[0]
        convert = JsonConverter(node, contract.timezones, contract.personal).convert

        def assign(record: Any, new: Any) -> None:
            value = convert(new, notes := Notes())
            if notes.violations or notes.unknown:
                raise Unrepairable(f"the new value of {path} does not fit its type, {node}")
            _assign(record, path, value)

        return assign


def _at(value: Any, path: str) -> Any:
    for step in path.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _assign(record: Any, path: str, value: Any) -> None:
    *outer, name = path.split(".")
    for step in outer:
        if not isinstance(record := record.get(step), dict):
            raise Unrepairable(f"{path} cannot be set, since {step} is not there")
    record[name] = value


def _less(headers: h.Headers, *names: str) -> h.Headers:
    return [pair for pair in headers if pair[0].lower() not in names]
