import json
import struct
from decimal import Decimal

import pytest
from xxhash import xxh3_64_intdigest

from headrace.schemas.avro.format import AVRO
from headrace.schemas.decoder import Decoder
from headrace.schemas.fingerprints import Fingerprinter
from tests.schemas.wire import (
    MANY,
    MICROS,
    MILLIS,
    UUID,
    array,
    decimal,
    default,
    enum,
    from_avro,
    from_json,
    long,
    mapping,
    record,
    sized,
)

AN_ID = "123e4567-e89b-12d3-a456-426614174000"


def digest(reader, value, writer=None, ignore=()):
    alone, among = (from_avro(reader, [value] * n, writer).fingerprints(ignore).tolist() for n in (1, MANY))
    assert among == alone * MANY
    return alone[0]


def test_the_canonical_form_and_its_digest_are_pinned():
    schema = record(
        text="string", n="int", real="float", yes="boolean", raw="bytes", total=decimal(4, 2), at=MILLIS,
        none=["null", "int"], usual=default("int", 3), items=array(["null", "long"]), tags=mapping("int"),
        either=["int", enum("A")],
    )  # fmt: skip
    value = {"text": "é", "n": -2, "real": 0.5, "yes": True, "raw": b"\0", "total": Decimal("1.25"), "at": 9}
    value |= {"none": None, "usual": 3, "items": [1, None], "tags": {"b": 1, "aa": 2}, "either": "A"}
    one, two, nine = (b"I" + struct.pack("<q", number) for number in (1, 2, 9))
    form = (
        b"{at=" + nine + b"either=UKind=S\1\0\0\0Aitems=[" + one + b"N]n=I\xfe" + b"\xff" * 7
        + b"raw=Y\1\0\0\0\0real=F\0\0\0\0\0\0\xe0\x3ftags=<S\2\0\0\0aa" + two + b"S\1\0\0\0b" + one
        + b">text=S\2\0\0\0\xc3\xa9total=D\x7d" + bytes(15) + b"\2yes=B\1}"
    )  # fmt: skip
    assert digest(schema, value) == xxh3_64_intdigest(form) == 4052198502775479756


@pytest.mark.parametrize(
    ("avro_type", "one", "other"),
    [
        ("long", long(1), b"\x82\x80\x80\x00"),
        (
            array("int"),
            long(2) + long(1) + long(2) + b"\0",
            long(1) + long(1) + long(-1) + sized(long(2)) + b"\0",
        ),
        (mapping("int"), {"v": {"a": 1, "b": 2}}, {"v": {"b": 2, "a": 1}}),
        (decimal(4, 2), sized(b"\xff"), sized(b"\xff" * 20)),
        ("double", {"v": 0.0}, {"v": -0.0}),
        ("double", struct.pack("<Q", 0x7FF8 << 48), struct.pack("<Q", 0xFFF0 << 48 | 1)),
        (UUID, {"v": AN_ID}, {"v": AN_ID.upper()}),
        (["int", "long"], long(0) + long(5), long(1) + long(5)),
    ],
)
def test_two_spellings_of_a_value_have_one_digest(avro_type, one, other):
    assert digest(record(v=avro_type), one) == digest(record(v=avro_type), other)


def test_json_and_avro_have_one_digest():
    schema = record(at=MILLIS, total=decimal(4, 2), rate="float")
    [from_text] = from_json(
        schema, [{"rate": 0.1, "total": "1.5", "at": "1970-01-01T00:00:01Z"}]
    ).fingerprints()
    assert from_text == digest(schema, {"at": 1000, "total": Decimal("1.50"), "rate": 0.1})


def test_the_writers_units_and_field_order_do_not_count():
    reader, writer = record(n="long", at=MILLIS), record(at=MICROS, n="int")
    assert digest(reader, {"n": 1, "at": 5}) == digest(reader, {"n": 1, "at": 5000}, writer)


def test_stored_digests_outlive_a_new_reader():
    old = record(n="int", items=array(record("Item", sku="string")))
    item = record("Item", size=default("int", 1), sku=["null", "string"])
    new = record(items=array(item), note=default(["null", "string"], None), n="int")
    before = {"n": 1, "items": [{"sku": "a"}]}
    after = {"n": 1, "items": [{"sku": "a", "size": 2}], "note": "x"}

    assert digest(old, before) == digest(new, before, old) == digest(new, before) == digest(old, before, new)
    assert digest(old, after, new) == digest(new, after) != digest(new, before)


def test_a_record_at_its_default_is_left_out_even_if_the_writer_has_more_fields():
    reader = record(place=default(record("Place", n="int"), {"n": 1}))
    writer = record(place=record("Place", n="int", more=default("int", 2)))
    assert digest(reader, {"place": {"n": 1, "more": 2}}, writer) == xxh3_64_intdigest(b"{}")


def test_different_values_have_different_digests():
    text = ["null", "string"]
    schema = record(
        a=text,
        b=text,
        c=default(["string", "null"], "x"),
        lists=["null", array(array(text))],
        tags=["null", mapping(text)],
        inner=["null", record("Inner", a=text)],
        u=["null", "string", "bytes", enum("A")],
    )
    changes = [
        {},
        {"a": ""},
        {"b": ""},
        {"a": "ab"},
        {"a": "a", "b": "b"},
        {"a": "N"},
        {"c": None},
        {"c": ""},
    ]
    changes += [
        {"lists": v}
        for v in ([], [[]], [[], []], [[None]], [[""]], [["a", "b"]], [["a"], ["b"]], [["b", "a"]])
    ]
    changes += [{"tags": v} for v in ({}, {"": None}, {"": ""}, {"a": "b"}, {"ab": ""}, {"b": "a"})]
    changes += [{"inner": {"a": None}}, {"inner": {"a": ""}}, {"u": "A"}, {"u": b"A"}, {"u": ("Kind", "A")}]
    blank = dict.fromkeys(["a", "b", "lists", "tags", "inner", "u"])

    assert len({digest(schema, blank | change) for change in changes}) == len(changes)


def test_a_field_that_the_reader_lacks_counts_deep_in_a_recursive_type():
    reader, writer = record("Node", next=["null", "Node"]), record("Node", n="int", next=["null", "Node"])
    one, other = ({"n": 0, "next": {"n": n, "next": None}} for n in (1, 2))
    assert digest(reader, one, writer) != digest(reader, other, writer)


def test_ignored_paths_do_not_count_and_their_neighbours_do():
    schema = record(at="int", meta=record("Meta", at="int", by="int"), items=array(record("Item", at="int")))

    def of(at=0, meta_at=0, by=0, item_at=0):
        value = {"at": at, "meta": {"at": meta_at, "by": by}, "items": [{"at": item_at}]}
        return digest(schema, value, ignore=["meta.at", "items[].at"])

    assert of() == of(meta_at=1, item_at=1)
    assert len({of(), of(at=1), of(by=1)}) == 3


def test_an_unknown_key_within_a_recursive_type_is_not_in_the_output_fingerprint():
    kids = {"name": "kids", "type": {"type": "array", "items": "Tree"}}
    tree = AVRO.parse(json.dumps({"type": "record", "name": "Tree", "fields": [kids]}))
    values = [json.dumps({"kids": [{"kids": [{"kids": [], **more}]}]}).encode() for more in ({}, {"x": 1})]
    decoded = Decoder(tree, 1, lambda _: tree, always_json=True).decode(values, [None, None])
    assert len(set(decoded.fingerprints().tolist())) == 1
    assert list(decoded.kept) == [1]
    assert len({one for _, _, prints in Fingerprinter(decoded, ()).own() for one in prints}) == 2
    assert decoded.frame.row(0) == decoded.frame.row(1)
