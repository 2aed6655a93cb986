"""Debezium's change events for a table, made by hand.

    table = ChangeTable()
    events = [*table.insert(account(1)), *table.update(1, balance=Decimal(5)), *table.delete(1)]
    events += [repeated(event) for event in events]
    AVRO.schema(table.value_schema)                      # the text of the pipeline's schema file
    key, value, headers = AVRO.record(events[0], register)

`CONVERTERS` has one converter for each format; see `tests.connect_converters`.
"""

import json
from base64 import b64encode
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

from tests.connect_converters import DECIMAL, ConnectData

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_START_MS = 1_799_999_000_000
PLACEHOLDER = "__debezium_unavailable_value"
#: As a column's value: an unchanged big column, which PostgreSQL leaves out of its log.
UNAVAILABLE = object()


def logical(kind, name, **parameters):
    return {"type": kind, "name": name, "version": 1} | ({"parameters": parameters} if parameters else {})


def decimal(precision, scale):
    return logical("bytes", DECIMAL, scale=str(scale), **{"connect.decimal.precision": str(precision)})


def array(kind):
    return {"type": "array", "items": _typed(kind) | {"optional": True}}


def column(name, kind, *, optional=False, **more):
    """`kind` is Connect's name of a type, such as `int32`, or one of this module's."""
    return _typed(kind) | {"optional": optional, **more, "field": name}


def struct(name, fields, **more):
    return {"type": "struct", "fields": list(fields), "optional": False, "name": name, **more}


def _typed(kind):
    return {"type": kind} if isinstance(kind, str) else kind


def _required(**kinds):
    return [column(name, kind) for name, kind in kinds.items()]


def _optional(**kinds):
    return [column(name, kind, optional=True) for name, kind in kinds.items()]


DATE = logical("int32", "io.debezium.time.Date")
TIMESTAMP = logical("int64", "io.debezium.time.Timestamp")
MICRO_TIMESTAMP = logical("int64", "io.debezium.time.MicroTimestamp")
NANO_TIMESTAMP = logical("int64", "io.debezium.time.NanoTimestamp")
ZONED_TIMESTAMP = logical("string", "io.debezium.time.ZonedTimestamp")
UUID = logical("string", "io.debezium.data.Uuid")
JSONB = logical("string", "io.debezium.data.Json")
VARIABLE_DECIMAL = struct(
    "io.debezium.data.VariableScaleDecimal",
    _required(scale="int32", value="bytes"),
    version=1,
    doc="Variable scaled decimal",
)

ACCOUNTS = (
    *_required(id="int32", owner="string"),
    *_optional(email="string"),
    *_required(balance=decimal(12, 2), status="string", opened=MICRO_TIMESTAMP),
    *_optional(notes="string"),
)


def account(id, balance=100, **columns):
    row = {"id": id, "owner": "Ada", "email": "ada@planted.example", "balance": Decimal(balance)}
    return row | {"status": "open", "opened": datetime(2026, 1, 2, tzinfo=UTC), "notes": None} | columns


_SNAPSHOT_STATES = "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental"
_SOURCE = [
    *_required(version="string", connector="string", name="string", ts_ms="int64"),
    column(
        "snapshot",
        logical("string", "io.debezium.data.Enum", allowed=_SNAPSHOT_STATES),
        optional=True,
        default="false",
    ),
    *_required(db="string"),
    *_optional(sequence="string", ts_us="int64", ts_ns="int64"),
]
_SOURCES = {
    "postgresql": [
        *_required(schema="string", table="string"),
        *_optional(txId="int64", lsn="int64", xmin="int64", origin="string", origin_lsn="int64"),
    ],
    "mysql": [
        *_optional(table="string"),
        *_required(server_id="int64"),
        *_optional(gtid="string"),
        *_required(file="string", pos="int64", row="int32"),
        *_optional(thread="int64", query="string"),
    ],
}
_TRANSACTION = struct(
    "event.block", _required(id="string", total_order="int64", data_collection_order="int64"), version=1
)


class ChangeEvent(NamedTuple):
    """A truncate has no key, and a tombstone no value."""

    key: ConnectData | None
    value: ConnectData | None
    headers: tuple = ()


class ChangeTable:
    """Each method changes `rows`, and returns the list of events that Debezium writes for that.

    A row is a dict of Python values. An `id` is the key's value, or a tuple of them. Keyword arguments named
    `source` replace fields of the event's source, such as `{"lsn": 7}`. With `full`, the table has REPLICA
    IDENTITY FULL, as MySQL's always have.
    """

    def __init__(self, columns=ACCOUNTS, key=("id",), *, name="accounts", connector="postgresql", full=False):
        self.columns, self.key, self.name, self.connector = list(columns), key, name, connector
        self.full = full or connector == "mysql"
        self.topic = f"shop.public.{name}"
        self.rows = {}
        #: The last log position: an LSN, or an offset in the binlog.
        self.position = 1000

    @property
    def key_schema(self):
        return struct(f"{self.topic}.Key", [one for one in self.columns if one["field"] in self.key])

    @property
    def value_schema(self):
        row = struct(f"{self.topic}.Value", self.columns)
        source = struct(f"io.debezium.connector.{self.connector}.Source", _SOURCE + _SOURCES[self.connector])
        fields = [
            *_optional(before=row, after=row),
            column("source", source, version=1),
            *_optional(transaction=_TRANSACTION),
            *_required(op="string"),
            *_optional(ts_ms="int64", ts_us="int64", ts_ns="int64"),
        ]
        return struct(f"{self.topic}.Envelope", fields, version=2)

    def snapshot(self, *rows, incremental=False):
        """Reads these rows, or else the whole table, at one position."""
        self.rows |= {self._id(row): row for row in rows}
        source = self._advance() | {"snapshot": "incremental" if incremental else "true"}
        if self.connector == "postgresql":
            unplaced = {"lsn": None, "txId": None}
            source |= unplaced if incremental else {"sequence": f'[null,"{self.position}"]'}
        return [self._event("r", None, row, source) for row in rows or self.rows.values()]

    def insert(self, *rows, source=None):
        """Several rows share a position, as those of a COPY do. MySQL numbers them."""
        self.rows |= {self._id(row): row for row in rows}
        shared = self._advance(source)
        return [
            self._event("c", None, row, shared | ({"row": number} if number and "row" in shared else {}))
            for number, row in enumerate(rows)
        ]

    def update(self, id, /, *, source=None, **changes):
        """A change of key is a delete, its tombstone and a create, all at one position."""
        old, source = self.rows.pop(id), self._advance(source)
        new = old | changes
        self.rows[self._id(new)] = old | {
            n: value for n, value in changes.items() if value is not UNAVAILABLE
        }
        if self._id(new) == id:
            return [self._event("u", old if self.full else None, new, source)]
        removed = self._deleted(old, source, [("__debezium.newkey", _compact(self._key(new).payload))])
        old_key = [("__debezium.oldkey", _compact(self._key(old).payload))]
        return [*removed, self._event("c", None, new, source, old_key)]

    def delete(self, id, *, source=None):
        """The delete, and its tombstone."""
        return self._deleted(self.rows.pop(id), self._advance(source))

    def truncate(self, *, source=None):
        self.rows.clear()
        return [self._event("t", None, None, self._advance(source))]

    def heartbeat(self):
        key = struct("io.debezium.connector.common.ServerNameKey", _required(serverName="string"), version=1)
        value = struct("io.debezium.connector.common.Heartbeat", _required(ts_ms="int64"), version=1)
        now = {"ts_ms": _START_MS + self.position}
        return [ChangeEvent(ConnectData(key, {"serverName": "shop"}), ConnectData(value, now))]

    def _id(self, row):
        return row[self.key[0]] if len(self.key) == 1 else tuple(row[name] for name in self.key)

    def _key(self, row):
        return ConnectData(self.key_schema, _payload(self.key_schema, row))

    def _advance(self, source=None):
        self.position += 100
        at = self.position
        if self.connector == "mysql":
            place = {"server_id": 1, "file": "binlog.000001", "pos": at, "row": 0}
        else:
            at = (source or {}).get("lsn", at)
            place = {
                "schema": "public",
                "txId": self.position // 100,
                "lsn": at,
                "sequence": f'["{at}","{at}"]',
            }
        names = {"version": "3.7.1.Final", "connector": self.connector, "name": "shop", "db": "postgres"}
        rest = {"snapshot": "false", "table": self.name} | _times(_START_MS + self.position)
        return names | rest | place | (source or {})

    def _deleted(self, row, source, headers=()):
        if not self.full:
            made_up = {one["field"]: _made_up(one) for one in self.columns}
            row = made_up | {name: row[name] for name in self.key}
        delete = self._event("d", row, None, source, headers)
        return [delete, delete._replace(value=None)]

    def _event(self, op, before, after, source, headers=()):
        schema, row = self.value_schema, after or before
        envelope = {"before": before, "after": after, "source": source, "op": op} | _times(
            source["ts_ms"] + 5
        )
        context = {"connectorLogicalName": "shop", "taskId": "0", "connectorName": self.connector}
        context["runId"] = "01a2d6b1-fbec-75c1-af81-000000000001"
        headers = (
            *((f"__debezium.context.{name}", text.encode()) for name, text in context.items()),
            *headers,
        )
        return ChangeEvent(row and self._key(row), ConnectData(schema, _payload(schema, envelope)), headers)


def repeated(event, later_ms=60_000):
    """The event as a connector sends it again after a restart. Flatten it afterwards."""
    rerun = b"01a2d6b1-fbec-75c1-af81-%012d" % later_ms
    headers = tuple((name, rerun if name.endswith("runId") else value) for name, value in event.headers)
    value = event.value and event.value._replace(
        payload=event.value.payload | _times(event.value.payload["ts_ms"] + later_ms)
    )
    return ChangeEvent(event.key, value, headers)


def flattened(events, *, deletes="tombstone", fields=(), headers=()):
    """After ExtractNewRecordState, which drops truncates.

    `deletes` is its `delete.tombstone.handling.mode`: `tombstone`, `rewrite` or `rewrite-with-tombstone`.
    The first gives a null that has a schema, which the JSON converters write as `null`.
    `fields` and `headers` are its `add.fields` and `add.headers`, such as `("op", "lsn", "source.ts_ms")`.
    """
    flat, rewrites = [], deletes.startswith("rewrite")
    for event in events:
        if event.key is None or event.value is None:
            continue
        schema, envelope = event.value
        gone, row = envelope["op"] == "d", schema["fields"][0]
        added = [_added(event.value, name) for name in fields]
        if rewrites:
            added.insert(0, (column("__deleted", "string", optional=True), "true" if gone else "false"))
        value = ConnectData(
            struct(row["name"], row["fields"] + [field for field, _ in added]),
            envelope["before" if gone else "after"] | {field["field"]: value for field, value in added},
        )
        named = [_added(event.value, name) for name in headers]
        texts = [(field["field"], None if value is None else str(value).encode()) for field, value in named]
        if gone and not rewrites:
            value = ConnectData(struct(row["name"], row["fields"], optional=True), None)
        one = ChangeEvent(event.key, value, (*event.headers, *texts))
        flat.append(one)
        if gone and deletes == "rewrite-with-tombstone":
            flat.append(ChangeEvent(one.key, None, (*one.headers, ("__op", b"d"))))
    return flat


def _added(value, path):
    """A name that the envelope lacks is the source's."""
    schema, payload = value
    name = path.removeprefix("source.")
    if path not in payload:
        schema, payload = schema["fields"][2], payload["source"]
    (field,) = (one for one in schema["fields"] if one["field"] == name)
    plain = {key: setting for key, setting in field.items() if key != "default"}
    return plain | {"optional": True, "field": "__" + path.replace(".", "_")}, payload[name]


def _compact(payload):
    return json.dumps(payload, separators=(",", ":")).encode()


def _times(ms):
    return {"ts_ms": ms, "ts_us": ms * 1000 + 123, "ts_ns": ms * 10**6 + 123_456}


def _made_up(schema):
    """What a delete's `before` holds for a column that is not in the key."""
    if schema["optional"] or "default" in schema:
        return schema.get("default")
    if schema.get("name") in (DECIMAL, VARIABLE_DECIMAL["name"]):
        return Decimal(0)
    if schema.get("name") == ZONED_TIMESTAMP["name"]:
        return "1970-01-01T00:00:00Z"
    return {"string": "", "bytes": b"", "boolean": False, "array": []}.get(schema["type"], 0)


def _payload(schema, value):
    """A Python value as JsonConverter writes it. One that is already in that form stays."""
    match value:
        case _ if value is UNAVAILABLE:
            return _placeholder(schema)
        case dict() if schema["type"] == "struct":
            return {one["field"]: _payload(one, value.get(one["field"])) for one in schema["fields"]}
        case list():
            return [_payload(schema["items"], item) for item in value]
        case Decimal() if schema["type"] == "struct":
            scale = -value.as_tuple().exponent
            return {"scale": scale, "value": _unscaled(value, scale)}
        case Decimal() | int() if schema.get("name") == DECIMAL:
            return _unscaled(Decimal(value), int(schema["parameters"]["scale"]))
        case bytes():
            return b64encode(value).decode()
        case datetime() if schema["type"] == "string":
            return value.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        case datetime():
            micros = (value - _EPOCH) // timedelta(microseconds=1)
            in_unit = {MICRO_TIMESTAMP["name"]: micros, NANO_TIMESTAMP["name"]: micros * 1000}
            return in_unit.get(schema["name"], micros // 1000)
        case date():
            return (value - _EPOCH.date()).days
    return value


def _unscaled(number, scale):
    whole = int(number.scaleb(scale))
    size = (whole if whole >= 0 else ~whole).bit_length() // 8 + 1
    return b64encode(whole.to_bytes(size, signed=True)).decode()


def _placeholder(schema):
    if schema["type"] != "array":
        return _payload(schema, PLACEHOLDER.encode() if schema["type"] == "bytes" else PLACEHOLDER)
    if schema["items"].get("name") == UUID["name"]:
        return ["b68a35a7-17ad-35b3-af2a-ae46edb4545a"]
    return [PLACEHOLDER] if schema["items"]["type"] == "string" else list(PLACEHOLDER.encode())
