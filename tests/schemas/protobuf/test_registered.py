"""What Headrace registers for a Protobuf stream, as Confluent's deserializer reads it."""

import pyarrow.compute as pc
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from google.protobuf import json_format
from google.protobuf.message_factory import GetMessageClass

from headrace.config.settings import RegistrySettings
from headrace.schemas.masks import Mask
from headrace.schemas.model.columns import TEXT, build
from headrace.schemas.protobuf.format import PROTOBUF
from headrace.schemas.registry import Registry
from tests.local.test_registry_formats import CONTEXT, served  # noqa: F401
from tests.schemas.protobuf.test_schemas import ORDER, REFERENCES

ADDRESS = {"city": "Oslo", "door": [{"code": 7}], "labels": {"a": "secret"}}
RECORD = {"orderId": "1", "large": str(2**64 - 1), "status": 9, "card": "4111", "tel": ["555", "556"]}
RECORD |= {"billing": ADDRESS, "shipping": ADDRESS, "at": "0001-01-01T00:00:00Z", "extra": {"a": [{"b": 1}]}}
RECORD |= {"lines": {"-4": {"sku": "a", "note": "secret"}}, "place": {"latitude": 1.5, "longitude": 2.5}}


@pytest.mark.slow
def test_the_schema_its_mask_and_its_pairs_are_registered_and_read(served):  # noqa: F811
    _, url = served
    registry, client = Registry(RegistrySettings(url=url)), SchemaRegistryClient({"url": url})

    def stock(schema, data):
        schema_id = registry.register(f"{schema.name}-{len(data)}", schema)
        assert registry.schema(schema_id).outline == schema.outline
        deserialize = ProtobufDeserializer(GetMessageClass(schema.parsed), {}, client)
        return json_format.MessageToDict(deserialize(schema.prefix(schema_id) + data, CONTEXT))

    order = PROTOBUF.parse(ORDER, REFERENCES)
    data = json_format.ParseDict(RECORD, GetMessageClass(order.parsed)()).SerializeToString()
    assert stock(order, data) == RECORD

    pair = PROTOBUF.pair_schema("near", order, order)
    [both] = PROTOBUF.write_pairs(b"", [(data, data, 1.5)])
    assert stock(pair, both) == {"left": RECORD, "right": RECORD, "distanceM": 1.5}

    hashed = {"card", "billing.city", "shipping.door[].code", "large"}
    mask = Mask(order, {*hashed, "lines{}.note", "phones[]", "billing.labels{}", "place.latitude"}, hashed)
    records = build(order.root, [order.codec().read(data)])
    column = mask.masked(records, lambda texts: pc.binary_length(texts).cast(TEXT))
    [masked] = mask.schema.codec().write_columns(b"", column)
    read = stock(mask.schema, masked)
    changed = {"card": "4", "large": "20", "tel": ["", ""], "lines": {"-4": {"sku": "a"}}}
    places = {name: {key: read[name][key] for key in ADDRESS} for name in ("billing", "shipping")}
    assert read | places == RECORD | changed | {
        "billing": ADDRESS | {"city": "4", "labels": {"a": ""}},
        "shipping": ADDRESS | {"door": [{"code": "1"}]},
        "place": {"longitude": 2.5},
    }
