import hmac
import json
from types import SimpleNamespace

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError
from headrace.pipelines.gate.stages.mask import Masker
from headrace.schemas.registry import Registry
from tests.events import SCHEMA, avro, event, write_stream
from tests.schemas.wire import parse

MAIL, SECRET = "ada@planted.example", "0123456789abcdef"
WIDER = {**SCHEMA, "fields": [*SCHEMA["fields"], {"name": "extra", "type": "string", "default": MAIL}]}


@pytest.mark.parametrize(
    ("pipeline", "note", "complaint"),
    [
        ("masked: true", "", "nothing to mask"),
        ("masked: {hash: [amount]}", "tags: [pii]", "amount is not personal"),
        ("masked: {hash: [not]}", "tags: [pii]", "did you mean note"),
    ],
)
def test_a_mask_that_would_not_do_what_it_says_is_refused(tmp_path, pipeline, note, complaint):
    write_stream(tmp_path, pipeline=pipeline, note=note)
    with pytest.raises(ConfigError, match=complaint):
        Workspace(tmp_path).streams()


@pytest.mark.parametrize("size", [16, 63, 64, 65, 200])
def test_a_hash_is_the_standard_hmac_whatever_the_length_of_the_secret(tmp_path, size):
    write_stream(tmp_path, pipeline="masked: {hash: [account]}", account="tags: [pii]")
    secret, texts = bytes(range(size)), [b"", b"a", b"\xff" * 300]
    masker = Masker(Workspace(tmp_path).stream("events"), SimpleNamespace(topic="t", schema_id=1), secret)
    assert list(map(masker.digest, texts)) == [hmac.digest(secret, text, "sha256").hex() for text in texts]


def test_a_stock_consumer_reads_the_masked_topic_and_finds_nothing_personal(deployment, monkeypatch):
    pipeline = "masked: {hash: [account]}\ngeohash: {lat: lat, lon: lon}\ntombstones: pass"
    deployment.stream(pipeline, account="tags: [pii]", note="classification: restricted")
    contract = deployment.root / "contracts/events.odcs.yaml"
    contract.write_text(contract.read_text().replace("name: lat,", "name: lat, tags: [pii],"))
    with pytest.raises(ConfigError, match="what it masks has changed"):
        deployment.drain(only=["gate"])
    deployment.apply()
    assert deployment.apply()["events"].changes == []
    wider = Registry(deployment.env.registry).register(f"{deployment.env.prefix}wider", parse(WIDER))
    personal = {"account": MAIL, "note": MAIL, "lat": 52.5, "lon": 13.4}
    records = [
        event(1, **personal),
        event(1, **personal),
        event(2, -1),
        avro(event(3, **personal), wider, WIDER),
        None,
    ]
    options = {"partition": 0, "key": lambda _: MAIL, "timestamp": 5}
    deployment.send(records, headers=[("from", MAIL), ("headrace.producer", MAIL)], **options)
    deployment.send(
        [json.dumps(event(4, **personal))], headers=[("content-type", "application/json")], **options
    )
    with pytest.raises(ConfigError, match="HEADRACE_MASK_KEY"):
        deployment.drain(only=["gate"])
    monkeypatch.setenv("HEADRACE_MASK_KEY", SECRET)
    deployment.drain(only=["gate"])
    messages = deployment.read_topic(deployment.catalog.get("events").masked.topic)
    read = AvroDeserializer(SchemaRegistryClient({"url": deployment.env.registry.url}))
    hashed = hmac.new(SECRET.encode(), MAIL.encode(), "sha256").hexdigest()
    masked = {"account": hashed, "revision": 0, "note": None, "lat": None, "lon": 13.4}
    values = [read(one.value(), SerializationContext(one.topic(), MessageField.VALUE)) for one in messages]
    assert values == [event(1, **masked), event(3, **masked), None, event(4, **masked)]
    assert {(one.key(), *one.headers()) for one in messages} == {
        (hashed.encode(), ("headrace.contract", b"events@1.0.0"))
    }
    assert not any(MAIL.encode() in (one.value() or b"") for one in messages)
    monkeypatch.setenv("HEADRACE_MASK_KEY", SECRET[::-1])
    with pytest.raises(ConfigError, match="not the secret that the stream has been masked with"):
        deployment.drain(only=["gate"])
