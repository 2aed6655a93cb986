import json

import httpx
import pytest
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
)
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.error import SchemaRegistryError
from confluent_kafka.serialization import MessageField, SerializationContext


def record(name="Order", references=(), **fields):
    """A field is given as its type, or as its type and its default."""
    listed = [
        dict(zip(("name", "type", "default"), (key, *(v if isinstance(v, tuple) else (v,))), strict=False))
        for key, v in fields.items()
    ]
    return Schema(json.dumps({"type": "record", "name": name, "fields": listed}), "AVRO", list(references))


@pytest.fixture
def client(env):
    """Makes a stock client, each with an empty cache."""
    return lambda: SchemaRegistryClient({"url": env.registry.url, "timeout": 30, "max.retries": 0})


@pytest.fixture
def subject(env):
    return f"{env.prefix}orders-value"


def code(call, *arguments, **options):
    with pytest.raises(SchemaRegistryError) as raised:
        call(*arguments, **options)
    assert str(raised.value.error_code).startswith(str(raised.value.http_status_code))
    return raised.value.error_code


@pytest.mark.parametrize("conf", [{}, {"schema.id.serializer": header_schema_id_serializer}])
def test_stock_serializers_round_trip_by_id_and_by_guid(env, client, conf):
    context = SerializationContext(f"{env.prefix}orders", MessageField.VALUE, [])
    value = AvroSerializer(client(), record(id="string"), conf=conf)({"id": "order-1"}, context)
    assert bool(context.headers) == bool(conf)
    assert AvroDeserializer(client())(value, context) == {"id": "order-1"}


@pytest.mark.parametrize("latest", [True, False])
def test_a_serializer_that_may_not_register_finds_the_schema(env, client, subject, latest):
    schema_id = client().register_schema(subject, record(id="string"))
    conf = {"auto.register.schemas": False, "use.latest.version": latest}
    context = SerializationContext(f"{env.prefix}orders", MessageField.VALUE)
    value = AvroSerializer(client(), record(id="string"), conf=conf)({"id": "a"}, context)
    assert int.from_bytes(value[1:5]) == schema_id


def test_a_schema_has_one_id_under_every_subject_however_it_is_spelt(client, subject):
    first = client().register_schema_full_response(subject, record("shop.Once", id="string"))
    fields = [{"type": {"type": "string"}, "name": "id"}]
    respelt = Schema(json.dumps({"fields": fields, "namespace": "shop", "name": "Once", "type": "record"}))
    odd = f"{subject}/a b%2F.proto"
    assert client().register_schema(subject, respelt) == first.schema_id
    assert client().register_schema(odd, respelt) == first.schema_id
    assert client().lookup_schema(odd, respelt).guid == first.guid
    assert client().get_versions(subject) == [1]
    assert client().get_subjects_by_schema_id(first.schema_id) == [subject, odd]
    assert [use.subject for use in client().get_schema_versions(first.schema_id)] == [subject, odd]


def test_another_default_makes_another_version(client, subject):
    ids = {client().register_schema(subject, record(n=("int", default))) for default in (1, 2)}
    assert len(ids) == 2
    assert client().get_versions(subject) == [1, 2]
    assert client().get_latest_version(subject).schema.schema_str == record(n=("int", 2)).schema_str


def test_errors_have_confluents_codes(client, subject):
    client().register_schema(subject, record(id="string"))
    assert code(client().get_latest_version, "absent") == 40401
    assert code(client().lookup_schema, "absent", record(id="string")) == 40401
    assert code(client().get_version, subject, 2) == 40402
    assert code(client().get_schema, 2**31 - 1) == 40403
    assert code(client().get_schema_by_guid, "00000000-0000-0000-0000-000000000000") == 40403
    assert code(client().lookup_schema, subject, record(id="int")) == 40403
    assert code(client().register_schema, subject, record(id="int")) == 409
    assert code(client().get_version, subject, 0) == 42202
    assert code(client().set_compatibility, subject, "SIDEWAYS") == 42203
    assert code(client().get_compatibility, subject) == 40408


@pytest.mark.parametrize(
    "schema",
    [
        Schema("{"),
        Schema("5"),
        Schema('{"type": "record", "name": 5, "fields": [1]}'),
        Schema('"string"', "XML"),
        record(id="strng"),
        record(id="Absent", references=[SchemaReference("Absent", "absent", 1)]),
    ],
)
def test_an_invalid_schema_is_refused(client, subject, schema):
    assert code(client().register_schema, subject, schema) == 42201
    assert subject not in client().get_subjects()


@pytest.mark.parametrize(
    ("level", "passing"),
    [
        (None, {"drops", "optional", "retyped"}),
        ("BACKWARD_TRANSITIVE", {"drops", "optional"}),
        ("FORWARD", {"required", "optional", "retyped"}),
        ("FULL", {"optional", "retyped"}),
        ("NONE", {"drops", "required", "optional", "retyped"}),
    ],
)
def test_the_level_decides_what_may_follow(client, subject, level, passing):
    registry = client()
    registry.register_schema(subject, record(id="string", old=("int", 0)))
    registry.register_schema(subject, record(id="string"))
    if level:
        registry.set_compatibility(subject, level)
        assert registry.get_compatibility(subject) == level
    changes = {
        "drops": record(),
        "required": record(id="string", n="int"),
        "optional": record(id="string", n=("int", 0)),
        "retyped": record(id="string", old=("string", "")),
    }
    assert {
        name for name in changes if registry.test_compatibility_all_versions(subject, changes[name])
    } == passing
    assert registry.test_compatibility(subject, changes["required"]) == ("required" in passing)
    assert registry.get_versions(subject) == [1, 2]


def test_references_resolve_through_a_diamond(env, client, subject):
    def referable(name, **parts):
        client().register_schema(env.prefix + name, record(name, **parts))
        return SchemaReference(name, env.prefix + name, 1)

    money = referable("Money", cents="long")
    sides = [referable(name, references=[money], of="Money") for name in ("Net", "Tax")]
    schema = record(references=sides, net="Net", tax="Tax")
    schema_id = client().register_schema(subject, schema)
    assert client().get_schema(schema_id).references == sides
    assert client().get_referenced_by(sides[0].subject, 1) == [schema_id]
    assert code(client().delete_subject, money.subject) == 42206
    assert code(client().register_schema, subject, record(references=sides, net="Tax", tax="Tax")) == 409


@pytest.mark.parametrize(
    "schema",
    [Schema('syntax = "proto3";\nmessage AsGiven {}', "PROTOBUF"), Schema('{ "title": "AsGiven" }', "JSON")],
)
def test_other_schema_types_are_kept_as_given(client, subject, schema):
    found = client().get_schema(client().register_schema(subject, schema))
    assert (found.schema_str, found.schema_type) == (schema.schema_str, schema.schema_type)
    assert code(client().register_schema, subject, record(id="string")) == 409


def test_a_deleted_schema_stays_readable_until_it_is_deleted_for_good(client, subject):
    ids = [client().register_schema(subject, record("Gone", n=("int", n))) for n in (1, 2)]
    assert code(client().delete_version, subject, 2, permanent=True) == 40407
    assert client().delete_version(subject, 2) == 2
    assert client().get_latest_version(subject).version == 1
    assert code(client().delete_subject, subject, permanent=True) == 40405
    assert client().delete_subject(subject) == [1]
    assert subject not in client().get_subjects()
    assert code(client().get_versions, subject) == 40401
    assert client().get_versions(subject, deleted=True) == [1, 2]
    assert "Gone" in client().get_schema(ids[0]).schema_str
    assert client().delete_subject(subject, permanent=True) == [1, 2]
    assert code(client().get_schema, ids[0]) == 40403
    assert client().register_schema(subject, record("Later")) > max(ids)


def test_everything_survives_a_killed_registry(stack, client, subject):
    before = client().register_schema_full_response(subject, record(id="string"))
    client().register_schema(subject, record(id="string", n=("int", 0)))
    client().delete_version(subject, 2)
    client().set_compatibility(subject, "FULL")
    stack.stop("registry", kill=True)
    stack.start("registry")
    after = client().get_latest_version(subject)
    assert (after.schema_id, after.guid, after.version) == (before.schema_id, before.guid, 1)
    assert client().get_compatibility(subject) == "FULL"


def test_a_web_page_cannot_use_the_registry(env, subject):
    url, body = f"{env.registry.url}/subjects/{subject}/versions", {"schema": '"string"'}
    assert httpx.post(url, json=body, headers={"origin": "https://page.example"}).status_code == 403
    assert httpx.post(url, json=body, headers={"host": "page.example"}).status_code == 400
    assert httpx.get(url).json()["error_code"] == 40401
