"""Joins whose sides have any format, framing and record types."""

from itertools import product

import msgspec
import pytest
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.serialization import MessageField, SerializationContext
from msgspec.structs import replace

from headrace.catalog.manifest import MajorVersionOutput
from headrace.client import Producer
from headrace.contracts.json_input import type_headers
from headrace.contracts.python_values import RecordEncoder
from headrace.contracts.validation import Validator
from headrace.contracts.workspace import Workspace
from headrace.pipelines.join.points import PointMessage
from headrace.schemas.registry import Registry
from tests.client.rides import (
    ALONE,
    AVRO,
    JSON,
    NOON,
    PLAIN,
    PROTO,
    SEVERAL,
    TYPES,
    UNFRAMED,
    cancel,
    ride,
    stop,
)
from tests.events import avro
from tests.format_streams import AVRO_STREAM, JSON_SCHEMA_STREAM, as_dict, message_classes, write_files
from tests.pipelines.join.driver import PLACED, JoinDriver, spot

AVROS, JSONS, PROTOS, _, _, AVRO_UNION, JSON_UNION = SEVERAL
JOIN = "join: {{left: {}, right: {}, radius: 1km, within: 1m, grace: 9999d}}\npartitions: 1"
PAIRS = [
    (JSON, PLAIN, "JSON Schema"),
    (PROTO, UNFRAMED[1], "Protobuf"),
    (UNFRAMED[0], AVROS, "Avro"),
    (AVRO_UNION, AVRO_UNION, "Avro"),
    (PROTOS, PROTO, "Protobuf"),
    (JSON_UNION, JSONS, "JSON Schema"),
    (UNFRAMED[0], PROTOS, "JSON Schema"),
    (ALONE, AVRO_UNION, "JSON Schema"),
]


class RideJoinDriver(JoinDriver):
    """Its registry is Confluent's mock."""

    def __init__(self, root, left, right):
        self.client = SchemaRegistryClient.new_client({"url": "mock://"})
        self.root, self.schemas, self.headers = root, {}, {}
        write_files(root, {"pipelines/near.yaml": JOIN.format("orders", "drivers")})
        self.load(left, right)
        self.clear()

    def load(self, left, right, types=None):
        left.write(self.root, "orders", types=types), right.write(self.root, "drivers")
        self.join = Workspace(self.root).join("near")

    def register(self, schema):
        found = self.client.register_schema("any", Schema(schema.text, schema.format.registry_type))
        self.schemas[found] = schema.format.records(schema)[0]
        return found

    def gate(self, side):
        ids = [self.register(own.schema) for own in side.types]
        output = MajorVersionOutput(0, side.name).with_schemas(side, ids, [None] * len(ids))
        return replace(super().gate(side), editions={1: output}).at(1)

    def restart(self):
        self.manifest = self.manifest.with_schemas(self.join, self.register)
        super().restart()

    def send_rides(self, side, *records):
        """As the gate passes them."""
        stream = self.join.sides[side]
        texts = [RecordEncoder(stream).encode(record)[0] for record in records]
        decoded = Validator(stream, self.gate(stream).ids).decode(texts)
        assert not decoded.violations
        values = [decoded.encoded.get(at, text) for at, text in enumerate(texts)]
        self.headers |= {
            value: type_headers(stream.types[decoded.type_at(at)]) for at, value in enumerate(values)
        }
        return self.send(stream.name, values).drain()

    @property
    def matches(self):
        found = self.outputs["matches"]
        return [
            stock_read(self.client, self.schemas.get, value) | dict(headers) for value, *_, headers in found
        ]


def stock_read(client, lookup, value):
    """Python's Protobuf deserializer needs a class, compiled from the schema that the value names."""
    schema, context = (
        lookup(int.from_bytes(value[1:5])),
        SerializationContext("t", MessageField.VALUE),
    )
    if schema.format.registry_type != "PROTOBUF":
        kind = JSON_SCHEMA_STREAM if schema.format.is_json else AVRO_STREAM
        return kind.deserializer(client, "t")(value) | {"format": schema.format.name}
    from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer

    files = {one.name[:-6]: one.text for one in schema.references if not one.name.startswith("google/")}
    message = message_classes(match=schema.text, **files)[schema.name]
    return as_dict(ProtobufDeserializer(message)(value, context)) | {"format": schema.format.name}


def test_a_record_of_one_type_is_sent_and_held_in_the_released_form(tmp_path):
    driver = JoinDriver(tmp_path).send("orders", [spot(1)]).drain()
    sent = [value for value, *_ in driver.outputs["inbox"]]
    payloads = {one for value in sent for one in PointMessage.unpack(value, "").payloads}
    assert {value[0] for value in sent} == {1}
    assert payloads == {msgspec.msgpack.encode((b"key", avro(spot(1), 1, PLACED)))}


@pytest.mark.slow
@pytest.mark.parametrize(("left", "right", "name"), PAIRS, ids=str)
def test_stock_deserializers_read_the_matches_of_any_two_sides(tmp_path, left, right, name):
    driver, several = RideJoinDriver(tmp_path, left, right), [one.types != "one" for one in (left, right)]
    for side in 0, 1:
        records = ride("Ride", note="é"), ride("far", lat=side), *[cancel(1), stop("Stop")] * several[side]
        driver.send_rides(side, *records)
    assert driver.pairs == list(product(*(["Ride", "Stop"][: 1 + one] for one in several)))
    for match, side in product(driver.matches, ("left", "right")):
        assert (match["format"], match["distance_m"]) == (name, 0)
        assert match[side]["id"] == "Stop" or (match[side]["fare"], match[side]["note"]) == (2**53 + 1, "é")
        assert match.get(f"headrace.{side}-type") == (match[side]["id"].encode() if any(several) else None)


@pytest.mark.slow
@pytest.mark.parametrize("left", [*UNFRAMED, PLAIN], ids=str)
def test_an_unframed_record_is_still_joined_after_its_stream_gains_a_field_and_types(tmp_path, left):
    driver = RideJoinDriver(tmp_path, left, AVRO)
    fewer = {name: kind for name, kind in TYPES["Ride"].items() if name != "speed"}
    driver.load(left, AVRO, {"Ride": fewer})
    driver.restart()
    driver.send_rides(0, ride("held", note="kept")).load(left._replace(types="list"), AVRO)
    driver.restart()
    [match] = driver.send_rides(1, ride("new")).matches
    assert (match["left"]["note"], match["left"].get("speed"), match["right"]["id"]) == ("kept", None, "new")


@pytest.mark.slow
@pytest.mark.parametrize("left", [AVRO, PROTO, PLAIN], ids=str)
def test_a_held_record_that_a_new_schema_cannot_read_stops_nothing(tmp_path, left, caplog):
    driver = RideJoinDriver(tmp_path, left, JSON)
    driver.send_rides(0, ride("old")).load(left, JSON, {"Ride": TYPES["Ride"] | {"cab": "string"}})
    driver.restart()
    driver.send_rides(0, ride("new", cab="7")).send_rides(1, ride("right"))
    assert driver.pairs == [("new", "right")]
    assert "1 held records of orders" in caplog.text


@pytest.mark.slow
def test_a_held_record_of_a_removed_type_is_reported(tmp_path, caplog):
    driver = RideJoinDriver(tmp_path, AVROS, JSON)
    driver.send_rides(0, ride("ride"), stop("stop")).load(AVRO, JSON)
    driver.restart()
    assert driver.send_rides(1, ride("right")).pairs == [("ride", "right")]
    assert "1 held records of orders match nothing: their type" in caplog.text


def test_joins_of_other_formats_run_behind_their_gates(deployment):
    left, right = (one.write(deployment.root) for one in (UNFRAMED[0], PROTOS))
    joins = {"mixed": JOIN.format(left.name, right.name), "alike": JOIN.format(right.name, right.name)}
    write_files(deployment.root, {f"pipelines/{name}.yaml": text for name, text in joins.items()})
    deployment.apply()
    with Producer(right.name, name="app", workspace=deployment.root, env="test") as producer:
        producer.send_all([ride("ride"), cancel("cancel"), stop("stop")])
    # JSON has no NaN, and its stock deserializer validates.
    decoded = ride("nan", note=None, speed=float("nan"), time=int(NOON.timestamp()) * 10**6)
    header = ("__key_schema_id", left.schema.prefix(deployment.catalog.get(left.name).schema_id))
    deployment.send([left.schema.codec().write(decoded)], left.name, partition=0, headers=[header])
    deployment.drain(only=["gate"])
    deployment.drain(only=["joins"])
    client, registry = (
        SchemaRegistryClient({"url": deployment.env.registry.url}),
        Registry(deployment.env.registry),
    )
    mixed, alike = (deployment.read_topic(deployment.catalog.get_join(name).topics.matches) for name in joins)
    matches = [stock_read(client, registry.schema, one.value()) for one in (*mixed, *alike)]
    assert [(one["format"], *sorted([one["left"]["id"], one["right"]["id"]])) for one in matches] == [
        ("JSON Schema", "nan", "ride"),
        ("JSON Schema", "nan", "stop"),
        ("Protobuf", "ride", "stop"),
    ]
    assert (matches[0]["left"]["speed"], matches[0]["left"]["time"]) == (None, "2026-03-01T12:00:00Z")
    assert [header in one.headers() for one in (*mixed, *alike)] == [True, True, False]
    assert client.get_latest_version(f"{mixed[0].topic()}-key").schema_id == int.from_bytes(header[1])
