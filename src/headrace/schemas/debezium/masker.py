"""Writes change events and their keys again with no personal data, each in the form in which it came."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from itertools import compress, repeat
from operator import attrgetter, is_not, itemgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.kafka.header_table import HeaderTable
from headrace.schemas.debezium.decoder import ChangeDecoder, integer_text
from headrace.schemas.debezium.masked_schemas import masked_inline
from headrace.schemas.debezium.masks import EventMask, TableMask
from headrace.schemas.debezium.rows import EventWriter, Form, json_key
from headrace.schemas.decoder import KafkaKeys
from headrace.schemas.envelope import PackedValues, Positions
from headrace.schemas.format import BARE_KEY, DecodeFindings, RecordSchema
from headrace.schemas.masks import Hash
from headrace.schemas.model.columns import BINARY, Array
from headrace.schemas.model.types import UUID_TEXT
from headrace.schemas.model.violations import Violation

#: Takes `key` or `value` and a schema, and gives its id under that subject of the masked topic. May block.
Register = Callable[[str, RecordSchema], int]
#: From a stored column of records, and their own bytes, to their masked bytes.
_Write = Callable[[Array, Iterable[bytes]], Iterable[bytes]]


class _DeclaredWriter(EventWriter):
    #: Its schema in the registry; or the text of its inline schema, which is `null` for bare JSON.
    declared: RecordSchema | bytes
    masking: tuple[EventMask, _Write] | None = None


class EventMasker(ChangeDecoder):
    """It finds each record's writer as the decoder does. Its methods may block, and raise on an outage."""

    def __init__(self, decoder: ChangeDecoder, mask: TableMask, digest: Hash, register: Register) -> None:
        own, options = decoder._types[0], {"always_json": decoder._always_json, "unframed": decoder._unframed}
        super().__init__(decoder.table, own, decoder._lookup, **options)
        self._mask, self._digest, self._register = mask, digest, cache(register)
        plain, names = f"(-?[0-9]+|{UUID_TEXT.pattern})", "|".join(map(re.escape, self.table.key))
        wrapped = rf'\{{"schema":\{{[^{{}}]*\}},"payload":"?{plain}"?\}}'
        #: A key that names no column may be any column, so only numbers and UUIDs are taken on trust.
        self._public = rf'^("?{plain}"?|Struct\{{(({names})={plain},?)+\}}|{wrapped})$'
        in_key = (node for node in mask.actions if node.path in self.table.key)
        self._has_text_key = any(str(node.present) == "string" for node in in_key)

    def values(self, values: Sequence[bytes | None], headers: HeaderTable) -> list[bytes | None]:
        """None for what is neither an event of the table nor a row, such as JSON's `null`."""
        packed, made = PackedValues([one or b"" for one in values]), np.full(len(values), None, object)
        for group in self._events(packed, headers, np.diff(packed.offsets) > 0, set()):
            self._fill(made, "value", *group)
        return list(made)

    def keys(self, keys: KafkaKeys, headers: HeaderTable) -> list[bytes | None]:
        """A key that cannot be read, or that has a column which the row lacks, is hashed as a whole."""
        made = np.full(len(keys), None, object)
        texts = [integer_text(key) or key for key in keys] if self.table.has_integer_keys else keys
        for group in self._keys(PackedValues([key or b"" for key in texts]), headers):
            self._fill(made, "key", *group)
        if len(rest := np.flatnonzero(~made.astype(bool))):
            sent, given = (pa.array(each, BINARY).take(rest) for each in (keys, texts))
            bare = pc.replace_substring_regex(given, '^"(.*)"$', r"\1")
            hashes = self._digest(bare).view(BINARY)
            quoted = pc.replace_substring_regex(hashes, "^.+$", r'"\0"')
            hashes = pc.if_else(pc.equal(bare, given), hashes, quoted)
            is_public = pc.and_(pc.match_substring_regex(given, self._public), self._mask.has_public_key)
            made[rest] = pc.if_else(is_public, sent, hashes).to_numpy(zero_copy_only=False)
        return list(made)

    def _fill(self, made: Any, part: str, writer: Any, positions: Positions, packed: PackedValues) -> None:
        if isinstance(writer, Violation) or writer.form not in ("envelope", "flat"):
            return
        with suppress(ValueError):  # Its masked schema is past a limit of the format.
            writer.masking = writer.masking or self._masking(writer, part)
        if not writer.masking:
            return
        (mask, write), found = writer.masking, DecodeFindings()
        for group in writer.codec.decode(packed, positions, found):
            texts = map(itemgetter(slice(writer.start, None)), map(packed.__getitem__, group.positions.data))
            written = write(mask.masked(group.records, self._digest), texts)
            made[group.positions] = np.fromiter(written, object)
        if part == "key":
            lossy = cache(lambda paths: "redact" in map(mask.action_at, paths))
            made[[*found.violations, *compress(found.unknown, map(lossy, found.unknown.values()))]] = None

    def _masking(self, writer: _DeclaredWriter, part: str) -> tuple[EventMask, _Write] | None:
        rows, declared = self._mask.of_keys if part == "key" else self._mask, writer.declared

        def mask_of(schema: RecordSchema) -> EventMask:
            return EventMask(schema, rows, writer.form, writer.annotations, self.table.placeholder)

        if isinstance(declared, bytes):
            mask, layout = mask_of(writer.schema), b"%b"
            if declared != b"null":
                inline = masked_inline(declared, mask.action_at).replace(b"%", b"%%")
                layout = b'{"schema":%b,"payload":%%b}' % inline
            return mask, _JsonEvents(mask, layout, sort=part == "key").write
        mask = mask_of(declared)
        if part == "key" and "redact" in (mask.actions[one.type] for one in declared.root.fields):
            return None
        if declared.name == BARE_KEY and self._mask.has_public_key and self._has_text_key:
            return None
        is_framed = part == "key" or not self._unframed
        prefix = mask.schema.prefix(self._register(part, mask.schema)) if is_framed else b""
        if declared.format.is_json:
            mask, layout = mask_of(writer.schema), prefix.replace(b"%", b"%%") + b"%b"
            return mask, _JsonEvents(mask, layout, sort=part == "key").write
        codec = mask.schema.codec()
        return mask, lambda records, _: codec.write_columns(prefix, records)

    def _json_writer(self, form: Form, inline: bytes) -> EventWriter | Violation:
        writer = super()._json_writer(form, inline)
        return writer if isinstance(writer, Violation) else _declared(writer, inline)

    def _schema_writer(self, schema: RecordSchema, start: int, is_key: bool = False) -> EventWriter:
        if schema.name == BARE_KEY:  # Its one field has the primary key's name, and masks go by paths.
            field = schema.root.fields[0]
            members = tuple(replace(one, path=field.name) for one in field.type.members)
            field = replace(field, type=replace(field.type, path=field.name, members=members))
            schema = replace(schema, root=replace(schema.root, fields=(field,)))
        return _declared(super()._schema_writer(schema, start, is_key), schema)

    def _key_object(self, key: bytes) -> bytes:
        return b""


def _declared(writer: EventWriter, schema: RecordSchema | bytes) -> EventWriter:
    own = _DeclaredWriter(*writer)
    own.declared = schema
    return own


class _JsonEvents:
    """Copies the members that are kept as they are spelt, and leaves out all that the mask does not list."""

    def __init__(self, mask: EventMask, layout: bytes, sort: bool) -> None:
        """With `sort`, a key's bytes do not change when the contract's properties are moved."""
        self._mask, self._layout = mask, layout
        self._root = (schema := mask.plain_schema()).root
        self._codec = cache(lambda node: replace(schema, root=node).codec())
        #: By object: the JSON key and the path of each member.
        self._members: dict[str, dict[str, str]] = {path: {} for path in mask.objects}
        for path in sorted(mask.paths) if sort else mask.paths:
            outer, _, name = path.rpartition(".")
            if path in mask.columns or (path and outer in mask.objects and name.isidentifier()):
                self._members[outer][json_key(mask.columns[path]) if path in mask.columns else name] = path

    def write(self, masked: Array, texts: Iterable[bytes]) -> Iterable[bytes]:
        return map(self._layout.__mod__, map(msgspec.json.encode, self._objects("", texts, masked)))

    def _objects(self, path: str, texts: Iterable[bytes], masked: Array) -> list[Any]:
        objects = list(map(_parser(tuple(self._members[path])), texts))
        for number, inner in enumerate(self._members[path].values()):
            if self._mask.paths[inner] == "keep":
                continue
            given = list(map(attrgetter(f"f{number}"), objects))
            has = np.fromiter(map(is_not, given, repeat(msgspec.UNSET)), bool, len(given))
            node = self._root.at(inner)
            column: Array = pc.struct_field(masked, [inner.rpartition(".")[2]]).filter(has) if node else None
            if inner in self._members:
                own = list(map(bytes, compress(given, has.data)))
                is_object = np.fromiter(map(bytes.startswith, own, repeat(b"{")), bool, len(own))
                values: Any = np.full(len(own), None, object)
                inside = self._objects(
                    inner, compress(own, is_object.data), node and column.filter(is_object)
                )
                values[is_object] = np.fromiter(inside, object)
            else:
                written = pa.array(self._codec(node).write_columns(b"", column), BINARY).fill_null(b"null")
                values = map(msgspec.Raw, written.to_numpy(zero_copy_only=False))
            deque(map(setattr, compress(objects, has.data), repeat(f"f{number}"), values), 0)
        return objects


@lru_cache(maxsize=256)
def _parser(keys: tuple[str, ...]) -> Callable[[bytes], Any]:
    """For an object of which only these members are read, as text. One that it lacks is not written."""
    names = {f"f{number}": key for number, key in enumerate(keys)}
    fields = [(name, msgspec.Raw, msgspec.UNSET) for name in names]
    return msgspec.json.Decoder(msgspec.defstruct("Members", fields, rename=names, gc=False)).decode
