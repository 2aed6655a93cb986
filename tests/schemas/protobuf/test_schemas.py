"""`.proto` files and descriptors as record types, and the schemas that are printed and derived from them."""

import base64
import signal
import subprocess

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from headrace.contracts.odcs.personal import has_personal_attribute
from headrace.contracts.workspace import Workspace
from headrace.core.errors import InvalidFiles, Unreachable
from headrace.schemas.format import NotARecord
from headrace.schemas.masks import Mask
from headrace.schemas.model.types import NO_DEFAULT, Field, Type
from headrace.schemas.protobuf.compiler import compile_text
from headrace.schemas.protobuf.format import PROTOBUF
from headrace.schemas.protobuf.printer import proto_text
from headrace.schemas.supported import format_of_file
from tests.format_streams import write_files

PROTO3 = 'syntax = "proto3";\n'
ORDER = """syntax = "proto3";
package shop.v1;
import "shop/v1/address.proto";
import "confluent/meta.proto";
import "confluent/type/decimal.proto";
import "google/protobuf/duration.proto";
import "google/protobuf/empty.proto";
import "google/protobuf/struct.proto";
import "google/protobuf/timestamp.proto";
import "google/protobuf/wrappers.proto";
import "google/type/date.proto";
import "google/type/latlng.proto";
import "google/type/timeofday.proto";
option java_package = "com.shop";

message Order {
  message Line { string sku = 1; string note = 2 [debug_redact = true]; }
  string order_id = 1;
  optional sint32 rank = 2;
  uint32 small = 3;
  fixed64 large = 4;
  Status status = 5;
  map<int64, Line> lines = 6;
  message Late { Order order = 1; }
  oneof payment {
    string card = 7 [(confluent.field_meta).tags = "PII"];
    bool cash = 8;
  }
  Address billing = 9;
  Address shipping = 10;
  Address depot = 11;
  google.protobuf.Timestamp at = 12;
  google.type.Date day = 13;
  google.type.TimeOfDay hour = 14;
  google.protobuf.Duration wait = 15;
  confluent.type.Decimal total = 16 [(confluent.field_meta) = {params: [{key: "scale", value: "2"}]}];
  confluent.type.Decimal rate = 17;
  google.protobuf.UInt32Value tip = 18;
  google.protobuf.Struct extra = 19;
  google.protobuf.Empty nothing = 20;
  google.type.LatLng place = 21;
  repeated string phones = 22 [json_name = "tel"];
  reserved 30, 40 to max;
  reserved "old";
}
enum Status { option allow_alias = true; UNKNOWN = 0; SENT = 5; SHIPPED = 5; reserved -3 to -1; }
message Event { oneof kind { Order order = 1; Address moved = 2; } }
service Orders { rpc Place(stream Order) returns (Event); }
"""
ADDRESS = r"""syntax = "proto2";
package shop.v1;
message Address {
  required string city = 1;
  optional string country = 2 [default = "C\364\217\277\277te \"d\"\n"];
  optional bytes mark = 3 [default = "\377\000\""];
  optional Kind kind = 4 [default = WORK];
  optional double height = 5 [default = -inf];
  repeated group Door = 6 { optional int32 code = 7; }
  map<string, string> labels = 8;
  enum Kind { HOME = 1; WORK = 2; }
  extensions 100 to 199;
}
extend Address { optional int32 floor = 100; }
"""
EDITION = """edition = "2024";
option features.field_presence = IMPLICIT;
option features.enforce_naming_style = STYLE_LEGACY;
message Trip {
  int32 Plain = 1;
  int32 tracked = 2 [features.field_presence = EXPLICIT];
  int32 needed = 3 [features.field_presence = LEGACY_REQUIRED];
  Leg leg = 4 [features.message_encoding = DELIMITED];
  message Leg { string driver = 1; }
  reserved old;
}
"""
REFERENCES = {"shop/v1/address.proto": ADDRESS}


@pytest.fixture(scope="module")
def order():
    return PROTOBUF.parse(ORDER, REFERENCES)


def encoded(file):
    return base64.b64encode(file.serialized_pb).decode()


def types_of(schema, *paths):
    nodes = {node.path: node for node in reversed(list(schema.root.walk()))}
    return {path: str(nodes[path]) for path in paths}


def fault(text, files=None):
    with pytest.raises(InvalidFiles) as raised:
        PROTOBUF.parse_file("schemas/a.proto", text, files or {})
    return str(raised.value)


def test_each_field_has_its_type_and_is_null_only_if_it_has_presence(order):
    expected = {
        "order_id": "string",
        "rank": "null or int",
        "small": "long",
        "large": "decimal(20, 0)",
        "status": "shop.v1.Status",
        "lines{}.sku": "string",
        "card": "null or string",
        "billing.city": "string",
        "billing.door[].code": "null or int",
        "at": "null or timestamp-micros",
        "day": "null or date",
        "hour": "null or time-micros",
        "wait.nanos": "int",
        "total": "null or decimal(38, 2)",
        "rate.scale": "int",
        "tip": "null or long",
        "extra.fields{}.number_value": "null or double",
        "nothing": "null or google.protobuf.Empty",
    }
    assert types_of(order, *expected) == expected
    assert order.root.at("small").bounds == (0, 2**32 - 1) and order.root.at("large").bounds == (0, 2**64 - 1)
    assert "extra.fields{}.struct_value" in order.recursions and len(order.columns) == 22


def test_a_missing_field_has_the_value_that_a_consumer_reads(order):
    defaults = {
        each.name: each.default for each in (*order.root.fields, *order.root.at("billing").inner.fields)
    }
    expected = {"order_id": "", "rank": None, "status": "UNKNOWN", "lines": {}, "phones": [], "cash": None}
    expected |= {"city": NO_DEFAULT, "mark": b'\xff\0"', "kind": "WORK", "height": float("-inf")}
    assert {name: defaults[name] for name in expected} == expected


def test_a_default_that_is_not_utf8_is_still_text():
    [field] = PROTOBUF.parse(r'message A { optional string a = 1 [default = "\377"]; }').root.fields
    assert field.default == "\ufffd"


def test_enums_keep_their_numbers_and_fields_their_json_names(order):
    status, kind = order.root.at("status"), order.root.at("billing.kind")
    assert (status.symbols, status.numbers) == (("UNKNOWN", "SENT", "SHIPPED"), (0, 5, 5))
    assert status.is_open and not kind.is_open
    aliases = {each.name: each.aliases for each in order.root.fields if each.aliases}
    assert aliases == {"order_id": ("orderId",), "phones": ("tel",)}


def test_an_edition_has_the_presence_that_its_features_give():
    fields = PROTOBUF.parse(EDITION).root.fields
    assert [each.default for each in fields] == [0, None, NO_DEFAULT, None]
    assert PROTOBUF.parse(encoded(compile_text(EDITION))).outline == PROTOBUF.parse(EDITION).outline


def test_every_message_is_a_record_with_its_indexes_and_so_is_each_member_of_a_union(order):
    records = PROTOBUF.records(order)
    assert [(each.name, each.selector.hex(), each.in_union) for each in records] == [
        ("shop.v1.Order", "00", False),
        ("shop.v1.Order.Line", "040000", False),
        ("shop.v1.Order.Late", "040004", False),  # The entry of `lines` lies between.
        ("shop.v1.Event", "0202", False),
        ("shop.v1.Order", "0202", True),
        ("shop.v1.Address", "0202", True),
    ]
    assert records[0] is order and PROTOBUF.records(records[-1]) == records


def test_the_fields_of_one_enum_share_its_symbols_so_that_a_large_one_is_held_once():
    schema = PROTOBUF.parse(PROTO3 + "message A { E a = 1; } message B { E b = 1; } enum E { X = 0; }")
    first, second = (each.root.fields[0].type for each in PROTOBUF.records(schema))
    assert first.symbols is second.symbols and first.numbers is second.numbers


def test_an_index_takes_several_bytes_and_a_message_that_is_too_large_stops_no_other():
    chain = "".join(f"message M{at} {{ M{at + 1} a = 1; }}" for at in range(101)) + "message M101 {}"
    with pytest.raises(ValueError, match="100 levels"):
        PROTOBUF.parse(PROTO3 + chain)
    records = PROTOBUF.records(PROTOBUF.parse(PROTO3 + "message A {}" + chain))
    assert [each.name for each in records[:2]] == ["A", "M1"] and records[-1].selector.hex() == "02cc01"


@pytest.mark.parametrize(
    ("text", "references"), [(ORDER, REFERENCES), (ADDRESS, {}), (EDITION, {})], ids="32e"
)
def test_printed_text_compiles_to_the_same_descriptor(text, references):
    file = compile_text(text, references)
    again = compile_text(proto_text(file), references)
    assert FileDescriptorProto.FromString(again.serialized_pb) == FileDescriptorProto.FromString(
        file.serialized_pb
    )


def test_a_schema_and_its_references_may_be_descriptors_and_are_kept_as_text(order):
    file = order.parsed.file
    address = {"shop/v1/address.proto": encoded(file.dependencies[0])}
    for text, references in ((encoded(file), address), (encoded(file), REFERENCES), (ORDER, address)):
        schema = PROTOBUF.parse(text, references)
        assert schema.outline == order.outline
        assert "message Order" in schema.text and "message Address" in schema.references[0].text


def test_text_as_confluents_registry_gives_it_is_read():
    entry = "message MEntry {{\n option map_entry = true;\n string key = 1;\n int32 {} = 2; }}"
    text = PROTO3 + 'message A {{ repeated .A.MEntry m = 1 [(confluent.field_meta).tags = "PII"]; {} }}'
    schema = PROTOBUF.parse(text.format(entry.format("value")))
    assert types_of(schema, "m", "m{}") == {"m": "map", "m{}": "int"}
    assert PROTOBUF.annotated_paths(schema, has_personal_attribute) == {"m"}
    with pytest.raises(ValueError, match="map_entry"):
        PROTOBUF.parse(text.format(entry.format("other")))


def test_imports_are_found_beside_the_file_and_above_it_and_only_a_registrys_own_are_not_references():
    text = (
        PROTO3
        + 'import "near.proto"; import "shop/far.proto"; // import "none.proto";\nmessage A { Near n = 1; }'
    )
    files = {
        "schemas/shop/near.proto": PROTO3 + 'import "shop/far.proto"; message Near { Far far = 1; }',
        "schemas/shop/far.proto": PROTO3 + 'import "google/rpc/status.proto"; message Far {}',
        "schemas/near.proto": "not this one",
    }
    schema = PROTOBUF.parse_file("schemas/shop/a.proto", text, files)
    near, far = schema.references
    assert schema.imports == ("schemas/shop/far.proto", "schemas/shop/near.proto")
    assert (near.name, near.references) == ("near.proto", (far,))
    assert [(each.name, each.references) for each in far.references] == [("google/rpc/status.proto", ())]
    saved = "\ufeff" + text.replace("\n", "\r\n")
    assert PROTOBUF.parse_file("schemas/shop/a.proto", saved, files) == schema


def test_a_fault_names_its_file_and_line():
    imports = PROTO3 + 'import "b.proto";\nmessage A {}'
    assert fault(PROTO3 + "message A {\n Nope n = 1; }") == 'schemas/a.proto:3: "Nope" is not defined.'
    assert fault(imports) == "schemas/a.proto:2: cannot import 'b.proto': there is no such file"
    assert fault(imports, {"b.proto": PROTO3 + "\n\nmessage {"}).startswith(
        "b.proto:4: Expected message name"
    )
    cycle = {"b.proto": 'import "c.proto";', "c.proto": '\nimport "b.proto";'}
    assert fault(imports, cycle) == "c.proto:2: cannot import 'b.proto': the files import one another"
    two = {"schemas/b.proto": " ", "x/c.proto": 'import "b.proto";', "x/b.proto": "message B {}"}
    assert "is the name of both schemas/b.proto and x/b.proto" in fault(imports + 'import "x/c.proto";', two)
    with pytest.raises(NotARecord):
        PROTOBUF.parse(PROTO3 + "enum E { A = 0; }")


@pytest.mark.parametrize("name", ["{}", "../b.proto", "a=b.proto", "a:b.proto", "-ob.proto", r"\x62.proto"])
def test_an_import_cannot_name_a_path_on_the_machine(name, tmp_path):
    (tmp_path / "b.proto").write_text(PROTO3)
    name = name.format(tmp_path / "b.proto")
    with pytest.raises(ValueError, match="cannot import"):
        PROTOBUF.parse(f'{PROTO3}import "{name}"; message A {{}}', {name: PROTO3})


def test_a_schema_past_a_limit_is_refused():
    ladder = {f"{side}{at}": f'import "a{at + 1}"; import "b{at + 1}";' for side in "ab" for at in range(40)}
    for text, references, cause in [
        ("message A {" * 5000 + "}" * 5000, {}, "nested"),
        (f"message {'A' * 2000} {{}}", {}, "1,000 characters"),
        ("".join(f"message A{at} {{}}" for at in range(10_001)), {}, "10,000 messages"),
        (" " * 2**22 + "message A {}", {}, "4 MiB"),
        ('import "a0"; message A {}', ladder | {"a40": " ", "b40": " "}, "chains of imports"),
        ("AAAA", {}, "neither .proto text nor a descriptor"),
    ]:
        with pytest.raises(ValueError, match=cause):
            PROTOBUF.parse(text, references)


@pytest.mark.parametrize(
    ("ended_by", "raised"), [(signal.SIGSEGV, ValueError), (signal.SIGTERM, Unreachable)]
)
def test_a_crash_of_the_compiler_refuses_the_schema_and_a_kill_judges_nothing(ended_by, raised, monkeypatch):
    monkeypatch.setattr(subprocess, "call", lambda *_, **__: -ended_by)
    with pytest.raises(raised, match="Protobuf compiler"):
        PROTOBUF.parse("message NeverCompiled {}")


def test_protovalidate_needs_no_copy_and_each_of_its_options_is_listed():
    text = """syntax = "proto3";
    import "buf/validate/validate.proto";
    import "validate/validate.proto";
    message A {
      option (buf.validate.message).cel = { id: "a;", expression: "this.a in ['}', '\\"']" };
      string a = 1 [(buf.validate.field).string.min_len = 1, (buf.validate.field).required = true];
      int32 b = 2 [(buf.validate.field).int32 = { in: [1, 2] }, json_name = "B",
                   (validate.rules).int32.gt = -1];
      string c = 3 [debug_redact = true, (buf.validate.field).string.email = true];
    }"""
    schema = PROTOBUF.parse_file("a.proto", text)
    assert "validate" not in schema.text and not schema.references
    assert schema.text.count("\n") == text.count("\n") and schema.root.fields[1].aliases == ("B",)
    assert PROTOBUF.annotated_paths(schema, has_personal_attribute) == {"c"}
    assert sorted(each.line for each in schema.unenforced) == [5, 6, 6, 7, 8, 9]
    assert "not enforced: the option (buf.validate.field).string.min_len;" in schema.unenforced[1].message


def test_tags_redaction_and_custom_options_mark_personal_fields(order):
    assert PROTOBUF.annotated_paths(order, has_personal_attribute) == {"card", "lines{}.note"}
    text = """import "google/protobuf/descriptor.proto"; import "confluent/meta.proto";
    message A { B b = 1; string c = 2 [(pii) = true]; string d = 3 [(pii) = false]; repeated E e = 4; }
    message B { option (confluent.message_meta).tags = "PII"; }
    enum E { option (confluent.enum_meta).tags = "PII"; NONE = 0; }
    extend google.protobuf.FieldOptions { bool pii = 50000; }"""
    assert PROTOBUF.annotated_paths(PROTOBUF.parse(PROTO3 + text), has_personal_attribute) == {
        "b",
        "c",
        "e[]",
    }


def test_a_field_is_found_on_its_line_or_on_that_of_the_field_that_imports_it():
    found = {"lines{}.sku": "sku = 1", "card": "card = 7", "depot.city": "depot = 11", "order_id": "order_id"}
    for path, declaration in found.items():
        assert declaration in ORDER.splitlines()[PROTOBUF.line_of(ORDER, path) - 1]


def test_a_message_is_masked_for_each_place_and_keeps_its_numbers(order):
    hashed = {"small", "card", "billing.city", "shipping.labels{}", "shipping.door[].code", "phones[]"}
    masked = Mask(order, {*hashed, "at", "lines", "billing.door", "place.latitude"}, hashed).schema

    texts = ("small", "card", "at", "lines", "billing.city", "billing.door", "shipping.door[].code")
    expected = dict.fromkeys((*texts, "place.latitude"), "null or string")
    expected |= {"phones[]": "string", "shipping.labels{}": "string", "total": "null or decimal(38, 2)"}
    expected |= {"shipping.city": "string", "depot.city": "string", "depot.door[].code": "null or int"}
    assert types_of(masked, *expected) == expected
    assert (masked.name, masked.selector) == (order.name, order.selector)
    numbers = [{each.name: each.number for each in one.parsed.fields} for one in (order, masked)]
    assert (
        numbers[0] == numbers[1] and masked.parsed.fields_by_name["card"].containing_oneof.name == "payment"
    )
    assert masked.references[0].name not in REFERENCES


def test_a_member_of_a_union_and_a_message_of_an_edition_are_masked(order):
    moved = Mask(PROTOBUF.records(order)[-1], {"city"}, ()).schema
    assert (moved.name, moved.in_union, str(moved.root.at("city"))) == (
        "shop.v1.Address",
        True,
        "null or string",
    )
    personal = {"Plain", "needed", "leg.driver"}
    trip = Mask(PROTOBUF.parse(EDITION), personal, ()).schema
    assert types_of(trip, *personal) == dict.fromkeys(personal, "null or string")


def test_a_pair_holds_sides_of_any_syntax_that_share_files_and_names(order):
    other = PROTOBUF.parse(PROTO3 + "package shop.v1; message Order { bytes order_id = 1; }")
    for right in (order, other, PROTOBUF.parse(EDITION)):
        pair = PROTOBUF.pair_schema("1-near", order, right)
        assert pair.name == "headrace._1_near.Match" and list(pair.columns) == ["left", "right", "distance_m"]
        for side, schema in (("left", order), ("right", right)):
            assert pair.columns[side].to_schema() == schema.columns


def test_a_declared_schema_has_the_columns_of_its_source(order):
    assert PROTOBUF.declare(order.root).columns == order.columns
    avro = format_of_file("a.avsc").parse(
        '{"type": "record", "name": "A", "fields": [{"name": "id", "type": ["null", "long", "string"]},'
        '{"name": "next", "type": ["null", "A"]}]}'
    )
    assert PROTOBUF.declare(avro.root).columns == avro.columns


def test_a_declared_schema_keeps_numbers_tags_and_text():
    def record(*names, **details):
        fields = tuple(Field(name, Type("string", name, **details)) for name in names)
        return Type("record", "", "shop.Order", fields=fields)

    first = PROTOBUF.declare(record("a", "b", "c", doc="One */\r\n} two\0", tags=("PII", 'x"')))
    second = PROTOBUF.declare(record("d", "b"), earlier=first)
    third = PROTOBUF.declare(record("a", "b", "d"), earlier=second)

    assert "  // One */\n  // } two\n  optional string a = 1 [" in first.text
    assert PROTOBUF.annotated_paths(first, has_personal_attribute) == {"a", "b", "c"}
    assert {each.name: each.number for each in third.parsed.fields} == {"a": 5, "b": 2, "d": 4}
    assert "reserved 1, 3;" in third.text
    lists = Type("array", "a", members=(Type("array", "a[]", members=(Type("int", "a[][]"),)),))
    with pytest.raises(ValueError, match="Protobuf cannot hold the array at a"):
        PROTOBUF.declare(Type("record", "", "A", fields=(Field("a", lists),)))


@pytest.mark.parametrize(
    ("names", "in_union"), [("A", [False]), ("AB", [True, True]), ("AC", [False, False])]
)
def test_a_stream_has_the_members_of_a_wrapper_only_if_it_names_several(names, in_union, tmp_path):
    text = (
        PROTO3
        + 'import "validate/validate.proto";\nmessage A { string id = 1 [(validate.rules).string.len = 1]; }'
    )
    text += "message B { string id = 1; } message C { string id = 1; }"
    text += "message W { oneof w { A a = 1; B b = 2; } }"
    objects = [{"name": name, "properties": [{"name": "id", "primaryKey": True}]} for name in names]
    contract = {
        "apiVersion": "v3.1.0",
        "kind": "DataContract",
        "id": "s",
        "version": "1.0.0",
        "status": "active",
    }
    files = {"contracts/s.yaml": contract | {"schema": objects}, "schemas/s.proto": text}
    write_files(
        tmp_path, files | {"pipelines/s.yaml": {"contract": "contracts/s.yaml", "schema": "schemas/s.proto"}}
    )

    stream = Workspace(tmp_path).stream("s")

    assert [each.schema.in_union for each in stream.types] == in_union
    assert [(each.file, each.line) for each in stream.contract.unenforced] == [("schemas/s.proto", 3)]
