"""Each constraint of the standard, with values that meet it and values that do not."""

import ipaddress
from datetime import UTC, date, datetime, time
from decimal import Decimal as D
from math import inf, nan

import polars as pl
import pytest

from tests.contracts.yaml_contracts import UTC_MS, broken

TEXT, LONG, DOUBLE = pl.String, pl.Int64, pl.Float64
MAP = pl.List(pl.Struct({"key": TEXT, "value": LONG}))
PAIR = pl.Struct({"a": LONG, "b": LONG})
WIDE = pl.Decimal(38, 18)


def utc(*parts):
    return datetime(*parts, tzinfo=UTC)


def entries(*keys):
    return [{"key": key, "value": 1} for key in keys]


# fmt: off
OPTIONS = [
    ("string", "minLength: 2", TEXT, ["ab", "éé"], ["", "é"]),
    ("string", "maxLength: 2", TEXT, ["", "日本"], ["abc"]),
    ("string", "maxLength: 2", pl.Binary, [b"ab"], ["日".encode()]),
    ("string", r"pattern: '^\d{3}$'", TEXT, ["123"], ["12", "123\n", "١٢٣"]),
    ("string", "pattern: b", TEXT, ["abc"], ["ac"]),
    ("string", r"pattern: '^[\w[&&.-]+\/{x}$'", TEXT, ["a[&.-/{x}"], ["é/{x}"]),
    ("string", r"pattern: '^(?=.*\d)(?!.*(a|b))[a-z\d]+$'", TEXT, ["x1"], ["x", "a1", "X1"]),
    ("string", "pattern: '^(a+)+$'", TEXT, ["aaa"], ["a" * 5000 + "b"]),
    ("string", "format: email", TEXT, ["o'neil+x@mail.example.com"],
        ["a@b", "a b@example.com", "a..b@example.com"]),
    ("string", "format: uuid", TEXT, ["123e4567-E89B-12d3-a456-426614174000"], ["123e4567e89b"]),
    ("string", "format: uri", TEXT, ["https://example.com/a%20b?c#d", "urn:x:1"],
        ["/a", "http://a b", "x:%zz"]),
    ("string", "format: url", TEXT, ["https://example.com"], ["urn:x:1"]),
    ("string", "format: uri-reference", TEXT, ["../a"], ["a b"]),
    ("string", "format: hostname", TEXT, ["a-1.example.com"], ["-a.com", "a" * 64, "a." * 127 + "a"]),
    ("string", "format: ipv4", TEXT, ["192.0.2.255"], ["192.0.2.256", "01.2.3.4", "1.2.3"]),
    ("string", "format: ipv6", TEXT, ["::", "2001:db8::1", "::ffff:192.0.2.1"], ["1::2::3", "1:2:3"]),
    ("string", "format: byte", TEXT, ["", "YQ=="], ["YQ", "Y Q="]),
    ("string", "format: date", TEXT, ["2024-02-29"], ["2023-02-29", "2024-2-9"]),
    ("string", "format: date-time", TEXT, ["2024-01-31T09:30:00.5+01:00"], ["2024-01-31"]),
    ("integer", "minimum: 0", pl.Int32, [0], [-1]),
    ("integer", "minimum: 0.5", LONG, [1], [0]),
    ("integer", "maximum: 9007199254740992", LONG, [2**53], [2**53 + 1]),
    ("integer", "exclusiveMaximum: 9223372036854775807", LONG, [2**63 - 2], [2**63 - 1]),
    ("integer", "exclusiveMinimum: 0, maximum: 1e300", LONG, [1, 2**63 - 1], [0]),
    ("integer", "exclusiveMinimum: true, minimum: 0", LONG, [1], [0]),
    ("integer", "minimum: 0, exclusiveMinimum: false", LONG, [0], [-1]),
    ("integer", "multipleOf: 5", LONG, [0, -5, 5 * 10**18], [7, 5 * 10**18 + 1]),
    ("integer", "multipleOf: 1.5", LONG, [3, -6], [1, 2]),
    ("integer", "format: i8", LONG, [-128, 127], [-129, 128]),
    ("integer", "format: u32", LONG, [0, 2**32 - 1], [-1, 2**32]),
    ("integer", "format: u64", pl.Decimal(38, 0), [D(2**64 - 1)], [D(2**64)]),
    ("number", "minimum: 0", DOUBLE, [0.0, -0.0, inf], [-1e-300, nan, -inf]),
    ("number", "maximum: 0", DOUBLE, [0.0], [1e-300, nan, inf]),
    ("number", "exclusiveMinimum: 0.1", DOUBLE, [0.11], [0.1, nan]),
    ("number", "exclusiveMaximum: 0.1", DOUBLE, [0.09], [0.1, nan]),
    ("number", "maximum: 0.1", pl.Float32, [0.1], [0.1000001]),
    ("number", "minimum: 0.005", pl.Decimal(8, 2), [D("0.01")], [D("0.00")]),
    ("number", "maximum: 1.000000000000000001", WIDE, [D("1.000000000000000001")],
        [D("1.000000000000000002")]),
    ("number", "multipleOf: 0.05", WIDE, [D("19.95"), D("-0.1")], [D("19.950000000000000001")]),
    ("number", "multipleOf: 0.01", DOUBLE, [19.99, 0.1 + 0.2, 0.0, 1234567.89],
        [0.005, 19.991, 1e-12, nan, inf]),
    ("number", "multipleOf: 0.01", pl.Float32, [19.99, 0.07], [19.995]),
    ("number", "format: f32", DOUBLE, [0.1, -3.4e38], [1e39]),
    ("date", "minimum: 2024-01-01", pl.Date, [date(2024, 1, 1)], [date(2023, 12, 31)]),
    ("date", "exclusiveMaximum: 01.02.2024, format: dd.MM.yyyy", pl.Date, [date(2024, 1, 31)],
        [date(2024, 2, 1)]),
    ("date", "minimum: 2024-01-01", UTC_MS, [utc(2024, 1, 1)], [utc(2023, 12, 31, 23)]),
    ("timestamp", "maximum: 2024-01-01T00:00:00+01:00", UTC_MS, [utc(2023, 12, 31, 23)], [utc(2024, 1, 1)]),
    ("timestamp", "minimum: 2024-07-01 00:00:00, defaultTimezone: America/New_York", UTC_MS,
        [utc(2024, 7, 1, 4)], [utc(2024, 7, 1, 3, 59)]),
    ("timestamp", "minimum: 2024-07-01T00:00:00Z, defaultTimezone: Asia/Tokyo", pl.Datetime("us"),
        [datetime(2024, 7, 1, 9)], [datetime(2024, 7, 1, 8, 59)]),
    ("timestamp", "exclusiveMinimum: 0001-01-01, maximum: 9999-12-31", UTC_MS, [0], [-(2**63)]),
    ("timestamp", "maximum: 1970-01-01T00:00:00.000000001Z", pl.Datetime("ns", "UTC"), [1], [2]),
    ("time", "exclusiveMaximum: 17:00:00", pl.Time, [time(16, 59, 59)], [time(17)]),
    ("date", "format: dd/MM/yyyy", TEXT, ["29/02/2024"],
        ["30/02/2024", "1/2/2024", "2024-02-01", " 01/02/2024"]),
    ("date", "format: yyyyMM", TEXT, ["202402"], ["202413"]),
    ("date", "format: 'EEE, d MMM yyyy'", TEXT, ["Thu, 1 Feb 2024"], ["Fri, 1 Feb 2024"]),
    ("date", "minimum: 2024-02-01, format: dd/MM/yyyy", TEXT, ["01/03/2024"], ["31/01/2024"]),
    ("timestamp", "format: 'yyyy-MM-ddTHH:mm:ssZ'", TEXT,
        ["2024-03-10T14:22:35Z", "2024-03-10T14:22:35+10:00"],
        ["2024-03-10T14:22:35", "2024-03-10T24:00:00Z"]),
    ("timestamp", "format: \"yyyy-MM-dd'T'HH:mm[:ss[.SSS]]\"", TEXT,
        ["2024-03-10T14:22", "2024-03-10T14:22:35.123"], ["2024-03-10T14:22:35.1"]),
    ("timestamp", "timezone: true", TEXT, ["2024-03-10T14:22:35Z"], ["2024-03-10T14:22:35"]),
    ("timestamp", "timezone: false", TEXT, ["2024-03-10T14:22:35"], ["2024-03-10T14:22:35-05:00"]),
    ("timestamp", "minimum: 2024-01-01T00:00:00Z, defaultTimezone: Asia/Tokyo", TEXT,
        ["2024-01-01T09:00:00", "2023-12-31T19:00:00-05:00"],
        ["2024-01-01T08:59:59", "2024-01-01T00:30:00+01:00"]),
    ("time", "format: 'h:mm a'", TEXT, ["9:30 PM"], ["13:30 PM"]),
    ("time", "maximum: '17:00'", TEXT, ["17:00:00", "18:00:00+02:00"], ["17:00:00.001"]),
    ("array", "minItems: 1", pl.List(LONG), [[None]], [[]]),
    ("array", "maxItems: 1", pl.List(LONG), [[], [1]], [[1, 2]]),
    ("array", "uniqueItems: true", pl.List(TEXT), [[], ["a", "b"]], [["a", "b", "a"]]),
    ("array", "uniqueItems: true", pl.List(PAIR), [[{"a": 1}, {"b": 1}]], [[{"a": 1}, {"a": 1}]]),
    ("array", "uniqueItems: true", pl.List(pl.List(LONG)), [[[1], [1, 1]]], [[[1], [1]]]),
    ("array", "uniqueItems: true", pl.List(WIDE), [[D(1), D(2)]], [[D(1), D(1)]]),
    ("object", "minProperties: 2", PAIR, [{"a": 1, "b": 1}], [{"a": 1}]),
    ("object", "maxProperties: 1", PAIR, [{"a": 1}], [{"a": 1, "b": 1}]),
    ("object", "maxProperties: 1", MAP, [entries("a")], [entries("a", "b")]),
    ("object", "required: [a]", MAP, [entries("b", "a")], [[], entries("b")]),
    ("vector", "dimensions: 2", pl.List(pl.Float32), [[1, 2]], [[1], [1, 2, 3]]),
    ("vector", "dimensions: 16, elementType: binary", pl.Binary, [b"ab"], [b"a"]),
    ("vector", "dimensions: 2, elementType: float16", pl.Binary, [b"abcd"], [b"ab"]),
    ("vector", "elementType: int8, dimensions: 1", pl.List(DOUBLE), [[-128]], [[128], [0.5], [nan]]),
    ("vector", "elementType: float16, dimensions: 1", pl.List(DOUBLE), [[0.1]], [[70000]]),
    ("vector", "normalized: true, dimensions: 2", pl.List(pl.Float32), [[0.6, 0.8]], [[1, 1], [nan, 0]]),
]
KEYS = [
    ("required", "required: true", TEXT, [""], [None]),
    ("required", "primaryKey: true", LONG, [0], [None]),
    ("required", "partitioned: true", LONG, [0], [None]),
    ("enum",
        "enum: [{value: NO}, {value: on}, {value: 2024-01-01}, {value: 007}, {value: 1.10}, {value: TRUE}]",
        TEXT, ["NO", "on", "2024-01-01", "007", "1.10", "TRUE", None], ["no", "7", "1.1", "True"]),
    ("enum", "enum: [{value: 9007199254740993}]", LONG, [2**53 + 1, None], [2**53]),
    ("enum", "enum: [{value: 0.1}]", pl.Float32, [0.1], [0.2, nan]),
    ("enum", "enum: [{value: 1.5}, {value: null}]", WIDE, [D("1.50"), None], [D(15)]),
    ("enum", "enum: [{value: true}]", pl.Boolean, [True], [False]),
    ("enum", "enum: [{value: 2024-01-01}]", pl.Date, [date(2024, 1, 1)], [date(2024, 1, 2)]),
    ("format", "logicalType: date", TEXT, ["2024-01-31", "2024-01-31T09:30:00.000Z", None], ["31 January"]),
    ("nullValues", "quality: [{metric: nullValues, mustBe: 0}]", TEXT, [""], [None]),
    ("named", "quality: [{name: named, metric: nullValues, mustBeLessThan: 1}]", TEXT, [""], [None]),
    ("n", "quality: [{id: n, name: m, metric: nullValues, mustBeLessOrEqualTo: 0, unit: percent}]", LONG, [1],
        [None]),
    ("nullValues", "quality: [{type: library, rule: nullCheck}]", TEXT, [""], [None]),
    ("missingValues", "quality: [{metric: missingValues, mustBe: 0}]", TEXT, ["a"], [None, ""]),
    ("missingValues", "quality: [{metric: missingValues, mustBe: 0, arguments: {missingValues: [N/A]}}]",
        TEXT, ["", None], ["N/A"]),
    ("missingValues",
        "quality: [{metric: missingValues, mustBe: 0, arguments: {missingValues: [null, '', -1]}}]",
        LONG, [0], [None, -1]),
    ("invalidValues", "quality: [{metric: invalidValues, mustBe: 0, arguments: {validValues: [kg, lb]}}]",
        TEXT, ["kg", None], ["g"]),
    ("invalidValues", "quality: [{metric: invalidValues, mustBe: 0, arguments: {pattern: '^1'}}]",
        LONG, [12, None], [21]),
    ("invalidValues", "quality: [{rule: validValues, validValues: [kg]}]", TEXT, ["kg"], ["g"]),
]
# fmt: on


def verdicts(keys, dtype, values):
    return broken(f"properties: [{{name: x, {keys}}}]", pl.Series("x", values, dtype).to_frame())


@pytest.mark.parametrize(
    ("kind", "options", "dtype", "good", "bad"), OPTIONS, ids=[case[1] for case in OPTIONS]
)
def test_an_option_passes_what_meets_it_and_null_and_nothing_else(kind, options, dtype, good, bad):
    keys = f"logicalType: {kind}, logicalTypeOptions: {{{options}}}"
    rule = options.partition(":")[0]
    assert verdicts(keys, dtype, [*good, None, *bad]) == [[]] * (len(good) + 1) + [[f"{rule} x"]] * len(bad)


@pytest.mark.parametrize(("rule", "keys", "dtype", "good", "bad"), KEYS, ids=[case[1] for case in KEYS])
def test_a_key_of_the_standard_passes_what_meets_it_and_nothing_else(rule, keys, dtype, good, bad):
    assert verdicts(keys, dtype, good + bad) == [[]] * len(good) + [[f"{rule} x"]] * len(bad)


def test_options_hold_without_a_logical_type():
    assert verdicts("logicalTypeOptions: {minimum: 0}", LONG, [0, -1]) == [[], ["minimum x"]]


def test_an_integer_without_a_format_may_use_all_its_bits():
    assert verdicts("logicalType: integer", LONG, [2**63 - 1]) == [[]]


def test_ipv6_agrees_with_python_on_every_shape():
    def is_valid(text):
        try:
            return bool(ipaddress.IPv6Address(text))
        except ValueError:
            return False

    shapes = [
        ":".join(["a"] * left) + gap + ":".join(["b"] * right + tail)
        for left in range(9)
        for right in range(9)
        for gap in ("::", ":")
        for tail in ([], ["192.0.2.1"])
    ]
    found = verdicts("logicalTypeOptions: {format: ipv6}", TEXT, shapes)
    assert [not rules for rules in found] == [is_valid(shape) for shape in shapes]
