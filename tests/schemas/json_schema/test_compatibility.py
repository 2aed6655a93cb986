import json
import random

import jsonschema_rs
import pytest

from headrace.schemas.json_schema.compatibility import incompatibilities
from headrace.schemas.json_schema.compatibility_parts import root_part

TEXT, WHOLE, NUMBER, NULL = ({"type": one} for one in ("string", "integer", "number", "null"))
MODERN = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
FITS, TOLERATED, REFUSED = "fits", "tolerated", "refused"


def record(rest=True, required=(), **properties):
    return {"type": "object", "properties": properties, "additionalProperties": rest} | (
        {"required": list(required)} if required else {}
    )


def found(writer, reader):
    return incompatibilities(root_part(json.dumps(reader)), root_part(json.dumps(writer)))


def verdict(writer, reader):
    differences = found(writer, reader)
    return FITS if not differences else TOLERATED if all(one.tolerated for one in differences) else REFUSED


def tree(leaf):
    node = {"oneOf": [leaf, {"type": "array", "items": {"$ref": "#/definitions/node"}}]}
    return record(root={"$ref": "#/definitions/node"}, again={"$ref": "#"}) | {"definitions": {"node": node}}


@pytest.mark.parametrize(
    ("old", "new", "backward", "forward"),
    [
        (record(a=TEXT), record(a=TEXT, b=TEXT), REFUSED, FITS),
        (record(a=TEXT), record(a=TEXT, b={}), FITS, FITS),
        (record(False, a=TEXT), record(False, a=TEXT, b=TEXT), FITS, REFUSED),
        (record(False), record(False, ["b"], b=TEXT), REFUSED, REFUSED),
        (record(False), record(False, ["b"], b=TEXT | {"default": ""}), TOLERATED, REFUSED),
        (record(TEXT), record(TEXT, b=TEXT), FITS, FITS),
        (record(WHOLE), record(WHOLE, b=NUMBER), FITS, REFUSED),
        (
            {"patternProperties": {"^s": TEXT}},
            {"patternProperties": {"^s": TEXT}, "properties": {"s1": WHOLE}},
            REFUSED,
            REFUSED,
        ),
        (
            MODERN | {"unevaluatedProperties": False},
            MODERN | {"unevaluatedProperties": False, "properties": {"b": TEXT}},
            FITS,
            REFUSED,
        ),
        (record(), record(False), REFUSED, FITS),
        (record(a=TEXT), record(True, ["a"], a=TEXT), REFUSED, FITS),
        (record(), record(True, ["a"]), TOLERATED, FITS),
        (WHOLE, NUMBER, FITS, REFUSED),
        (TEXT, {"type": ["null", "string"]}, FITS, REFUSED),
        ({"type": ["null", "string"]}, {"anyOf": [TEXT, NULL]}, FITS, FITS),
        ({"oneOf": [TEXT, NULL]}, {"anyOf": [TEXT, NULL]}, FITS, REFUSED),
        ({"oneOf": [TEXT, NULL]}, {"oneOf": [NULL, WHOLE, TEXT]}, FITS, REFUSED),
        ({"anyOf": [WHOLE, NUMBER]}, {"anyOf": [NUMBER, WHOLE]}, FITS, FITS),
        ({"anyOf": [WHOLE, NUMBER]}, {"anyOf": [NUMBER, TEXT]}, REFUSED, REFUSED),
        (TEXT, TEXT | {"enum": ["a"]}, REFUSED, FITS),
        (TEXT | {"enum": ["a"]}, TEXT | {"enum": ["b", "a"]}, FITS, REFUSED),
        ({"enum": [1, {"a": 1, "b": 2}]}, {"enum": [{"b": 2, "a": 1}, 1.0]}, FITS, FITS),
        ({"const": 1}, {"const": True}, REFUSED, REFUSED),
        (TEXT | {"maxLength": 5}, TEXT | {"maxLength": 4}, REFUSED, FITS),
        (NUMBER | {"minimum": 0}, NUMBER | {"minimum": -1}, FITS, REFUSED),
        (NUMBER | {"multipleOf": 0.3}, NUMBER | {"multipleOf": 0.1}, FITS, REFUSED),
        (TEXT | {"pattern": "a"}, TEXT | {"pattern": "b"}, REFUSED, REFUSED),
        (TEXT, TEXT | {"format": "email"}, TOLERATED, FITS),
        ({"type": ["null", "string"]}, {"type": ["null", "string"], "format": "date"}, TOLERATED, FITS),
        ({"not": WHOLE}, {"not": NUMBER}, REFUSED, FITS),
        ({"if": TEXT, "then": {"minLength": 1}}, {"if": TEXT, "then": {"minLength": 2}}, TOLERATED, FITS),
        ({"type": "array"}, {"type": "array", "items": TEXT}, REFUSED, FITS),
        ({"items": [TEXT]}, {"items": [TEXT, TEXT]}, REFUSED, FITS),
        (
            MODERN | {"prefixItems": [TEXT], "items": False},
            MODERN | {"prefixItems": [TEXT, TEXT], "items": False},
            FITS,
            REFUSED,
        ),
        ({"dependencies": {"a": ["b"]}}, {"dependencies": {"a": ["b", "c"]}}, REFUSED, FITS),
        (TEXT, TEXT | {"title": "T", "description": "D", "default": "x"}, FITS, FITS),
        (
            {"minimum": 1, "exclusiveMinimum": False},
            {"minimum": 1, "exclusiveMinimum": True},
            TOLERATED,
            FITS,
        ),
        (
            {"oneOf": [{"const": n} for n in range(300)]},
            {"oneOf": [{"const": n} for n in range(301)]},
            FITS,
            REFUSED,
        ),
        (
            record(a=TEXT),
            record(a={"$dynamicRef": "#a"}) | MODERN | {"$dynamicAnchor": "a"},
            REFUSED,
            REFUSED,
        ),
        (tree(WHOLE), tree(NUMBER), FITS, REFUSED),
    ],
)
def test_verdicts_in_both_directions(old, new, backward, forward):
    assert (verdict(old, new), verdict(new, old)) == (backward, forward)


def test_a_difference_names_its_field_and_keyword():
    def lines(sku):
        return record(lines={"type": ["null", "array"], "items": {"oneOf": [NULL, record(sku=sku)]}})

    (one,) = found(lines(TEXT), lines(TEXT | {"maxLength": 8}))
    assert (
        one.reason("that", "this")
        == "for lines[].sku, that schema has no `maxLength`, and this one has `maxLength: 8`"
    )


def test_definitions_that_all_refer_to_each_other_are_compared_once():
    def web(kind):
        refs = [{"$ref": f"#/definitions/{n}"} for n in range(12)]
        nodes = {
            str(n): record(id=kind if n == 11 else TEXT, tag={"const": n}, next={"anyOf": refs})
            for n in range(12)
        }
        return record(first=refs[0]) | {"definitions": nodes}

    assert found(web(TEXT), web(TEXT)) == []
    assert "first.next.id" in {one.path for one in found(web(TEXT), web(WHOLE))}


def test_a_reader_with_no_difference_takes_every_value_that_the_writer_does():
    draw = random.Random(1)

    def schema(depth):
        leaves = [
            TEXT,
            WHOLE,
            NUMBER,
            True,
            TEXT | {"maxLength": 1},
            {"enum": ["a", 1]},
            NUMBER | {"minimum": 2},
        ]
        if not depth or draw.random() < 0.3:
            return draw.choice(leaves)
        one, other = schema(depth - 1), schema(depth - 1)
        shapes = [
            record(
                draw.choice([True, False, other]),
                draw.sample("ab", draw.randrange(2)),
                **{draw.choice("ab"): one},
            )
        ]
        return draw.choice(
            [*shapes * 3, {"anyOf": [one, other]}, {"allOf": [one, other]}, {"type": "array", "items": one}]
        )

    scalars = ["a", "long", 1, 2.5, None]
    values = [*scalars, {}, *([one] for one in scalars), *({key: one} for key in "abc" for one in scalars)]
    schemas = [schema(2) for _ in range(60)]
    parts = [root_part(json.dumps(one)) for one in schemas]
    valid = [{n for n, value in enumerate(values) if jsonschema_rs.is_valid(one, value)} for one in schemas]
    fitting = [(w, r) for w in range(60) for r in range(60) if not incompatibilities(parts[r], parts[w])]
    assert len(fitting) > 120
    assert [(schemas[w], schemas[r]) for w, r in fitting if not valid[w] <= valid[r]] == []
