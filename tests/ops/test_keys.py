"""Keys as Confluent's serializers and Java's write them, against the real registry."""

import json
import random
from types import SimpleNamespace

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient, record_subject_name_strategy
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from headrace.cli.output import printable
from headrace.config.settings import RegistrySettings
from headrace.contracts.display import RecordDisplay
from headrace.core.errors import Unreachable
from headrace.local.process import free_port
from headrace.ops.keys import KeyDisplay
from headrace.schemas.registry import Registry
from tests.format_streams import FORMATS
from tests.schemas.wire import default, record


@pytest.fixture
def client(env):
    with SchemaRegistryClient({"url": env.registry.url}) as client:
        yield client


def keys_of(registry, topic, personal=()):
    display = RecordDisplay(SimpleNamespace())
    vars(display)["personal"] = frozenset(personal)
    return KeyDisplay(display, registry, topic)


def avro_key(client, topic, schema, value, **conf):
    serializer = AvroSerializer(client, json.dumps(schema), conf=conf)
    return serializer(value, SerializationContext(topic, MessageField.KEY))


@pytest.mark.parametrize("stream", FORMATS, ids=str)
def test_a_key_is_found_as_it_is_shown_or_by_its_only_field(env, client, stream):
    topic, named = f"{env.prefix}raw", []
    by_prefix, by_header = (
        stream.serializer(client, topic, key=True, in_header=one) for one in (False, True)
    )
    keys = [by_prefix({"id": "é 7"}), by_header({"id": "é 7"}, named), by_prefix({"id": "ab"}), b"ab", None]
    keys += [keys[0] + b"\xff", keys[0][:-1]]
    headers, display = [None, named, [("a", None)], None, named, None, None], keys_of(env.registry, topic)
    shown = display.shown(keys, headers)
    assert shown[:5] == ['{"id":"é 7"}', '{"id":"é 7"}', '{"id":"ab"}', "ab", None]
    assert all(text.startswith("\0") for text in shown[5:])
    for typed in shown[0], '{ "id": "\\u00e9 7" }', "é 7":
        assert display.matching([typed.encode()], keys, headers) == {0, 1}
    assert display.matching([b"ab", b"{"], keys, headers) == {2, 3}


def test_bare_keys_and_those_of_several_fields_or_schemas(env, client):
    topic = f"{env.prefix}raw"
    client.set_compatibility(f"{topic}-key", "NONE")
    pair, more = record("Key", shop="int", id="string"), record("Key", id="string", shop=default("long", 0))
    written = [("string", "7"), ("long", 7), (["null", "int"], 7), ("long", 100_000), ("double", 1.5)]
    written += [(schema, {"shop": 7, "id": "7"}) for schema in (pair, more)]
    keys = [avro_key(client, topic, *one) for one in written]
    assert len(keys[3]) == 8
    headers, display = [None] * len(keys), keys_of(env.registry, topic)
    pairs = ['{"shop":7,"id":"7"}', '{"id":"7","shop":7}']
    assert display.shown(keys, headers) == ["7", "7", "7", "100000", "1.5", *pairs]
    assert display.matching([b"7"], keys, headers) == {0, 1, 2}
    assert display.matching([pairs[0].encode()], keys, headers) == {5, 6}


def test_a_bare_json_key(env, client):
    context = SerializationContext(topic := f"{env.prefix}raw", MessageField.KEY)
    serializer = JSONSerializer('{"type": ["string", "integer"]}', client)
    keys = [serializer(one, context) for one in ("a", "a b", 123, 2**70)]
    assert keys_of(env.registry, topic).shown(keys, [None] * 4) == ["a", "a b", "123", str(2**70)]


def test_a_java_long_is_not_taken_for_the_key_of_another_topic(env, client):
    theirs = avro_key(client, f"{env.prefix}other", "string", "ab")
    own = record(f"Key{env.prefix[:-1]}", id="string")
    by_record = avro_key(
        client, "", own, {"id": "ab"}, **{"subject.name.strategy": record_subject_name_strategy}
    )
    display, keys = keys_of(env.registry, f"{env.prefix}raw"), [theirs, by_record, (200).to_bytes(8)]
    assert {len(key) for key in keys} == {8}
    shown = display.shown(keys, [None] * 3)
    assert shown == [theirs.decode(errors="backslashreplace"), '{"id":"ab"}', "\0" * 7 + "\\xc8"]
    assert not display.matching([b"ab"], keys[:1], [None])
    for typed in printable(shown[2]), json.dumps(shown[2])[1:-1]:
        assert display.matching([typed.encode()], keys, [None] * 3) == {2}


def test_binary_keys_cost_few_requests_and_hide_no_framed_one(env, client, monkeypatch):
    topic, numbers, asked, call = f"{env.prefix}raw", random.Random(1), [], Registry._call
    monkeypatch.setattr(Registry, "_call", lambda *arguments: asked.append(1) or call(*arguments))
    monkeypatch.setattr(Registry, "_fetch_highest_id", lambda _: 2**31 - 1)
    display = keys_of(env.registry, topic)
    assert display.shown([(7).to_bytes(8), b"\1" * 20, b"\0"], [None] * 3) and not asked
    keys = [numbers.getrandbits(8 * size - 16).to_bytes(size) for size in (8, 16) for _ in range(1_000)]
    assert not any(text.startswith("{") for text in display.shown(keys, [None] * len(keys)))
    assert len(asked) < 25
    framed = avro_key(client, topic, record(f"Key{env.prefix[:-1]}", id="string"), {"id": "abc"})
    later = keys_of(env.registry, topic)
    later.shown(keys, [None] * len(keys))
    assert later.shown([framed], [None]) == ['{"id":"abc"}']


def test_an_outage_is_an_error_and_a_masked_key_is_never_looked_at():
    down, keys = RegistrySettings(f"http://127.0.0.1:{free_port()}", {"max.retries": 0}), [b"\0\0\0\0\1\6abc"]
    with pytest.raises(Unreachable):
        keys_of(down, "raw").matching([b"abc"], keys, [None])
    masking = keys_of(down, "raw", personal=["email"])
    assert (masking.shown(keys, [None]), masking.matching(keys, keys, [None])) == (["***"], set())
