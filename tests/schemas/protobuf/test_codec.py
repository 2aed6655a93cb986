"""What the Protobuf codec makes of particular records, writers and framings."""

import struct
from datetime import UTC, date, datetime, time
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from confluent_kafka.schema_registry.serde import SchemaId
from google.protobuf.message_factory import GetMessageClass

from headrace.schemas.decoder import Decoder
from headrace.schemas.envelope import SCHEMA_HEADER, frame
from headrace.schemas.masks import Mask
from headrace.schemas.model.columns import build
from headrace.schemas.model.types import FieldError
from headrace.schemas.protobuf.format import PROTOBUF
from tests.schemas.protobuf.reference import SCALE, field, parsed, proto

ORDER = proto(f"""
message Order {{
  string id = 1; repeated int32 sizes = 2; Line line = 3; repeated Line lines = 4;
  map<string, Line> named = 5;
  oneof payment {{ string card = 6; Line gift = 7; }}
  Status status = 8; google.protobuf.Timestamp sent = 9; Order parent = 10; google.type.Date day = 11;
  google.type.TimeOfDay clock = 12; confluent.type.Decimal price = 13 [{SCALE}]; uint32 count = 14;
}}
message Line {{ string sku = 1; int32 quantity = 2; }}
enum Status {{ NEW = 0; PAID = 1; }}
""")
OLD = proto(
    """
    message Old {
      required int32 id = 1; optional Kind kind = 2; map<int32, Kind> kinds = 3; optional string text = 4;
      optional group Part = 5 { required int32 size = 1; } optional int32 limit = 6 [default = 7];
    }
    enum Kind { ZERO = 0; ONE = 1; }
    """,
    "proto2",
)
SKU, QUANTITY, ID = field(1, b"s"), field(2, 3), field(1, 1)


def decoded(reader, bodies, writer=None):
    values = [(writer or reader).prefix(1) + body for body in bodies]
    return Decoder(reader, 2, lambda _: writer or reader).decode(values, [None] * len(values))


def nested(levels):
    return field(10, nested(levels - 1)) if levels else b""


def test_fields_that_come_twice_are_read_as_a_stock_parser_reads_them():
    body = (
        field(1, b"a") + field(3, SKU) + field(2, 1) + field(1, b"b") + field(2, b"\2\3") + field(3, QUANTITY)
    )
    body += field(7, SKU) + field(6, b"visa") + field(7, QUANTITY)
    body += field(5, field(1, b"k") + field(2, SKU)) + field(5, field(1, b"k")) + field(5, field(2, QUANTITY))
    [row] = decoded(ORDER, [body]).frame.to_dicts()
    assert (row["id"], row["sizes"], row["line"]) == ("b", [1, 2, 3], {"sku": "s", "quantity": 3})
    assert (row["card"], row["gift"]) == (None, {"sku": "", "quantity": 3})
    assert [(one["key"], *one["value"].values()) for one in row["named"]] == [("k", "", 0), ("", "", 3)]


def test_bad_bytes_get_a_violation_that_names_the_field():
    cases = [
        (b"\x0a\x05secr", "id", "runs past the end"),
        (field(1, b"secret\xff") + field(1, b"later"), "id", "not UTF-8"),
        (field(4, field(1, b"\xed\xa0\x80")), "lines[].sku", "not UTF-8"),
        (field(3, b"\x0a\x02a") + SKU, "line.sku", "runs past the end"),
        (field(2, b"\x80"), "sizes[]", "runs past the end"),
        (b"\x70" + b"\x80" * 10 + b"\0", "count", "too long"),
        (b"\x70" + b"\xff" * 9 + b"\2", "count", "too long"),
        (b"\0", "", "not a field's tag"),
        (b"\xf8\xff\xff\xff\x1f\0", "", "not a field's tag"),
        (b"\xfe\1", "", "not a field's tag"),
        (b"\x0c", "", "group that is not open"),
        (b"\xa3\1\xac\1", "", "group that is not open"),
        (b"\xa3\1", "", "runs past the end"),
        (b"\xa3\1" * 101 + b"\xa4\1" * 101, "", "nested more than 100"),
        (nested(101), "parent", "nested more than 100"),
        (field(5, field(3, 1)), "named", "more than a key and a value"),
        (field(9, field(1, 253_402_300_800)), "sent", "calendar"),
        (field(9, field(2, -1)), "sent", "calendar"),
        (field(9, field(2, 10**9)), "sent", "calendar"),
        (field(11, field(1, 1900) + field(2, 2) + field(3, 29)), "day", "calendar"),
        (field(11, b""), "day", "calendar"),
        (field(12, field(1, 24)), "clock", "clock"),
        (field(13, field(1, b"\1") + field(3, 3)), "price", "decimal"),
        (field(13, field(1, b"\1") + field(3, -(2**31))), "price", "decimal"),
        (field(13, field(1, b"\1") + field(3, -7)), "price", "more digits"),
    ]
    batch = decoded(ORDER, [*(body for body, _, _ in cases), nested(90), b""])
    assert batch.rows.tolist() == [len(cases), len(cases) + 1]
    for at, (_, path, words) in enumerate(cases):
        [violation] = batch.violations[at]
        assert violation[:2] == ("decode", path) and words in violation.message, at
        assert "secr" not in violation.message


def test_proto2_has_required_fields_closed_enums_defaults_and_unchecked_text():
    kinds = field(3, field(1, 1) + field(2, 9)) + field(3, field(1, -2) + field(2, 1))
    merged = field(5, b"", 3) + field(5, field(1, 4), 3)
    bodies = [b"", ID + field(5, b"", 3), ID + field(2, 1) + field(2, 9) + kinds + merged]
    batch = decoded(OLD, [*bodies, ID + field(4, b"a\xff"), ID + field(4, b"a\xfe")])
    assert {at: each[0].field for at, each in batch.violations.items()} == {0: "id", 1: "part.size"}
    first, second, _ = batch.frame.to_dicts()
    assert (first["kind"], first["kinds"]) == ("ONE", [{"key": "-2", "value": "ONE"}])
    assert (first["part"], first["limit"], second["text"]) == ({"size": 4}, 7, "a\ufffd")
    assert batch.unknown == {2: ("#2", "kinds.#2")}
    assert len(set(batch.fingerprints())) == 3


def test_text_in_a_map_is_always_checked_as_java_checks_it():
    schema = proto("message A { map<string, string> m = 1; }", "proto2")
    batch = decoded(schema, [field(1, field(number, b"\xff")) for number in (1, 2)])
    assert [each[0].field for each in batch.violations.values()] == ["m{key}", "m{}"]


def test_an_extension_is_an_unknown_field_and_must_be_valid():
    schema = proto("message A { extensions 5 to 9; } extend A { optional A more = 5; }", "proto2")
    batch = decoded(schema, [field(5, b""), field(5, b"\xff"), field(6, b"\xff")])
    assert list(batch.violations) == [1] and batch.unknown[0] == ("#5",)


def test_an_extension_must_be_valid_also_where_it_is_replaced_or_the_writer_declares_it():
    text = "message A { oneof one { A a = 1; int32 n = 2; } %s }"
    reader = proto(text % "extensions 5 to 9;" + "extend A { optional A more = 5; }", "proto2")
    bodies = [field(5, b"\xff"), field(1, field(5, b"\xff")) + field(2, 1), field(2, 1)]
    for writer in reader, proto(text % "optional bytes more = 5;", "proto2"):
        assert list(decoded(reader, bodies, writer).violations) == [0, 1]


def test_unknown_fields_and_numbers_are_valid_and_are_named():
    batch = decoded(ORDER, [field(8, -5), field(1, 7), field(4, field(9, b"x")) + field(20, 1), b""])
    assert not batch.violations and batch.frame["status"].to_list() == ["-5", "NEW", "NEW", "NEW"]
    assert batch.unknown == {1: ("#1",), 2: ("#20", "lines[].#9")}


def test_a_fingerprint_counts_unknown_fields_and_nanoseconds_but_not_order_or_packing():
    a, b, extra = field(1, b"a"), field(1, b"b"), field(9, 1)
    classes = [
        [b"", field(1, b""), field(2, b""), field(8, 0)],
        [field(2, 1) + a + field(2, 2), a + field(2, b"\1\2")],
        [field(20, 1) + field(21, b"x") + field(20, 2), field(21, b"x") + field(20, 1) + field(20, 2)],
        [field(20, 2) + field(21, b"x") + field(20, 1)],
        [field(20, 1), b"\xa0\1\x81\0"],
        [field(20, 1) * 2],
        [field(20, b"\1")],
        [field(4, extra) + field(4, b"")],
        [field(4, b"") + field(4, extra)],
        [field(5, a + field(2, extra)) + field(5, b), field(5, b) + field(5, field(2, extra) + a)],
        [field(5, b + field(2, extra)) + field(5, a)],
        [field(6, b"c"), field(7, extra) + field(6, b"c")],
        [field(9, field(2, 1000))],
        [field(9, field(2, 1001))],
    ]
    found = iter(decoded(ORDER, [body for equal in classes for body in equal]).fingerprints().tolist())
    digests = [{next(found) for _ in equal} for equal in classes]
    assert all(len(each) == 1 for each in digests) and len(set().union(*digests)) == len(classes)


def test_an_ignored_field_takes_its_nanoseconds_and_unknown_fields_with_it():
    bodies = [field(9, field(2, n)) + field(3, field(9, n)) + field(10, field(20, n)) for n in (1, 2)]
    batch, paths = decoded(ORDER, bodies), {"sent", "line", "parent"}
    assert len(set(batch.fingerprints(paths))) == 1
    assert all(len(set(batch.fingerprints(paths - {path}))) == 2 for path in paths)


def test_stored_fingerprints_of_unknown_fields_stay_the_same():
    body = field(4, field(9, b"0123456789")) + field(20, field(1, 2), 3) + field(9, field(2, 1))
    assert decoded(ORDER, [body]).fingerprints().tolist() == [967801905781132734]


def test_a_writers_fields_match_by_number_and_its_own_count_as_they_will_after_an_upgrade():
    reader = proto("message A { string id = 1; int32 size = 2; B b = 3; } message B { A a = 1; }")
    newer = "message A { string %s = 1; int32 size = 2; B b = 3; %s }"
    newer += "message B { A a = 1; repeated int32 n = 2; }"
    writer, upgraded = (proto(newer % (name, "map<string, A> more = 4;")) for name in ("renamed", "id"))
    bodies = [SKU, SKU + field(3, field(2, 1) + field(2, 2)), SKU + field(3, field(2, b"\1\2"))]
    bodies.append(field(4, SKU + field(2, SKU)) + field(9, 1))
    batch = decoded(reader, bodies, writer)
    assert batch.frame["id"].to_list() == ["s", "s", "s", ""]
    assert batch.unknown == {1: ("b.n",), 2: ("b.n",), 3: ("#9", "more")}
    assert batch.fingerprints().tolist() == decoded(upgraded, bodies).fingerprints().tolist()
    assert len(set(batch.fingerprints())) == 3
    moved = proto("message A { string id = 7; }")
    assert decoded(reader, [field(7, b"x")], moved).unknown == {0: ("#7",)}


def test_a_writer_that_a_consumer_would_misread_is_wrong():
    def judged(written, read, body):
        reader, writer = (proto(f"message A {{ {kind} f = 1; }} message B {{}}") for kind in (read, written))
        return [one[:2] for each in decoded(reader, [body], writer).violations.values() for one in each]

    wrong, time_type = [("wrong_schema", "f")], "google.protobuf.Timestamp"
    for written, read in (
        ("sint32", "int32"),
        ("repeated int32", "int32"),
        ("google.protobuf.Duration", time_type),
    ):
        assert judged(written, read, b"") == wrong
    assert judged("int64", "int32", field(1, -(2**31))) == judged("string", "repeated bytes", SKU) == []
    assert judged("int64", "int32", field(1, 2**31)) == judged("int32", "uint64", field(1, -1)) == wrong
    assert judged("bytes", "string", field(1, b"\xff")) == [("decode", "f")]
    assert decoded(ORDER, [ID], OLD).violations[0][0][:2] == ("wrong_schema", "")


@pytest.mark.slow
def test_many_empty_messages_of_a_wide_type_are_refused_and_many_small_ones_are_not():
    fields = " ".join(f"int32 f{number} = {number};" for number in range(1, 1001))
    schema = proto(
        "message A { repeated W all = 1; map<int32, W> by = 2; repeated int32 n = 3; }"
        f"message W {{ {fields} }}"
    )
    large = [field(3, bytes(300_000)), field(9, 1) * 5000, field(1, b"") * 50]
    batch = decoded(schema, [field(1, b"") * 50_000, field(2, b"") * 50_000, *large])
    assert ["too large" in each[0].message for each in batch.violations.values()] == [True, True]
    assert batch.columns(["n"])["n"].list.len().to_list() == [300_000, 0, 0]


def test_a_long_name_in_a_long_list_is_refused():
    schema = proto(f"message A {{ repeated K k = 1; }} enum K {{ {'X' * 900} = 0; }}")
    assert list(decoded(schema, [field(1, bytes(100)), field(1, bytes(100_000))]).violations) == [1]


def test_the_deepest_record_can_be_read_one_by_one():
    body = (
        field(5, b"") * 2 + field(8, 9) + nested(98)
    )  # A key that comes twice has no columns in the kernel.
    assert decoded(ORDER, [body]).frame["status"].to_list() == ["9"]
    assert ORDER.codec().write(ORDER.codec().read(nested(98))) == nested(98)


FILE = proto("""
message First { string a = 1; }
message Outer { map<string, string> m = 1; message Inner { string b = 1; } }
message Event { oneof kind { First first = 1; Outer.Inner inner = 300; } }
""")
FIRST, OUTER, INNER, EVENT, FIRST_MEMBER, INNER_MEMBER = PROTOBUF.records(FILE)


def rules(reader, values, headers=None, **options):
    batch = Decoder(reader, 1, lambda _: FILE, **options).decode(values, headers or [None] * len(values))
    return [batch.violations[at][0].rule if at in batch.violations else "" for at in range(len(values))]


def test_message_indexes_follow_the_id_in_the_value_or_in_the_header():
    def stock(indexes):
        return SchemaId("PROTOBUF", 1, message_indexes=indexes).id_to_bytes()

    assert rules(FIRST, [stock([0]) + SKU, frame(1, b"\2\0") + SKU, stock([1]), stock([0])]) == [
        "",
        "",
        "wrong_schema",
        "",
    ]
    assert rules(INNER, [stock([1, 1]) + SKU, stock([0]) + SKU]) == ["", "wrong_schema"]
    bad = [frame(1, rest) for rest in (b"", b"\1", b"\2", b"\2\1", b"\x80", b"\xfe\xff\xff\xff\x0f\2", SKU)]
    assert set(rules(FIRST, [*bad, stock([3]), stock([1, 0]), stock([1, 1, 0])])) == {"framing"}
    headers = [[(SCHEMA_HEADER, one)] for one in (stock([1, 1]), stock([0]), stock([9]), frame(1, b""))]
    assert rules(INNER, [SKU] * 4, headers) == ["", "wrong_schema", "framing", "wrong_schema"]
    assert rules(INNER, [SKU, b"", b"\0"], unframed=True) == ["", "", "decode"]


def test_the_members_of_a_wrapper_are_record_types():
    first, inner = field(1, SKU), field(300, SKU)
    bodies = [inner, field(7, 1) + inner, first, b"", b"\xff", first + inner, inner + first]
    expected = ["", "", "wrong_schema", "wrong_schema", "decode", "decode", "wrong_schema"]
    assert rules(INNER_MEMBER, [EVENT.prefix(1) + body for body in bodies]) == expected
    assert rules(INNER_MEMBER, bodies, unframed=True) == expected
    assert rules(INNER_MEMBER, [INNER.prefix(1) + SKU]) == ["wrong_schema"]
    assert rules(EVENT, [EVENT.prefix(1) + body for body in bodies[:4]]) == [""] * 4
    codec = INNER_MEMBER.codec()
    assert codec.write({"b": "s"}) == inner and codec.read(inner) == codec.to_python(inner) == {"b": "s"}


def test_a_consumer_gets_a_dict_of_python_values_and_a_record_is_written_as_the_library_writes_it():
    stock = GetMessageClass(ORDER.parsed)(
        id="é" * 200,
        sizes=[-1, 0],
        named={"": {}},
        card="",
        status=1,
        sent={"seconds": -1, "nanos": 5000},
        day={"year": 2024, "month": 2, "day": 29},
        clock={"hours": 23, "seconds": 1},
        price={"value": b"\x85", "scale": 2},
    ).SerializeToString()
    record = (codec := ORDER.codec()).to_python(stock)
    assert record["sent"] == datetime(1969, 12, 31, 23, 59, 59, 5, UTC)
    assert (record["day"], record["clock"], record["price"]) == (
        date(2024, 2, 29),
        time(23, 0, 1),
        Decimal("-1.23"),
    )
    assert (record["status"], record["card"], record["gift"], record["count"]) == ("PAID", "", None, 0)
    assert codec.write(codec.read(stock)) == stock


def test_every_date_is_read_and_written_as_the_calendar_has_it():
    schema, epoch = proto("message A { repeated google.type.Date days = 1; }"), date(1970, 1, 1).toordinal()
    days = [date.fromordinal(n) for n in (*range(1, date.max.toordinal(), 997), *range(730_100, 731_700))]
    body = b"".join(field(1, field(1, one.year) + field(2, one.month) + field(3, one.day)) for one in days)
    record = {"days": [one.toordinal() - epoch for one in days]}
    assert schema.codec().read(body) == record and schema.codec().write(record) == body


def test_a_row_that_protobuf_cannot_hold_is_never_written_as_another():
    codec = ORDER.codec()
    blank = codec.read(b"")
    bad = [{"card": "c", "gift": {"sku": "", "quantity": 0}}, {"count": -1}, {"status": "LOST"}]
    written = codec.write_columns(b"", build(ORDER.root, [*(blank | one for one in bad), blank]))
    assert [parsed(ORDER, one) is None for one in written] == [True, True, True, False]
    assert [one.path for one in codec.faults(written, np.arange(4)).values()] == ["gift", "count", "status"]
    with pytest.raises(FieldError, match="another member of its oneof"):
        codec.write(blank | bad[0])


def test_redacted_items_are_written_as_empty_text():
    mask = Mask(ORDER, {"sizes[]", "id"}, {"sizes[]"}), Mask(ORDER, {"lines[].sku", "id"}, ())
    [part] = decoded(ORDER, [SKU + field(2, 5) + field(4, SKU + QUANTITY) + field(8, 9)]).parts
    for one, sizes, sku in zip(mask, ([""], [5]), ("s", None), strict=True):
        column = one.masked(part.records, lambda texts: pa.nulls(len(texts), pa.large_string()))
        [written] = one.schema.codec().write_columns(b"", column)
        record = one.schema.codec().to_python(written)
        assert (record["id"], record["sizes"], record["status"]) == (None, sizes, "9")
        assert record["lines"] == [{"sku": sku, "quantity": 3}]


def test_a_pair_holds_both_records_unchanged():
    left, right = field(1, b"x" * 200) + field(20, 1), b""
    [written] = PROTOBUF.write_pairs(b"P", [(left, right, 1.5)])
    assert written == b"P" + field(1, left) + field(2, right) + field(3, struct.pack("<d", 1.5), 1)
    assert parsed(PROTOBUF.pair_schema("near", ORDER, FIRST), written[1:]).distance_m == 1.5


def test_a_date_that_lacks_a_part_is_valid_and_counts_as_an_unknown_field():
    def day(*parts):
        return b"".join(field(at, part) for at, part in enumerate(parts, 1))

    schema = proto("message A { google.type.Date one = 1; repeated google.type.Date all = 2; A a = 3; }")
    good, bad = [(0, 2, 29), (2030, 0, 0), (2030, 3, 0)], [(0, 2, 30), (0, 3, 0), (2030, 0, 1), (2030, 13, 0)]
    whole, partial = field(2, day(2030, 1, 2)), field(2, day(0, 1, 2))
    batch = decoded(schema, [partial + whole + partial, *(field(1, day(*one)) for one in good + bad)])
    assert list(batch.violations) == [4, 5, 6, 7] and len(set(batch.fingerprints())) == 4
    assert batch.frame.select("one", "all").rows() == [(None, [date(2030, 1, 2)]), *[(None, [])] * 3]
    assert list(batch.unknown.values()) == [("all[].#partial",), *[("one.#partial",)] * 3]
    assert len(set(batch.fingerprints({"one"}))) == 2
    inner = field(1, day(0, 2, 29)) + partial
    assert schema.codec().to_python(inner)["one"] == {"year": 0, "month": 2, "day": 29}
    repaired = PROTOBUF.repaired(schema, field(3, inner), field(3, whole), ["a"])
    assert parsed(schema, repaired) == parsed(schema, field(3, whole + inner))
    assert parsed(schema, PROTOBUF.repaired(schema, inner, b"", ["one"])) == parsed(schema, partial)
