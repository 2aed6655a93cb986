"""What only Protobuf has, through the whole gate."""

from typing import NamedTuple

import pytest
from google.protobuf.message_factory import GetMessageClass

from headrace.kafka import headers as h
from tests.schemas.protobuf.reference import field
from tests.typed_streams import TypedGateDriver, write_version

pytestmark = pytest.mark.slow

HEAD = """
syntax = "proto3";
import "google/protobuf/any.proto";
import "google/protobuf/struct.proto";
import "google/protobuf/timestamp.proto";
import "google/type/date.proto";
"""
KEY = {"name": "id", "primaryKey": True}


class ProtoFile(NamedTuple):
    """Stands in for a format of `typed_streams`, with one file that declares the message `Noted`."""

    body: str
    suffix: str = ".proto"

    def text(self, _):
        return HEAD + self.body


def gate(root, body, pipeline, *properties, **options):
    objects = {"Noted": {"properties": list(properties)}}
    return TypedGateDriver(root, ProtoFile(body), ["Noted"], pipeline, objects=objects, **options)


def framed(driver, *bodies):
    return [driver.gate.stream.prefix(driver.gate.manifest.schema_id) + body for body in bodies]


def test_no_personal_value_reaches_the_masked_topic_from_any_kind_of_field(tmp_path):
    body = """
    message Noted {
      string id = 1; oneof contact { string email = 2 [debug_redact = true]; Person person = 3; }
      map<string, Person> people = 4; map<string, int32> by_email = 5 [debug_redact = true];
      google.protobuf.Any any = 6 [debug_redact = true];
      google.protobuf.Struct free = 7 [debug_redact = true];
      Noted parent = 8; repeated string aliases = 9 [debug_redact = true];
    }
    message Person { string name = 1 [debug_redact = true]; string country = 2; Person friend = 3; }
    """
    driver, secret = gate(tmp_path, body, {"masked": {"hash": ["email"]}}, KEY), b"planted"
    person = field(1, secret) + field(2, b"GB") + field(3, field(1, secret)) + field(20, secret)
    parts = [
        field(3, person) + field(2, secret),
        field(2, secret) + field(3, person),
        field(4, field(1, b"k") + field(2, person)),
        field(5, field(1, secret)) + field(9, secret),
        field(6, field(1, b"type.googleapis.com/Person") + field(2, person)),
        field(7, field(1, field(1, secret) + field(2, field(3, secret)))),
        field(8, field(2, secret) + field(8, field(3, person))),
        field(20, secret) + field(21, field(1, secret), 3),
    ]
    driver.send(*framed(driver, *(field(1, b"%d" % at) + one for at, one in enumerate(parts)))).drain()
    masked = driver.outputs["masked"]
    assert len(masked) == len(parts) and secret not in repr(masked).encode()
    read = GetMessageClass(driver.gate.stream.mask.schema.parsed).FromString
    first, second, third = sorted((read(one.value[6:]) for one in masked), key=lambda one: one.id)[:3]
    assert (len(first.email), second.person.country, third.people["k"].country) == (64, "GB", "GB")


def test_a_conversion_names_what_it_loses(tmp_path):
    body = """
    message Noted { string id = 1; google.protobuf.Timestamp at = 2; repeated Line lines = 3; %s }
    message Line { google.protobuf.Timestamp at = 1; google.type.Date day = 2; }
    """
    old = write_version(tmp_path, ProtoFile(body % ""), ["Noted"], objects={"Noted": {"properties": [KEY]}})
    driver = gate(tmp_path, body % "int32 more = 4;", {}, KEY, previous=old)
    parts = {
        field(2, field(2, 1000)): None,
        field(2, field(2, 1001)): "at",
        field(3, b"") + field(3, field(1, field(2, 1))) + field(4, 1): "lines,more",
        field(3, field(2, field(1, 2030))): "*",
        field(20, 1): "*",
    }
    driver.send(*framed(driver, *(field(1, b"%d" % at) + one for at, one in enumerate(parts)))).drain()
    lossy = dict(zip((one.value[8] for one in driver.validated), driver.headers(h.LOSSY), strict=True))
    assert [lossy[key] for key in sorted(lossy)] == list(parts.values())


def test_an_empty_value_is_a_record_when_input_is_unframed(tmp_path):
    pipeline = {"input": "unframed", "masked": True}
    driver = gate(tmp_path, "message Noted { string id = 1; }", pipeline, {"name": "id", "tags": ["pii"]})
    driver.send(b"", key=b"k").drain()
    assert [one.value for one in (*driver.validated, *driver.outputs["masked"])] == [b"", b""]
