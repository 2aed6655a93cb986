"""Protobuf's part of the suite in tests/schemas/test_formats.py. `tests/schemas/formats.py` names each."""

from datetime import UTC

from google.protobuf.message_factory import GetMessageClass

from headrace.schemas.protobuf.compiler import compile_text

ORDER = """syntax = "proto3";

import "confluent/meta.proto";
import "google/protobuf/timestamp.proto";

message Order {
  string id = 1;
  int64 quantity = 2;
  double price = 3;
  bool paid = 4;
  google.protobuf.Timestamp at = 5;
  Status status = 6;
  repeated string tags = 7;
  Customer customer = 8;
  optional string note = 9;
}

message Customer {
  string email = 1 [(confluent.field_meta).tags = "PII"];
  int32 age = 2;
}

enum Status {
  NEW = 0;
  SENT = 1;
}
"""
WIDER = ORDER.replace("note = 9;", "note = 9;\n  optional string coupon = 10;")
RETYPED = ORDER.replace("int64 quantity", "string quantity")
RETYPED_CAUSE = "logical"


def message_class(schema, references=()):
    file = compile_text(schema, {each.name: each.text for each in references})
    return GetMessageClass(next(iter(file.message_types_by_name.values())))


def serialize(schema, value):
    return message_class(schema)(**value).SerializeToString()


def deserialize(schema, data, references=()):
    return _plain(message_class(schema, references).FromString(data))


def _plain(message):
    if message.DESCRIPTOR.name == "Timestamp":
        return message.ToDatetime(UTC)
    return {field.name: _value(message, field) for field in message.DESCRIPTOR.fields}


def _value(message, field):
    value = getattr(message, field.name)
    if field.has_presence and not message.HasField(field.name):
        return None
    if field.enum_type:
        return getattr(field.enum_type.values_by_number.get(value), "name", str(value))
    return list(value) if field.is_repeated else _plain(value) if field.message_type else value
