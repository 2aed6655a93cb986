"""One stream of orders in each format, as a user's files, with Confluent's own serializers for it.

Every schema refers to another file for `Customer`, and `Order` is not the first message of its `.proto`.
A record is a dict, as `order` makes it, in every format.
"""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar

from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    header_schema_id_serializer,
    topic_record_subject_name_strategy,
)
from confluent_kafka.serialization import MessageField, SerializationContext

CONTRACT = """\
apiVersion: v3.2.0
kind: DataContract
id: orders
version: 1.0.0
status: active
team: {{name: testers, members: [{{username: owner@example.com, role: owner}}]}}
schema:
  - name: Order
    properties:
      - {{name: id, logicalType: string, required: true, primaryKey: true}}
      - {{name: amount, logicalType: integer, logicalTypeOptions: {{minimum: 0}}}}
      - name: customer
        logicalType: object
        properties:
          - {{name: country, logicalType: string}}
          - {{name: email, logicalType: string, {email}}}
      - name: items
        logicalType: array
        items:
          logicalType: object
          properties:
            - {{name: sku, logicalType: string}}
            - {{name: qty, logicalType: integer, logicalTypeOptions: {{minimum: 1}}}}
      - {{name: lat, logicalType: number}}
      - {{name: lon, logicalType: number}}
{more}
"""
EMAIL = "ada@planted.example"


def order(id, amount=1, **fields):
    customer, items = {"country": "GB", "email": EMAIL}, [{"sku": "a", "qty": 1}]
    whole = {"id": str(id), "amount": amount, "customer": customer, "items": items, "lat": 51.5, "lon": -0.5}
    return whole | fields


def write_files(root, files):
    for file, text in files.items():
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text(text if isinstance(text, str) else json.dumps(text, indent=1))


class StreamFormat:
    """`client` is Confluent's registry client. A serializer or deserializer also takes a list of headers."""

    name: str
    #: The workspace's schema files. The first is the pipeline's.
    files: ClassVar[dict]

    def __repr__(self):
        return self.name

    def write(self, root, name="orders", pipeline="", *, email="", more=""):
        """`pipeline` and `more` are further lines of YAML, and `email` further keys of that field."""
        contract, schema = f"contracts/{name}.odcs.yaml", next(iter(self.files))
        own = {
            contract: CONTRACT.format(email=email, more=more),
            f"pipelines/{name}.yaml": f"contract: {contract}\nschema: {schema}\n{pipeline}\n",
        }
        write_files(root, self.files | own)

    def serializer(self, client, topic, *, key=False, in_header=False, of=None):
        """For orders; with `key`, for keys such as `{"id": "7"}`.

        `of` is `Order`, `Customer` or `OrderKey`, for a topic of several types with a subject for each.
        """
        conf = {"schema.id.serializer": header_schema_id_serializer} if in_header else {}
        conf |= {"subject.name.strategy": topic_record_subject_name_strategy} if of else {}
        return _called(self._serializer(client, of or _record_name(key), conf), topic, key)

    def deserializer(self, client, topic, *, key=False):
        """Reads by the writer's schema alone, so it reads the masked topic too."""
        return _called(self._deserializer(client, key), topic, key)

    def unframed(self, record):
        raise NotImplementedError


def _record_name(key):
    return "OrderKey" if key else "Order"


def _called(serde, topic, key):
    field = MessageField.KEY if key else MessageField.VALUE
    return lambda data, headers=None: serde(data, SerializationContext(topic, field, headers))


def _referring(client, kind, schema, name, imported):
    found = client.register_schema_full_response(name, Schema(json.dumps(imported), kind))
    version = client.lookup_schema(name, found.schema).version
    return Schema(json.dumps(schema), kind, [SchemaReference(name, name, version)])


def _avro_record(name, **fields):
    fields = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "namespace": "shop", "fields": fields}


class AvroStream(StreamFormat):
    name = "avro"
    CUSTOMER = _avro_record("Customer", country="string", email="string")
    ITEMS: ClassVar = {"type": "array", "items": _avro_record("Item", sku="string", qty="long")}
    ORDER = _avro_record(
        "Order", id="string", amount="long", customer="shop.Customer", items=ITEMS, lat="double", lon="double"
    )
    files: ClassVar = {"schemas/order.avsc": ORDER, "schemas/customer.avsc": CUSTOMER}

    def _serializer(self, client, of, conf):
        from confluent_kafka.schema_registry.avro import AvroSerializer

        if of != "Order":
            schema = self.CUSTOMER if of == "Customer" else _avro_record(of, id="string")
            return AvroSerializer(client, json.dumps(schema), conf=conf)
        schema = _referring(client, "AVRO", self.ORDER, "shop.Customer", self.CUSTOMER)
        return AvroSerializer(client, schema, conf=conf)

    def _deserializer(self, client, key):
        from confluent_kafka.schema_registry.avro import AvroDeserializer

        return AvroDeserializer(client)

    def unframed(self, record):
        from tests.schemas.wire import write

        return write([self.CUSTOMER, self.ORDER], ("shop.Order", record))[1:]


def _json_object(title, **properties):
    properties = {
        name: {"type": kind} if isinstance(kind, str) else kind for name, kind in properties.items()
    }
    return {"title": title, "type": "object", "properties": properties}


class JsonSchemaStream(StreamFormat):
    name = "json_schema"
    CUSTOMER = _json_object("Customer", country="string", email="string")
    ORDER = _json_object(
        "Order",
        id="string",
        amount="integer",
        customer={"$ref": "customer.json"},
        items={"type": "array", "items": _json_object("Item", sku="string", qty="integer")},
        lat="number",
        lon="number",
    ) | {"$schema": "http://json-schema.org/draft-07/schema#", "required": ["id", "amount"]}
    files: ClassVar = {"schemas/order.json": ORDER, "schemas/customer.json": CUSTOMER}

    def _serializer(self, client, of, conf):
        from confluent_kafka.schema_registry.json_schema import JSONSerializer

        if of != "Order":
            schema = self.CUSTOMER if of == "Customer" else _json_object(of, id="string")
            return JSONSerializer(json.dumps(schema), client, conf=conf)
        schema = _referring(client, "JSON", self.ORDER, "customer.json", self.CUSTOMER)
        return JSONSerializer(schema, client, conf=conf)

    def _deserializer(self, client, key):
        from confluent_kafka.schema_registry.json_schema import JSONDeserializer

        return JSONDeserializer(None, schema_registry_client=client)

    def unframed(self, record):
        return json.dumps(record).encode()


_CUSTOMER_PROTO = """\
syntax = "proto3";
package shop;

message Customer {
  string country = 1;
  string email = 2;
}
"""
_ORDER_PROTO = """\
syntax = "proto3";
package shop;

import "customer.proto";

message Item {
  string sku = 1;
  int64 qty = 2;
}

message Order {
  string id = 1;
  int64 amount = 2;
  Customer customer = 3;
  repeated Item items = 4;
  double lat = 5;
  double lon = 6;
}
"""
_KEY_PROTO = 'syntax = "proto3";\npackage shop;\nmessage Unused {}\nmessage OrderKey { string id = 1; }\n'


@cache
def message_classes(**files):
    """By full name, as `protoc` compiles these texts; each is named without its `.proto`."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    from grpc_tools import protoc

    with TemporaryDirectory() as folder:
        write_files(Path(folder), named := {f"{name}.proto": text for name, text in files.items()})
        options = [f"-I{folder}", f"-I{Path(protoc.__file__).parent / '_proto'}", "--include_imports"]
        assert protoc.main(["protoc", *options, f"-o{folder}/set", *named]) == 0
        compiled = descriptor_pb2.FileDescriptorSet.FromString(Path(folder, "set").read_bytes())
    return message_factory.GetMessages(compiled.file, descriptor_pool.DescriptorPool())


def as_dict(message):
    """Scalars without presence are there at their defaults, and an absent value is None."""
    from google.protobuf.message import Message

    def plain(value):
        return as_dict(value) if isinstance(value, Message) else value

    return {
        one.name: None
        if one.has_presence and not message.HasField(one.name)
        else (list(map(plain, value)) if one.is_repeated else plain(value))
        for one in message.DESCRIPTOR.fields
        for value in [getattr(message, one.name)]
    }


class ProtobufStream(StreamFormat):
    name = "protobuf"
    files: ClassVar = {"schemas/order.proto": _ORDER_PROTO, "schemas/customer.proto": _CUSTOMER_PROTO}

    def message(self, name="Order"):
        classes = message_classes(order=_ORDER_PROTO, customer=_CUSTOMER_PROTO, order_key=_KEY_PROTO)
        return classes[f"shop.{name}"]

    def _serializer(self, client, of, conf):
        from confluent_kafka.schema_registry.protobuf import ProtobufSerializer

        serializer = ProtobufSerializer(message := self.message(of), client, conf)
        return lambda record, context: serializer(message(**record), context)

    def _deserializer(self, client, key):
        """Python's deserializer needs a class, so this one has the fields of the pipeline's message."""
        from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer

        deserializer = ProtobufDeserializer(self.message(_record_name(key)), {}, client)
        return lambda data, context: as_dict(deserializer(data, context))

    def unframed(self, record):
        return self.message()(**record).SerializeToString()


FORMATS = AVRO_STREAM, JSON_SCHEMA_STREAM, PROTOBUF_STREAM = (
    AvroStream(),
    JsonSchemaStream(),
    ProtobufStream(),
)
