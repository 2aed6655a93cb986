"""Verdicts on whole records: nesting, severity, messages, and independence of the batch."""

from decimal import Decimal as D

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.contracts.rules.rule import RuleSet
from headrace.schemas.model.violations import Violation
from tests.contracts.yaml_contracts import UTC_MS, broken, check, load, validate

ITEM = pl.Struct({"sku": pl.String, "qty": pl.Int32, "tags": pl.List(pl.String)})
ORDER = {
    "limit_": pl.Int32,
    "buyer": pl.Struct({"email": pl.String, "age": pl.Int32}),
    "items": pl.List(ITEM),
    "attrs": pl.List(pl.Struct({"key": pl.String, "value": pl.Int32})),
}
NESTED = f"""
properties:
  - name: buyer
    logicalTypeOptions: {{required: [age]}}
    properties: [{{name: email, required: true}}]
    {check("age IS NULL OR email IS NOT NULL")}
  - name: items
    items:
      {check("qty <= limit_").replace("id: c", "id: within_limit")}
      properties:
        - {{name: sku, required: true}}
        - name: tags
          items:
            logicalTypeOptions: {{maxLength: 2}}
            {check("value <> 'no'").replace("id: c", "id: wanted")}
  - name: attrs
    logicalType: map
    map:
      key: {{logicalType: string, logicalTypeOptions: {{pattern: '^[a-z]+$'}}}}
      value: {{logicalType: integer, required: true, logicalTypeOptions: {{minimum: 0}}}}
"""


def orders(*rows):
    return pl.DataFrame([pl.Series(name, [row.get(name) for row in rows], ORDER[name]) for name in ORDER])


@pytest.mark.parametrize(
    ("row", "rules"),
    [
        ({}, []),
        ({"items": [], "attrs": []}, []),
        ({"items": [None]}, []),
        ({"buyer": {"email": "a", "age": 1}, "items": [{"sku": "a", "tags": ["ok"]}]}, []),
        ({"buyer": {"email": "a"}}, ["required buyer.age"]),
        ({"buyer": {"age": 1}}, ["required buyer.email", "c buyer"]),
        ({"items": [{"sku": "a"}, {"qty": 1}, {"qty": 2}]}, ["required items[].sku"]),
        ({"limit_": 1, "items": [{"sku": "a", "qty": 2}]}, ["within_limit items[]"]),
        (
            {"items": [{"sku": "a", "tags": ["long", "no"]}]},
            ["maxLength items[].tags[]", "wanted items[].tags[]"],
        ),
        ({"attrs": [{"key": "A", "value": -1}]}, ["pattern attrs{key}", "minimum attrs{}"]),
        ({"attrs": [{"key": "a"}]}, ["required attrs{}"]),
    ],
)
def test_rules_reach_into_records_arrays_and_maps_that_are_there(row, rules):
    fine = {"items": [{"sku": "a"}, {"sku": "b"}]}
    before, found, after = broken(NESTED, orders(fine, row, fine))
    assert (before, sorted(found), after) == ([], sorted(rules), [])


def test_a_key_is_required_even_when_its_parent_is_missing():
    body = "properties: [{name: buyer, properties: [{name: email, primaryKey: true}]}]"
    assert broken(body, orders({})) == [["required buyer.email"]]


def test_an_empty_batch_and_an_empty_contract_break_nothing():
    assert validate(NESTED, orders()) == ({}, {})
    assert validate("description: No rules yet.", orders({})) == ({}, {})


@pytest.mark.parametrize(
    ("severity", "counts"),
    [
        ("", (1, 0)),
        (", severity: Error", (1, 0)),
        (", severity: warning", (0, 1)),
        (", severity: info", (0, 1)),
    ],
)
def test_only_errors_stop_a_record(severity, counts):
    found = validate(check("x > 0", severity), pl.DataFrame({"x": [1, 0]}))
    assert (len(found.errors), len(found.warnings)) == counts


def test_a_record_lists_every_rule_that_it_broke_with_the_value():
    body = f"""
    properties:
      - {{name: total, logicalTypeOptions: {{minimum: 0}}}}
      - {{name: flag, enum: [{{value: Y}}, {{value: N}}]}}
    {check("total > n")}
    """
    frame = pl.DataFrame({"total": [D("-3.50")], "flag": ["y"], "n": [2]})
    assert validate(body, frame).errors == {
        0: [
            Violation("minimum", "total", "-3.50 is below the minimum 0"),
            Violation("enum", "flag", '"y" is not one of Y, N'),
            Violation("c", "", "total > n does not hold: total = -3.50, n = 2"),
        ]
    }


def test_a_message_is_short_and_printable_whatever_the_value():
    body = f"properties: [{{name: x, logicalTypeOptions: {{pattern: {'a' * 500}}}}}]"
    [violation] = validate(body, pl.DataFrame({"x": ["\x1b[2J\n\u202e" + "b" * 100_000]})).errors[0]
    assert len(violation.message) < 200
    assert violation.message.isprintable()


@pytest.mark.parametrize(
    "mark", ["tags: [PII]", "classification: restricted", "classification: Confidential"]
)
@pytest.mark.parametrize("on_parent", [True, False])
def test_no_message_holds_a_personal_value(mark, on_parent):
    body = f"""
    properties:
      - name: buyer
        {mark if on_parent else ""}
        logicalTypeOptions: {{maxProperties: 0}}
        properties:
          - name: email
            {"" if on_parent else mark}
            enum: [{{value: a}}]
            logicalTypeOptions: {{format: email, maxLength: 1}}
            quality: [{{metric: invalidValues, mustBe: 0, arguments: {{pattern: '@'}}}}]
    {check("buyer.email <> note")}
    """
    violations = validate(body, pl.DataFrame({"buyer": [{"email": "secret"}], "note": ["secret"]})).errors[0]
    assert len(violations) == 6
    assert "secret" not in str(violations)


WILD = pl.Schema(
    {"n": pl.Int64, "f": pl.Float64, "d": pl.Decimal(38, 9), "s": pl.String, "t": UTC_MS, "day": pl.Date}
    | {"items": pl.List(pl.Struct({"qty": pl.Int64}))}
)
WILD_CHECKS = (
    "n * n * n / d > f",
    "f / 49 * 49 = f AND f / n < 1 / 3",
    "d * d % n <> 0",
    "CAST(s AS BIGINT) + CAST(f AS DECIMAL(9, 2)) > 0",
    "CAST(s AS TIMESTAMP) < t + n * INTERVAL '1 day'",
    "hour(t) < 12 OR CAST(t AS DATE) = day OR year(day) > 0",
)
WILD_BODY = f"""
properties:
  - {{name: f, logicalTypeOptions: {{minimum: 0, multipleOf: 0.1}}}}
  - {{name: d, required: true, logicalTypeOptions: {{maximum: 5, multipleOf: 0.25}}}}
  - {{name: s, logicalType: timestamp, logicalTypeOptions: {{minimum: 2000-01-01}}}}
  - {{name: t, logicalTypeOptions: {{minimum: 2000-01-01, defaultTimezone: Europe/Paris}}}}
  - {{name: day, logicalTypeOptions: {{maximum: 2000-01-01}}}}
  - {{name: items, items: {{{check("n / qty > 1")}}}}}
quality:
""" + "".join(
    f'  - {{type: custom, engine: headrace, implementation: {{check: "{sql}"}}}}\n' for sql in WILD_CHECKS
)
LONGS = st.integers(-(2**63), 2**63 - 1) | st.sampled_from([0, 1, 49, -(2**63), 2**63 - 1])
VALUES = {
    "n": LONGS,
    "f": st.floats() | st.sampled_from([49.0, 0.3]),
    "d": st.integers(-(10**38) + 1, 10**38 - 1).map(lambda digits: D(f"{digits}e-9")),
    "s": st.text() | st.sampled_from(["12", "9" * 50, "2024-01-01T00:00:00Z", "0000-01-01T00:00+23:59"]),
    "t": LONGS,
    "day": st.integers(-(2**31), 2**31 - 1),
    "items": st.lists(st.fixed_dictionaries({"qty": LONGS}), max_size=3),
}


@pytest.fixture(scope="module")
def wild_rules():
    return RuleSet(load(WILD_BODY, WILD).rules)


@settings(derandomize=True, deadline=None, database=None, max_examples=20)
@given(st.lists(st.tuples(*(values | st.none() for values in VALUES.values())), min_size=2, max_size=8))
def test_no_value_raises_and_no_verdict_depends_on_the_batch(wild_rules, rows):
    columns = zip(WILD.items(), zip(*rows, strict=True), strict=True)
    frame = pl.DataFrame([pl.Series(name, values, dtype) for (name, dtype), values in columns]).cast(WILD)
    backwards = frame[list(range(len(rows)))[::-1]]  # `reverse` loses the type of a column of null lists.
    together = wild_rules.validate(frame).errors
    mirrored = wild_rules.validate(pl.concat([backwards, frame], rechunk=False)).errors
    assert together == {len(rows) - 1 - row: found for row, found in mirrored.items() if row < len(rows)}
    assert wild_rules.validate(frame.slice(1, 1)).errors.get(0) == together.get(1)


def test_an_array_is_not_copied_for_each_of_its_items(monkeypatch):
    sizes, explode = [], pl.DataFrame.explode

    def measured(*arguments, **options):
        sizes.append((frame := explode(*arguments, **options)).estimated_size())
        return frame

    monkeypatch.setattr(pl.DataFrame, "explode", measured)
    frame = orders(*[{"limit_": 1, "items": [{"sku": "a", "qty": 1, "tags": ["b"]}] * 300}] * 2)
    assert broken(NESTED, frame) == [[], []]
    assert max(sizes) < 10 * frame.estimated_size()
