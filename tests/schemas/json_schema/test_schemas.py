"""Reading a JSON Schema: its references, its limits, its types, and the schemas that are made from it."""

import json
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from headrace.core.errors import InvalidFiles
from headrace.pipelines.gate.batch import stored_records
from headrace.schemas.format import NotARecord
from headrace.schemas.json_schema import shapes
from headrace.schemas.json_schema.format import JSON_SCHEMA
from headrace.schemas.masks import Mask
from tests.schemas import wire as avro
from tests.schemas.json_schema.wire import (
    A_TREE,
    EVERY_VALUE,
    EVERYTHING,
    INTEGER,
    MOMENT,
    NULL,
    NUMBER,
    STRING,
    TREE,
    array,
    decode,
    parse,
    record,
    ref,
    text,
)

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
TAGGED = {"confluent:tags": ["PII"]}
CARD, BANK = (record(["kind", key], kind={"const": key}, **{key: STRING}) for key in ("card", "iban"))


def types_of(schema):
    return {node.path: str(node) for node in reversed(list(schema.root.walk())) if node.path}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"type": ["string", "null"]}, {"x": "null or string"}),
        ({"oneOf": [NULL, INTEGER | {"connect.type": "int32"}]}, {"x": "null or long"}),
        ({"anyOf": [MOMENT, NULL]}, {"x": "null or timestamp-micros"}),
        ({"type": ["integer", "number"]}, {"x": "double"}),
        ({"allOf": [NUMBER, INTEGER]}, {"x": "long"}),
        ({"enum": [1, 2]}, {"x": "long"}),
        ({"oneOf": [{"const": "a"}, {"const": "b"}]}, {"x": "enum"}),
        ({"anyOf": [{"const": "a"}, STRING]}, {"x": "string"}),
        ({"anyOf": [MOMENT, STRING | {"format": "date"}]}, {"x": "string"}),
        (INTEGER | {"maximum": 2**64 - 1}, {"x": "decimal(38, 0)"}),
        ({"type": ["string", "integer"]}, {"x": "long or string", "x.long": "long", "x.string": "string"}),
        (True, {"x": "null or any JSON value"}),
        ({"type": "object"}, {"x": "map", "x{}": "null or any JSON value"}),
        ({"type": "object", "patternProperties": {"a": NUMBER}}, {"x": "map", "x{}": "double"}),
        ({"prefixItems": [NUMBER, NUMBER]}, {"x": "array", "x[]": "double"}),
        ({"items": [NUMBER, NUMBER], "additionalItems": False}, {"x": "array", "x[]": "double"}),
        (
            array({"$ref": "#/properties/x"}),
            {"x": "array", "x[]": "array", "x[][]": "null or any JSON value"},
        ),
        ({"properties": {"a": STRING}}, {"x": "record", "x.a": "null or string"}),
        ({"allOf": [record(a=STRING), {"required": ["a"]}]}, {"x": "record", "x.a": "string"}),
        (
            {"oneOf": [CARD, BANK]},
            {"x": "record", "x.kind": "enum", "x.card": "null or string", "x.iban": "null or string"},
        ),
        (
            record(a=STRING)
            | {"if": {"required": ["a"]}, "then": record(["b"], a={"const": "z"}, b=INTEGER)},
            {"x": "record", "x.a": "null or string", "x.b": "null or long"},
        ),
    ],
)
def test_a_property_has_the_column_that_its_schema_means(given, expected):
    assert types_of(parse(record(["x"], x=given))) == expected


def test_a_name_that_would_read_as_a_path_gets_underscores_and_takes_no_other_name():
    keys = ["@timestamp", "a b", "$type", "user.name", "user_name", "", "*", "^a$", "#arrived", 'a[0]"']
    names = ["@timestamp", "a b", "$type", "user_name_", "user_name", "_", "__", "_a$", "_arrived", "a_0__"]
    decoded = decode(record(**dict.fromkeys(keys, STRING)), {key: key for key in keys})
    assert decoded.frame.to_dicts() == [dict(zip(names, keys, strict=True))]


def test_a_schema_that_pydantic_writes_reads_what_pydantic_writes():
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        lives: int = 9

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]

    class Owner(pydantic.BaseModel):
        pet: Cat | Dog = pydantic.Field(discriminator="kind")
        place: tuple[float, float] | None = None

    decoded = decode(
        Owner.model_json_schema(),
        Owner(pet=Cat(kind="cat"), place=(1, 2)).model_dump_json().encode(),
        {"pet": {"kind": "cat"}},
    )
    assert decoded.frame.to_dicts() == [
        {"pet": {"kind": "cat", "lives": 9}, "place": [1.0, 2.0]},
        {"pet": {"kind": "cat", "lives": None}, "place": None},  # A consumer sees no default either.
    ]


@pytest.mark.parametrize(
    ("more", "name"),
    [({"title": "A b"}, "A b"), ({"$id": "https://example.com/order.schema.json"}, "order"), ({}, "Record")],
)
def test_a_record_is_named_by_its_title_or_its_id(more, name):
    assert parse(record() | more).name == name


@pytest.mark.parametrize("own_id", [{}, {"$id": "https://example.com/v1/order.json"}])
def test_files_are_bundled_into_a_text_that_a_stock_validator_needs_nothing_else_for(own_id):
    files = {
        "schemas/common/money.json": {"definitions": {"amount": {"$ref": "../a%20number.json"}}},
        "schemas/a number.json": NUMBER | {"minimum": 0},
        "schemas/elsewhere.json": STRING | {"$id": "https://example.org/name"},
    }
    order = record(
        total={"$ref": "common/money.json#/definitions/amount"}, name={"$ref": "https://example.org/name"}
    )
    texts = {path: json.dumps(one) for path, one in files.items()} | {"schemas/other.avsc": "{"}

    schema = JSON_SCHEMA.parse_file("schemas/order.json", json.dumps(order | own_id), texts)

    assert sorted(schema.imports) == sorted(files) and not schema.references
    assert JSON_SCHEMA.parse(schema.text) == schema
    assert types_of(schema) == {"total": "null or double", "name": "null or string"}
    stock = jsonschema.Draft202012Validator(json.loads(schema.text))
    assert [stock.is_valid({"total": total, "name": ""}) for total in (1, -1)] == [True, False]


@pytest.mark.parametrize("name", ["customer.json", "Customer", "shop/customer.json", "https://example.com/c"])
def test_a_registrys_reference_is_found_by_its_name(name):
    schema = parse(record(["who"], who={"$ref": name}), **{name: record(["age"], age=INTEGER)})
    assert types_of(schema) == {"who": "record", "who.age": "long"}


def doubling(keyword, count, wrap=lambda one: one):
    steps = {f"d{at}": {keyword: [wrap(ref(f"d{at + 1}"))] * 2} for at in range(count)}
    return record(x=ref("d0")) | {"$defs": steps | {f"d{count}": STRING}}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (record(x={"$ref": "http://127.0.0.1:9/x.json"}), "nothing is fetched"),
        (record(x={"$ref": f"file://{__file__}"}), "nothing is fetched"),
        (record(x=ref("missing")), "missing"),
        ({"$ref": "#"}, "circle"),
        ({"$dynamicAnchor": "a", "$dynamicRef": "#a"}, "circle"),
        ({"not": ref("a"), "$defs": {"a": {"anyOf": [ref("b")]}, "b": ref("a")}}, "circle"),
        (doubling("allOf", 40), "subschemas to one value"),
        (record(x={"type": "text"}), "#/properties/x/type"),
        (record(x={"pattern": "((a{1000}){1000}){1000}"}), "not valid"),
        (record(**{f"k{at}": {"pattern": f"(a{{500}}){{100}}{at}"} for at in range(999)}), "not valid"),
        (record(x={"maximum": float("nan")}), "not JSON"),
        (record(x={"const": "\ud800"}), "not JSON"),
        (json.loads('{"not":' * 101 + "{}" + "}" * 101), "100 levels"),
        ([], "not a JSON object"),
    ],
)
def test_a_schema_that_cannot_be_used_is_refused_with_the_cause(given, cause):
    with pytest.raises(ValueError, match=cause):
        parse(given)


def test_an_invalid_keyword_is_found_on_its_line_and_a_schema_of_no_object_is_no_record():
    written = json.dumps(record(a=STRING, b={"minimum": "1"}), indent=1)
    with pytest.raises(InvalidFiles) as raised:
        JSON_SCHEMA.parse_file("a.json", written)
    assert "minimum" in written.splitlines()[raised.value.findings[0].line - 1]
    with pytest.raises(NotARecord):
        parse(STRING)


@pytest.mark.parametrize("more", [{}, {"$schema": "http://127.0.0.1:9/meta"}])
def test_a_schema_with_no_known_draft_takes_the_latest_that_it_is_valid_under(more):
    decoded = decode(record(x={"minimum": 1, "exclusiveMinimum": True}) | more, {"x": 1}, {"x": 2})
    assert list(decoded.violations) == [0]


def test_a_schema_too_large_to_write_out_loads_and_holds_deep_values_as_text_with_their_tags(monkeypatch):
    monkeypatch.setattr(shapes, "_MOST_TYPES", 300)
    steps = {f"d{at}": record(**dict.fromkeys("abcdefghijklmn", ref(f"d{at + 1}"))) for at in range(30)}
    schema = parse(ref("d0") | {"$defs": steps | {"d30": STRING | TAGGED}})
    texts = {path for path, name in types_of(schema).items() if "any JSON value" in name}
    assert texts and JSON_SCHEMA.annotated_paths(schema, lambda given: "confluent:tags" in given) == texts


def test_tags_are_found_beside_a_reference_behind_one_and_in_a_nullable_branch():
    given = record(
        a=ref("plain") | TAGGED,
        b=ref("tagged"),
        c={"oneOf": [NULL, STRING | TAGGED]},
        d=array(ref("tagged")),
        e=ref("plain"),
    )
    schema = parse(given | {"$schema": DRAFT_7, "$defs": {"plain": STRING, "tagged": STRING | TAGGED}})
    assert JSON_SCHEMA.annotated_paths(schema, lambda given: "confluent:tags" in given) == {
        "a",
        "b",
        "c",
        "d[]",
    }


@pytest.mark.parametrize("given", [EVERYTHING, TREE], ids=["everything", "recursive"])
def test_a_declared_schema_has_the_types_that_it_was_made_from(given):
    schema = parse(given)
    assert JSON_SCHEMA.declare(schema.root).outline == schema.outline


def test_several_types_of_another_format_are_declared_as_a_union():
    roots = [avro.parse(avro.record(name, at=avro.MILLIS, total=avro.decimal(9, 2))).root for name in "AB"]
    members = JSON_SCHEMA.records(JSON_SCHEMA.declare(*roots))
    assert [(one.name, one.in_union) for one in members] == [("A", True), ("B", True)]
    assert types_of(members[1]) == {"at": "timestamp-micros", "total": "decimal(9, 2)"}


@pytest.mark.parametrize(
    ("given", "value", "personal", "changes"),
    [
        (EVERYTHING, EVERY_VALUE, {"user_name", "free"}, {"user.name": None, "free": None}),
        (
            record(id=STRING, tree=ref("t"))
            | {"$defs": {"t": TREE | record(["name"], **TREE["properties"] | {"children": array(ref("t"))})}},
            {"id": "a", "tree": A_TREE},
            {"id"},
            {"id": None},
        ),
        (record(x=array({"anyOf": [MOMENT, INTEGER]})), {"x": [1, "2024-03-01T14:30:00Z"]}, (), {}),
    ],
    ids=["everything", "recursive", "a time or a number"],
)
def test_a_masked_record_is_valid_for_a_stock_reader_and_has_no_undeclared_property(
    given, value, personal, changes
):
    decoded = decode(given, value | {"secret": 1})
    mask = Mask(decoded.reader, personal, ())
    [written] = mask.schema.codec().write_columns(
        b"", mask.masked(stored_records(decoded, np.ones(1, bool))[1], None)
    )
    jsonschema.validate(masked := json.loads(written), json.loads(mask.schema.text))
    assert {key: masked.get(key) for key in value} == value | changes and "secret" not in masked


def test_each_side_of_a_pair_keeps_its_own_draft_and_references_though_both_have_one_id():
    same = {"$id": "https://example.com/point"}
    left = parse(same | record(["x"], x=ref("v")) | {"$schema": DRAFT_7, "$defs": {"v": STRING}})
    right = parse(same | record(["x"], x=ref("v")) | {"$defs": {"v": INTEGER}})
    schema = JSON_SCHEMA.pair_schema("near", left, right)
    [pair] = JSON_SCHEMA.write_pairs(b"", [(text({"x": "a"}), text({"x": 1}), 2.5)])
    jsonschema.validate(json.loads(pair), json.loads(schema.text))
    assert schema.codec().read(pair) == {"left": {"x": "a"}, "right": {"x": 1}, "distance_m": 2.5}
