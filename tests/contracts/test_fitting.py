"""A computed column holds what converting each of its values as JSON would give."""

import math

import numpy as np
import polars as pl
import pytest

from headrace.contracts.expressions import evaluate
from headrace.contracts.sql.compiler import compile_expression
from headrace.contracts.sql.fitting import fitted
from headrace.contracts.sql.terms import Term
from headrace.schemas.format import JsonOptions
from headrace.schemas.model.columns import build, to_frame, values_of, visible
from headrace.schemas.model.keys import column_at
from tests.schemas.wire import DATE, MICROS, MILLIS, UUID, decimal, enum, logical, parse, record

#: The first value of each is an ordinary one.
SOURCES = {
    "n": ("long", [1200, 0, -7, 2**31, -(2**31), 2**53 + 1, 2**63 - 1, -(2**63), 16_777_217, 86_400_000]),
    "f": ("double", [12.0, -0.0, 0.1, 1.005, 0.1 + 0.2, 1e15, 1e23, 1e300, math.nan, -math.inf]),
    "d": (decimal(38, 2), [1200, 0, -1, 5, 10**38 - 1, 1 - 10**38, 10**17 + 1, 99, 100, 10**6]),
    "t": (MICROS, [7_200_000_000, 0, -1, 1, 1001, -1001, 253402300799999999, -62135596800000000, 10**16, 5]),
    "s": ("string", ["A", "a", "", "12", "é", "B", "2024-03-01", "x", "1e3", "true"]),
}
NUMBERS = "int", "long", "float", "double", decimal(6, 2), decimal(38, 10), decimal(38, 20), MILLIS, DATE
TIMES = MILLIS, logical("timestamp-nanos"), logical("local-timestamp-micros"), DATE, logical("time-millis")
CASES = {
    **dict.fromkeys(
        ["n", "n / 3", "3600 / n", "n * n * n", "d", "ROUND(d / 1.19)", "12", "f", "f * 100"], NUMBERS
    ),
    **dict.fromkeys(["t", "t + INTERVAL '1' HOUR", "CAST(t AS DATE)", "CAST(t AS TIME)"], TIMES),
    **dict.fromkeys(["s", "UPPER(s)", "'A'"], ("string", enum("A", "B"), UUID)),
    **dict.fromkeys(["1200 / n = 1", "NULL"], ("boolean",)),
}
SOURCE = parse(record(**{name: ["null", kind] for name, (kind, _) in SOURCES.items()})).root
ROWS = [{name: [*values, None][at] for name, (_, values) in SOURCES.items()} for at in range(11)]
FRAME = to_frame(visible(SOURCE, SOURCE, build(SOURCE, ROWS)))


def term_of(sql):
    return compile_expression(sql, lambda names: Term.read(column_at(names[0]), FRAME.schema[names[0]]))


@pytest.mark.parametrize("sql", CASES)
def test_each_row_that_fits_has_its_converted_value(sql):
    values = evaluate(term := term_of(sql), FRAME)
    for index, kind in enumerate(CASES[sql]):
        schema = parse(record(v=["null", kind] if (index + len(sql)) % 2 else kind))
        node = schema.root.at("v")
        convert, (column, rest) = schema.format.json_converter(node, JsonOptions()), fitted(term, node, FRAME)
        assert column.type == build(node, []).type
        for row, made in enumerate(values_of(node, column)):
            assert row in rest or repr((made, True)) == repr(convert(values[row])), (kind, row)


@pytest.mark.parametrize(
    ("sql", "kind"),
    [
        *((sql, kind) for sql in ("n / 3", "f") for kind in ("int", "double", decimal(6, 2))),
        *(("t", MILLIS), ("CAST(t AS DATE)", DATE), ("s", "string"), ("s", enum("A")), ("n > 1", "boolean")),
    ],
)
def test_ordinary_values_and_nulls_need_no_python(sql, kind):
    node = parse(record(v=["null", kind])).root.at("v")
    assert not len(fitted(term_of(sql), node, FRAME[[0, -1]])[1])


@pytest.mark.parametrize("kind", ["long", UUID])
def test_a_constant_needs_no_column(kind):
    frame = pl.DataFrame(height=3).filter(np.array([True, False, True]))
    column, rest = fitted(term := term_of("12"), parse(record(v=kind)).root.at("v"), frame)
    assert (len(column), evaluate(term, frame[rest])) == (2, [12] * len(rest))
