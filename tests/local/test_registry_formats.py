"""The local registry with JSON Schema and Protobuf. Its log is in memory here, so no broker is needed."""

import base64
import json
import subprocess
import sys
import threading

import msgspec
import pytest
import uvicorn
from confluent_kafka.schema_registry import (
    Metadata,
    MetadataProperties,
    RuleSet,
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    record_subject_name_strategy,
    topic_record_subject_name_strategy,
    topic_subject_name_strategy,
)
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from headrace.local.registry.__main__ import _listener, application
from headrace.local.registry.model import RegistryChange, RegistryState, SchemaRegistered, SubmittedSchema
from headrace.local.registry.subjects import SubjectStore
from tests.format_streams import JsonSchemaStream, ProtobufStream, message_classes, order
from tests.local.test_registry import code

CONTEXT = SerializationContext("orders", MessageField.VALUE)
RICH = """syntax = "proto3";
package rich;
import "google/protobuf/timestamp.proto";
option java_package = "org.example";
// A comment.
message Rich {
  message Inner { enum Kind { NONE = 0; SOME = 1; } Kind kind = 1; }
  map<string, Inner> by_name = 1;
  optional int32 n = 2 [json_name = "count", deprecated = true];
  oneof either { string text = 4; google.protobuf.Timestamp at = 3; }
  reserved 7 to 9;
}
"""


class MemoryLog:
    def __init__(self):
        self.state = RegistryState()

    def append(self, change):
        self.state.apply(msgspec.json.decode(msgspec.json.encode(change), type=RegistryChange))


@pytest.fixture(scope="module")
def served():
    log, listener = MemoryLog(), _listener(0)
    config = uvicorn.Config(application(SubjectStore(log), {}), lifespan="off", ws="none", log_config=None)
    server = uvicorn.Server(config)
    (thread := threading.Thread(target=server.run, args=([listener],))).start()
    yield log, f"http://127.0.0.1:{listener.getsockname()[1]}"
    server.should_exit = server.force_exit = True
    thread.join()


@pytest.fixture
def client(served):
    served[0].state.__init__()
    return lambda: SchemaRegistryClient({"url": served[1], "timeout": 60, "max.retries": 0})


def proto(body, *references):
    return Schema(f'syntax = "proto3"; {body}', "PROTOBUF", list(references))


def json_schema(*references, **keywords):
    return Schema(json.dumps(keywords), "JSON", list(references))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "subjects"),
    [
        (topic_subject_name_strategy, ("orders-value", "other-value")),
        (record_subject_name_strategy, ("shop.Order", "Order")),
        (topic_record_subject_name_strategy, ("orders-shop.Order", "other-Order")),
    ],
)
def test_stock_serializers_round_trip_with_references(client, strategy, subjects):
    conf, message = {"subject.name.strategy": strategy}, ProtobufStream().message()
    shared = client()
    value = ProtobufSerializer(message, shared, conf)(message(**order(1)), CONTEXT)
    for reader in (shared, client()):
        assert ProtobufDeserializer(message, conf, reader)(value, CONTEXT) == message(**order(1))
    for more in ({}, {"use.latest.version": True}):
        serializer = ProtobufSerializer(message, client(), conf | more | {"auto.register.schemas": False})
        assert serializer(message(**order(1)), CONTEXT) == value

    client().register_schema("customer.json", json_schema(**JsonSchemaStream.CUSTOMER))
    schema = json_schema(SchemaReference("customer.json", "customer.json", 1), **JsonSchemaStream.ORDER)
    other = SerializationContext("other", MessageField.VALUE)
    value = JSONSerializer(schema, client(), conf=conf)(order(1), other)
    assert JSONDeserializer(None, schema_registry_client=client(), conf=conf)(value, other) == order(1)
    assert set(client().get_subjects()) == {*subjects, "customer.proto", "customer.json"}


@pytest.mark.slow
@pytest.mark.parametrize("text_first", [True, False])
def test_a_protobuf_schema_has_one_id_as_text_and_as_a_descriptor(client, text_first):
    message = message_classes(rich=RICH)["rich.Rich"]
    spellings = [RICH, base64.b64encode(message.DESCRIPTOR.file.serialized_pb).decode()]
    first, second = (Schema(one, "PROTOBUF") for one in spellings[:: 1 if text_first else -1])
    schema_id = client().register_schema("a", first)
    assert client().lookup_schema("a", second).schema_id == client().register_schema("b", second) == schema_id
    assert "message Rich {" in (text := client().get_schema(schema_id)).schema_str
    assert client().register_schema("c", text) == schema_id
    assert client().register_schema("d", client().get_schema(schema_id, fmt="serialized")) == schema_id
    value = b"\0" + schema_id.to_bytes(4) + b"\0" + message(n=3).SerializeToString()
    assert ProtobufDeserializer(message, {}, client())(value, CONTEXT).n == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "first", "respaced", "reordered"),
    [
        (
            "JSON",
            '{"title":"A","type":"object"}',
            '{ "title": "A",\n"type": "object" }',
            '{"type":"object","title":"A"}',
        ),
        (
            "PROTOBUF",
            "message A { optional int32 a = 1; optional int32 b = 2; }",
            'syntax = "proto2"; message A {\n optional int32 a = 1; /* ! */ optional int32 b = 2; }',
            "message A { optional int32 b = 2; optional int32 a = 1; }",
        ),
    ],
)
def test_spacing_never_counts_and_order_counts_unless_normalized(client, kind, first, respaced, reordered):
    schema_id = client().register_schema("a", Schema(first, kind))
    assert client().register_schema("b", Schema(respaced, kind)) == schema_id
    assert code(client().lookup_schema, "a", Schema(reordered, kind)) == 40403
    assert client().lookup_schema("a", Schema(reordered, kind), normalize_schemas=True).schema_id == schema_id
    assert client().register_schema("a", Schema(reordered, kind), normalize_schemas=True) == schema_id


@pytest.mark.slow
def test_an_invalid_schema_is_refused_and_any_valid_one_is_taken(client):
    invalid = [
        *(Schema(text, "JSON") for text in ("{", "[]", '{"type": "text"}', '{"minimum": "1"}', "[" * 10**5)),
        *(json_schema(**{"$ref": ref}) for ref in ("absent.json", "#/$defs/absent")),
        *(Schema(text, "PROTOBUF") for text in ("", "message {", "AAAA", '{"type": "object"}')),
        proto("message A { B b = 1; }"),
        proto('import "absent.proto";'),
        proto("message A {}", SchemaReference("absent.proto", "absent", 1)),
    ]
    assert [code(client().register_schema, "a", one) for one in invalid] == [42201] * len(invalid)
    valid = [json_schema(type="string"), Schema("true", "JSON"), proto("enum E { Z = 0; }")]
    assert [client().register_schema(str(n), one) for n, one in enumerate(valid)] == [1, 2, 3]


@pytest.mark.slow
def test_compatibility_is_judged_through_references(client):
    def refer(name, *versions):
        client().set_compatibility(name, "NONE")
        return [
            SchemaReference(name, name, client().register_schema_full_response(name, one).version)
            for one in versions
        ]

    texts = refer("m.json", *(json_schema(type="string", maxLength=n) for n in (5, 9, 3)))
    messages = refer(
        "m.proto", *(proto(f"message M {{ {one} n = 1; }}") for one in ("int64", "int32", "string"))
    )
    for subject, (first, fitting, unfit), said in (
        ("j", [json_schema(one, properties={"m": {"$ref": "m.json"}}) for one in texts], "maxLength: 3"),
        ("p", [proto('import "m.proto"; message A { M m = 1; }', one) for one in messages], "string n = 1"),
    ):
        client().register_schema(subject, first)
        assert client().test_compatibility(subject, fitting)
        assert code(client().register_schema, subject, unfit) == 409
        with pytest.raises(Exception, match=said):
            client().register_schema(subject, unfit)
        client().set_compatibility(subject, "FORWARD")
        assert client().test_compatibility(subject, unfit) == (subject == "j")


@pytest.mark.slow
def test_metadata_and_rules_are_given_back_and_pass_to_the_next_version(client):
    rules = RuleSet.from_dict(
        {"domainRules": [{"name": "r", "kind": "CONDITION", "mode": "WRITE", "type": "CEL"}]}
    )
    metadata = Metadata(None, MetadataProperties({"owner": "a team"}), None)
    first = client().register_schema("a", Schema('{"maxLength": 1}', "JSON", [], metadata, rules))
    assert client().register_schema("a", json_schema(maxLength=1)) == first
    padded = RuleSet.from_dict(rules.to_dict() | {"encodingRules": []})
    assert client().register_schema("b", Schema('{"maxLength": 1}', "JSON", [], metadata, padded)) == first
    assert client().lookup_schema("a", json_schema(maxLength=1)).schema_id == first
    second = client().get_schema(client().register_schema("a", json_schema(maxLength=2)))
    assert (second.metadata.properties.properties, second.rule_set) == ({"owner": "a team"}, rules)
    assert client().get_latest_with_metadata("a", {"owner": "a team"}).version == 2
    assert code(client().get_latest_with_metadata, "a", {"owner": "nobody"}) == 40403


@pytest.mark.slow
@pytest.mark.parametrize(
    ("valid", "invalid"), [(json_schema(type="object"), "{"), (proto("message A {}"), "message {")]
)
def test_what_a_release_stored_unchecked_keeps_its_id_and_blocks_nothing(served, client, valid, invalid):
    kind = valid.schema_type
    for subject, text in (("good", f" {valid.schema_str}"), ("bad", invalid)):
        stored = SubmittedSchema(text, kind, [])
        served[0].append(SchemaRegistered(subject, stored.guid(), stored))
    assert client().register_schema("good", valid) == 1
    assert client().register_schema("copy", client().get_schema(1)) == 1
    assert client().get_schema(2).schema_str == invalid
    assert client().lookup_schema("bad", Schema(invalid, kind)).schema_id == 2
    assert client().register_schema_full_response("bad", valid).version == 2


@pytest.mark.slow
def test_the_registry_starts_without_any_formats_libraries():
    program = "import sys, headrace.local.registry.__main__; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"polars", "numba", "jsonschema_rs", "google.protobuf"} & set(loaded)
