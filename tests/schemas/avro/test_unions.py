"""Schemas whose top level is a union, and schema files that name the types of other files."""

import json

import pytest

from headrace.core.errors import InvalidFiles
from headrace.schemas.avro.format import AVRO
from headrace.schemas.decoder import Decoder
from headrace.schemas.envelope import SCHEMA_HEADER, frame
from tests.schemas.wire import JSON, record, write

PLACED = record("shop.Placed", id="string", by=record("shop.Person", age="int"))
PAID = record("shop.Paid", id="string", by="shop.Person")
UNION = ["null", PLACED, *(record(f"Other{n}", n="int") for n in range(70)), PAID, "shop.Person"]
SCHEMA = AVRO.parse(json.dumps(UNION))
MEMBERS = {one.name: one for one in AVRO.records(SCHEMA)}
VALUE = {"id": "a", "by": {"age": 3}}


def decode(reader, values, headers=None, **options):
    return Decoder(reader, 1, lambda _: SCHEMA, **options).decode(values, [headers] * len(values))


@pytest.mark.parametrize("name", ["shop.Placed", "shop.Paid"])
def test_a_member_is_read_and_written_with_its_tag(name):
    member, data = MEMBERS[name], write(UNION, (name, VALUE))
    framed, named = decode(member, [frame(1, data)]), decode(member, [data], [(SCHEMA_HEADER, frame(1, b""))])
    for decoded in framed, named, decode(member, [data], unframed=True):
        assert decoded.frame.to_dicts() == [VALUE]
    assert member.codec().write(VALUE) == data
    assert member.codec().write_columns(b"", framed.parts[0].records) == [data]
    assert decode(member, [json.dumps(VALUE).encode()], JSON).encoded == {0: frame(1, data)}


def test_a_branch_that_is_no_record_or_no_branch_does_not_decode():
    values = [frame(1, data) for data in (b"", b"\0", b"\1", b"\x90", b"\xfe\x7f", b"\x82\0\2a\6")]
    found = decode(MEMBERS["shop.Placed"], values).violations
    assert [one.rule for at in range(len(values)) for one in found[at]] == ["decode"] * len(values)


def test_a_type_that_is_defined_inside_another_branch_is_a_member_too():
    assert MEMBERS["shop.Person"].paths == {"age"}
    assert MEMBERS["shop.Paid"].paths == MEMBERS["shop.Placed"].paths


def test_a_file_finds_the_types_that_it_names_in_other_files():
    files = {
        "schemas/old/paid.avsc": json.dumps(record("shop.Paid", n="int")),
        "schemas/paid.avsc": json.dumps(PAID),
        "schemas/common/person.avsc": json.dumps(record("shop.Person", age="int")),
        "schemas/broken.avsc": "{",
    }
    [paid] = AVRO.records(AVRO.parse_file("schemas/all.avsc", '["shop.Paid"]', files))
    assert paid.paths == {"id", "by", "by.age"}
    assert paid.imports == ("schemas/paid.avsc", "schemas/common/person.avsc")
    with pytest.raises(InvalidFiles, match=r"both schemas/old/paid\.avsc and schemas/paid\.avsc"):
        AVRO.parse_file("schemas/new/all.avsc", '["shop.Paid"]', files)
    with pytest.raises(InvalidFiles, match=r"not complete: shop\.Sent"):
        AVRO.parse_file("schemas/all.avsc", '["shop.Sent"]', files)
