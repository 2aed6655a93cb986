"""Repeated parts of expressions are computed once, and no result changes."""

import operator
from functools import reduce
from itertools import chain
from math import inf, nan

import numpy as np
import polars as pl
import pytest

from headrace.contracts.sql.sharing import shared
from headrace.contracts.sql.terms import in_numpy
from tests.contracts.yaml_contracts import UTC_MS, check, load

FRAME = pl.DataFrame({"a": [1, -7, None], "f": [0.1, inf, nan], "tags": [[1, 2], [], None]})
A, F = pl.col("a"), pl.col("f")
DOUBLED = (pl.element() * 2 > 1) & (pl.element() * 2 < 4)


@pytest.mark.parametrize(
    "part",
    [
        pl.when((A + 1) * (A + 1) > 4).then(A + 1),
        A.is_in(pl.Series([1, 2]).implode()),
        A.cast(pl.Int128) * pl.lit(2**100, pl.Int128),
        pl.lit(1) + pl.lit(2),
        inf > F,
        F * 0.30000000000000004 + 5e-324,
        pl.col("tags").list.eval(DOUBLED).list.any(),
        in_numpy(np.divide, F, F),
        reduce(operator.add, [A] * 100),
    ],
    ids=["nested", "set", "wide", "constant", "infinity", "digits", "elements", "python", "deep"],
)
def test_results_are_those_of_the_expressions_themselves(part):
    expressions = [part.alias("x"), part.is_null().alias("y"), (A + 1).alias("z")]
    steps, rewritten = shared(expressions)
    frame = reduce(pl.DataFrame.with_columns, steps, FRAME)
    assert frame.select(rewritten).equals(FRAME.select(expressions))


def test_a_time_is_converted_to_its_zone_once_for_all_rules():
    body = "properties: [{name: t, logicalTypeOptions: {defaultTimezone: Europe/Berlin}}]\n"
    checks = "HOUR(t) BETWEEN 7 AND 22", "CAST(t AS DATE) > DATE '2020-01-01'"
    rules = [rule for sql in checks for rule in load(body + check(sql), {"t": UTC_MS}).rules]
    steps, rewritten = shared([rule.broken for rule in rules])
    assert "".join(map(str, chain(*steps, rewritten))).count("convert_time_zone") == 1
