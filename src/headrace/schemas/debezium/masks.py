"""What masking does at each path of a change event or of its key. What it does not know is redacted."""

from collections.abc import Collection
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from headrace.schemas.debezium import columns as c
from headrace.schemas.debezium.logical import Annotations
from headrace.schemas.debezium.masked_schemas import with_connect_types
from headrace.schemas.debezium.rows import Form, RowSchema
from headrace.schemas.format import MaskAction, RecordSchema
from headrace.schemas.masks import Hash, Mask, hashed_texts
from headrace.schemas.model.columns import BINARY, Array
from headrace.schemas.model.types import Type, child_path, within

_TIMES = ("ts_ms", "ts_us", "ts_ns")
#: Those fields of `source` that name the table and the place in its log. Others may hold SQL, or a user.
_SOURCE = (
    *("version", "connector", "name", *_TIMES, "snapshot", "db", "sequence", "schema", "table"),
    *("txId", "lsn", "xmin", "origin", "origin_lsn", "server_id", "gtid", "file", "pos", "row", "thread"),
    *("change_lsn", "commit_lsn", "event_serial_no", "scn", "commit_scn"),
)
_ENVELOPE = (
    *(f"source.{name}" for name in _SOURCE),
    *(f"transaction.{name}" for name in ("id", "total_order", "data_collection_order")),
    *("op", *_TIMES),
)
#: The same as transforms add them to a flattened row, or to a key.
_ADDED = tuple(
    f"__{one.replace('.', '_')}" for one in ("deleted", *_SOURCE, *_ENVELOPE, "dbz__physicalTableIdentifier")
)


class TableMask(Mask):
    """The mask of a table's rows. A personal part of the primary key is hashed, or rows would merge."""

    def __init__(
        self, row: RowSchema, personal: Collection[str], hashed: Collection[str], key: Collection[str]
    ) -> None:
        super().__init__(row, personal, {*hashed, *key})
        self.row, self.of_keys = row, Mask(row, personal, personal)
        self.has_public_key = bool(key) and not any(path in personal for path in key)

    @cached_property
    def schema(self) -> RecordSchema:
        """That of the masked events. Plain JSON has none but the open one."""
        event, form = self.row.event, self.row.form
        return EventMask(event, self, form, {}, "").schema if form else event


class EventMask(Mask):
    """For the events, or the keys, of one writer. It hashes values as the row has them, in any format."""

    def __init__(
        self,
        schema: RecordSchema,
        rows: Mask,
        form: Form,
        annotations: Annotations,
        placeholder: str,
    ) -> None:
        self._annotations, self._placeholder = annotations, placeholder
        sides = ("before", "after") if form == "envelope" else ("",)
        #: By path in the event: the type that the row has there, and the row's top-level columns.
        self._types = {
            child_path(side, node.path): node
            for node in rows.actions
            if node.path and node.kind == "optional"
            if not (form == "flat" and node.path.startswith("__") and rows.actions[node] == "keep")
            for side in sides
        }
        self.columns = {child_path(side, one.name): one for side in sides for one in rows.root.fields}
        #: The objects above the columns, and the paths of their members that are written.
        self.objects = ("", *sides, "source", "transaction") if form == "envelope" else sides
        self.paths: dict[str, MaskAction] = dict.fromkeys(self.objects, "descend")
        for path, node in self._types.items():  # A writer may have added a field to any record.
            is_open = rows.actions[node] == "keep" and any(one.kind == "record" for one in node.walk())
            self.paths[path] = "descend" if is_open else rows.actions[node]
        for path in _ENVELOPE if form == "envelope" else _ADDED:
            self.paths.setdefault(path, "keep")  # A contract may call one personal, such as `__schema`.
        super().__init__(schema, (), ())

    @cached_property
    def schema(self) -> RecordSchema:
        return with_connect_types(self._source, self.plain_schema(), self.action_at)

    def action_at(self, path: str) -> MaskAction:
        if path in self.paths:
            return self.paths[path]
        return (
            "keep" if any(within(path, one) for one in self.paths if self.paths[one] == "keep") else "redact"
        )

    def masked(self, column: Array, digest: Hash, node: Type | None = None) -> Array:
        action = self.actions[node := node or self.root]
        made = digest(self._texts(node, column)) if action == "hash" else super().masked(column, digest, node)
        text, inner = self._placeholder, node.present.members
        is_text = action in ("hash", "redact") or any(
            self.actions[one] in ("hash", "redact") for one in inner
        )
        if is_text and node.path in self.columns and (held := c.placeholders(column, text)).any():
            spelt = {"array": [text], "map": [{"key": text, "value": text}]}.get(node.present.kind)
            return pc.if_else(held, pa.scalar(spelt if action == "descend" else text, made.type), made)
        return made

    def _texts(self, node: Type, column: Array) -> Array:
        own = self._types[node.path]
        texts = hashed_texts(own.present, c.converted(node, column, own, self._annotations))
        if texts.null_count > column.null_count and not node.present.children:  # Such keys stay distinct.
            texts = pc.coalesce(texts, hashed_texts(node.present, column))
        return texts.view(BINARY)

    def _action(self, node: Type) -> MaskAction:
        action = "keep" if node.kind == "null" else self.action_at(node.path)
        is_container = node.present.kind in ("record", "array", "map")
        return "redact" if action == "descend" and not is_container else action
