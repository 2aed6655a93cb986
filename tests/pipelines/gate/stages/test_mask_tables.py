"""The masked topic of a table: change events in every format, and any compacted source."""

import hmac
import json
from collections import defaultdict
from dataclasses import replace
from decimal import Decimal

import pytest
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.serialization import MessageField, SerializationContext

from headrace.catalog.manifest import MaskedTopic
from headrace.contracts.workspace import Workspace
from headrace.pipelines.gate.pipeline import Gate
from headrace.pipelines.gate.stages.mask import Masker
from headrace.schemas.model.violations import UnknownSchema
from headrace.schemas.supported import format_in_registry
from tests.change_events import (
    ACCOUNTS,
    MICRO_TIMESTAMP,
    UNAVAILABLE,
    ChangeTable,
    account,
    array,
    column,
    flattened,
)
from tests.connect_converters import AVRO, CONVERTERS, JSON, PROTOBUF, WRAPPED_JSON, _known_imports
from tests.format_streams import as_dict, message_classes
from tests.gate_driver import DriverRecord, GateDriver, driver_manifest
from tests.schemas.debezium.tables import PROPERTIES, TableStream

SECRET, PLACEHOLDER = b"s" * 32, "__debezium_unavailable_value"
every_format = pytest.mark.parametrize("converter", CONVERTERS, ids=repr)
COLUMNS = [
    *ACCOUNTS,
    column("phones", array("string"), optional=True),
    column("nick", "string", default="planted"),
]
PERSONAL = PROPERTIES | {
    "owner": "{logicalType: string, primaryKey: true, tags: [pii]}",
    "balance": "{logicalType: number, physicalType: 'numeric(12,2)', tags: [pii]}",
    "notes": "{logicalType: string, tags: [pii]}",
    "nick": "{logicalType: string, tags: [pii]}",
    "phones": "{logicalType: array, items: {logicalType: string, tags: [pii]}}",
}


def hashed(text):
    return hmac.digest(SECRET, text.encode(), "sha256").hex()


def person(id, **columns):
    own = {"owner": f"planted {id}", "notes": "planted", "phones": ["planted"], "nick": "planted"}
    return account(id, **own | columns)


class MockRegistry:
    """Confluent's mock, which has other error codes than a registry."""

    def __init__(self):
        self.client = SchemaRegistryClient.new_client({"url": "mock://"})
        self.schemas, self.bare, self.subjects = {}, {}, defaultdict(dict)

    def register(self, subject, schema):
        found = self.client.register_schema(subject, Schema(schema.text, schema.format.registry_type))
        self.schemas[found], self.subjects[subject][schema.text] = schema, found
        return found

    def find(self, subject, schema):
        return self.subjects[subject].get(schema.text)

    def latest(self, subject):
        return self.subjects[subject]

    def accept_any(self, subject):
        assert subject.startswith("masked")

    def schema(self, ref):
        if ref not in self.schemas:
            error = UnknownSchema(f"schema {ref} is no record in the registry")
            error.as_key = self.bare.get(ref)
            raise error
        return self.schemas[ref]


class MaskedTable(GateDriver):
    def __init__(
        self,
        root,
        converter,
        table,
        properties=PERSONAL,
        schema=None,
        hash="email, balance, 'phones[]'",
        cdc="debezium",
    ):
        TableStream(
            root, converter, table, properties, cdc=f"{cdc}\nmasked: {{hash: [{hash}]}}", schema=schema
        )
        self.converter, self.registry = converter, MockRegistry()
        stream = Workspace(root).stream("t")
        masker = Masker(stream, MaskedTopic("masked", 0, ""), SECRET, registry=self.registry)
        self.gate = Gate.create(stream, driver_manifest(stream), self.registry.schema, maskers={1: masker})
        self.masked = []
        self.clear()

    def produce(self, events, keys=None):
        for event in events:
            (key, _, _), (_, value, headers) = (self._record(one, event) for one in (keys, None))
            self.send(value, key=key, headers=headers).drain()
        return self

    def _record(self, converter, event):
        own = converter or self.converter
        return own.record(
            event,
            lambda part, text: self.registry.register(part, format_in_registry(own.schema_type).parse(text)),
        )

    def _write(self, result):
        super()._write(result)
        self.masked += map(DriverRecord._make, result.outputs["masked"])

    def read(self, data):
        """By a stock deserializer, or as JsonConverter does."""
        if not data or data[0]:
            return data and (one := json.loads(data)).get("payload", one)
        schema, context = (
            self.registry.schema(int.from_bytes(data[1:5])),
            SerializationContext("t", MessageField.VALUE),
        )
        if schema.format.name == "Protobuf":
            files = {
                one.name[:-6]: one.text for one in schema.references if not one.name.startswith("google/")
            }
            return as_dict(
                message_classes(event=schema.text, **files | _known_imports())[schema.name].FromString(
                    data[6:]
                )
            )
        from confluent_kafka.schema_registry.avro import AvroDeserializer
        from confluent_kafka.schema_registry.json_schema import JSONDeserializer

        if schema.format.is_json:
            return JSONDeserializer(schema.text)(data, context)
        return AvroDeserializer(self.registry.client)(data, context)

    def everything(self):
        """All that a reader of the masked topic can get."""
        parts = [part for one in self.masked for part in (one.key, one.value) if part]
        schemas = {self.registry.schema(int.from_bytes(one[1:5])).text for one in parts if not one[0]}
        return repr([self.masked, schemas])


@pytest.mark.slow
@every_format
def test_masked_events_are_a_table_with_nothing_personal(tmp_path, converter):
    table = ChangeTable(COLUMNS, ("id", "owner"), connector="mysql")
    driver, query = MaskedTable(tmp_path, converter, table), {"query": "UPDATE t SET notes = 'planted'"}
    events = [*table.insert(person(1), person(2), person(3)), *table.heartbeat()]
    events += table.update((1, "planted 1"), email="new@planted.example", source=query)
    events += table.update((2, "planted 2"), owner="planted 4", source=query)
    table.columns.append(column("passport", "string", optional=True, default="planted"))
    events += table.update((1, "planted 1"), passport="planted", notes=UNAVAILABLE, phones=UNAVAILABLE)
    driver.produce([*events, *table.delete((3, "planted 3"))])
    assert not driver.quarantine and "planted" not in driver.everything()
    rows, keys = {}, defaultdict(set)
    for record in driver.masked:
        key, event = driver.read(record.key), driver.read(record.value) or {}
        keys[key["id"], key["owner"]].add((record.key, record.partition))
        for side in filter(None, map(event.get, ("before", "after"))):
            assert (side["id"], side["owner"]) == (key["id"], key["owner"])
        rows[key["id"], key["owner"]] = event.get("after")
        assert not event or event["source"]["file"] == "binlog.000001"
    assert len(driver.masked) == len(driver.validated) - 1 and {*map(len, keys.values())} == {1}
    first, moved = (rows.pop((id, hashed(f"planted {n}"))) for id, n in ((1, 1), (2, 4)))
    assert list(rows.values()) == [None, None]
    assert (first["email"], first["balance"]) == (hashed("new@planted.example"), hashed("100.00"))
    assert (first["notes"], first["phones"], first["status"]) == (PLACEHOLDER, [PLACEHOLDER], "open")
    assert (moved.get("notes"), moved["phones"], moved["opened"]) == (
        None,
        [hashed("planted")],
        1767312 * 10**9,
    )
    assert converter is PROTOBUF or (MICRO_TIMESTAMP["name"] in driver.everything()) == (
        converter is not JSON
    )
    if converter.suffix:
        used = {int.from_bytes(one.key[1:5]) for one in driver.masked}
        assert used == {*driver.registry.subjects["masked-key"].values()}
        assert driver.registry.find("masked-value", driver.gate.stream.mask.schema)
    assert driver.produce(table.truncate()).masked[-1].key is None
    assert driver.read(driver.masked[-1].value)["op"] == "t"


@pytest.mark.slow
@every_format
@pytest.mark.parametrize("deletes", ["tombstone", "rewrite-with-tombstone"])
def test_flattened_rows_keep_their_kind_and_position(tmp_path, converter, deletes):
    table = ChangeTable(COLUMNS, ("id", "owner"), connector="mysql")
    events = [*table.insert(person(1), source={"query": "planted"}), *table.delete((1, "planted 1"))]
    events = flattened(events, deletes=deletes, fields=("op", "pos", "query"), headers=("query",))
    driver = MaskedTable(tmp_path, converter, table, schema=events[0].value.schema).produce(events)
    assert not driver.quarantine and "planted" not in driver.everything()
    row, *gone = (driver.read(one.value) for one in driver.masked)
    assert (row["owner"], row["__op"], row["__pos"]) == (hashed("planted 1"), "c", 1100)
    assert [one and one["__deleted"] for one in gone] == ["true"] * (deletes != "tombstone") + [None]
    assert len({one.key for one in driver.masked}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("values", "keys"), [(AVRO, WRAPPED_JSON), (JSON, PROTOBUF)], ids=repr)
def test_a_hash_is_the_same_in_a_key_of_another_format(tmp_path, values, keys):
    table, properties = ChangeTable(key=("balance", "opened")), dict(PROPERTIES, id="{logicalType: integer}")
    for name in table.key:
        properties[name] = "{primaryKey: true, tags: [pii], " + PROPERTIES[name][1:]
    driver = MaskedTable(tmp_path, values, table, properties, hash="")
    [record] = driver.produce(table.insert(account(1, Decimal("7.5"))), keys).masked
    expected = {"balance": hashed("7.50"), "opened": hashed("1767312000000000")}
    assert driver.read(record.key) == expected
    assert expected.items() < driver.read(record.value)["after"].items()


def test_a_key_that_may_hold_more_than_the_primary_key_is_hashed_as_a_whole(tmp_path):
    table = ChangeTable()
    driver = MaskedTable(tmp_path, JSON, table, PROPERTIES, hash="")
    public = [b"7", b'"7"', b"Struct{id=7}", b'{"id":7}', b'{"schema":{"type":"int32"},"payload":7}', None]
    others = ["a@planted", "Struct{email=planted,id=7}", '{"id":7,"more":"planted"}', '{"id":"planted"}', ""]
    for id, key in enumerate([*public, *map(str.encode, others), b'"a@planted"', b"\0\0\0\0\7\xff"]):
        event = table.insert(account(id))[0].value.payload | {"before": "planted", "transaction": ["planted"]}
        driver.send(json.dumps(event, indent=1).encode(), key=key).drain()
    expected = [*public, *(hashed(one).encode() for one in others), b'"%b"' % hashed("a@planted").encode()]
    assert [one.key for one in driver.masked[:-1]] == expected and len(driver.masked[-1].key) == 64
    assert "planted" not in repr(driver.masked)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "sent", "masked"),
    [("id", "int", b"\2", 1), ("owner", "string", b"\x12planted 1", hashed("planted 1"))],
)
def test_a_bare_avro_key_stays_one(tmp_path, name, kind, sent, masked):
    table = ChangeTable(COLUMNS, (name,))
    properties = PROPERTIES if name == "id" else PERSONAL | {"id": "{logicalType: integer}"}
    driver = MaskedTable(tmp_path, AVRO, table, properties, hash="")
    driver.registry.bare[999] = format_in_registry("AVRO").parse_key(f'"{kind}"')
    [create] = table.insert(person(1))
    driver.send(driver._record(None, create)[1], None, key=b"\0" + (999).to_bytes(4) + sent).drain()
    assert [driver.read(one.key) for one in driver.masked] == [masked] * 2


@pytest.mark.slow
@pytest.mark.parametrize("is_personal", [False, True])
@pytest.mark.parametrize("converter", [AVRO, JSON], ids=repr)
def test_a_binary_integer_key_is_masked_as_its_column_is(tmp_path, converter, is_personal):
    table, tags = ChangeTable(), ["pii"] * is_personal
    properties = PROPERTIES | {"id": f"{{logicalType: integer, primaryKey: true, tags: {tags}}}"}
    driver = MaskedTable(
        tmp_path, converter, table, properties, hash="", cdc="{format: debezium, keys: integer}"
    )
    # The bytes of the last two read as a schema id, and as the text 1234.
    for id, size in [(0, 2), (-7, 4), (300, 8), (0x31323334, 4)]:
        key, first = id.to_bytes(size, signed=True), len(driver.masked)
        for event in [*table.insert(account(id)), *table.delete(id)]:
            driver.send(driver._record(None, event)[1], key=key).drain()
        create, delete, tombstone = driver.masked[first:]
        expected = hashed(str(id)) if is_personal else id
        assert create.key == delete.key == tombstone.key == (expected.encode() if is_personal else key)
        assert (
            driver.read(create.value)["after"]["id"] == driver.read(delete.value)["before"]["id"] == expected
        )


@pytest.mark.slow
@every_format
def test_a_field_that_flattening_adds_is_masked_if_it_is_personal(tmp_path, converter):
    table = ChangeTable()
    events = flattened(table.insert(account(1), source={"db": "planted"}), fields=("op", "db"))
    properties = PROPERTIES | {"__db": "{logicalType: string, tags: [pii]}"}
    driver = MaskedTable(tmp_path, converter, table, properties, events[0].value.schema, hash="__db")
    row = driver.read(driver.produce(events).masked[0].value)
    assert (row["__op"], row["__db"]) == ("c", hashed("planted"))


def test_a_tombstone_of_any_compacted_source_follows_under_the_masked_key(tmp_path):
    driver = MaskedTable.__new__(MaskedTable)
    GateDriver.__init__(driver, tmp_path, "compacted: true\nmasked: true", note="tags: [pii]")
    masker, driver.masked = Masker(driver.gate.stream, MaskedTopic("masked", 1, ""), SECRET), []
    driver.gate = replace(driver.gate, maskers={1: masker})
    row, tombstone = driver.send({"id": "a", "amount": 1}, None, key=b"a").drain().masked
    assert row.value and tombstone[:3] == (None, hashed("a").encode(), row.partition) == (None, *row[1:3])
