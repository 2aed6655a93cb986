from datetime import UTC, date, datetime, time
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

from headrace.schemas.model.keys import column_at, key_text
from tests.schemas.wire import MANY, UUID, from_avro, from_json, record

INSTANT = datetime(2024, 3, 1, 12, tzinfo=UTC)
DOUBLES = {
    1.0: "1.0",
    -0.0: "0.0",
    0.1: "0.1",
    -123.456: "-123.456",
    0.001: "0.001",
    0.0001: "1.0E-4",
    9999999.0: "9999999.0",
    1e7: "1.0E7",
    0.1 + 0.2: "0.30000000000000004",
    5e-324: "4.9E-324",
    1.7976931348623157e308: "1.7976931348623157E308",
    float("nan"): "NaN",
    float("-inf"): "-Infinity",
}


@pytest.mark.parametrize(
    ("dtype", "value", "text"),
    [
        (pl.String, " Ab é", " Ab é"),
        (pl.Int32, -7, "-7"),
        (pl.Int64, 2**63 - 1, "9223372036854775807"),
        (pl.Boolean, True, "true"),
        (pl.Binary, b"\0\xff", "00ff"),
        (pl.Date, date(2024, 3, 1), "19783"),
        (pl.Datetime("ms", "UTC"), INSTANT, "1709294400000"),
        (pl.Datetime("us", "UTC"), INSTANT, "1709294400000000"),
        (pl.Time, time(0, 0, 1), "1000000"),
        (pl.Decimal(8, 2), Decimal("-1.5"), "-1.50"),
        (pl.Decimal(12, 10), Decimal("1e-10"), "0.0000000001"),
        (pl.Decimal(38, 0), Decimal("9" * 38), "9" * 38),
        (pl.Float32, 0.1, "0.1"),
        (pl.Float32, 3.4028235e38, "3.4028235E38"),
        *[(pl.Float64, number, text) for number, text in DOUBLES.items()],
    ],
)
def test_key_text_is_pinned_and_null_stays_null(dtype, value, text):
    keys = key_text(pl.Series("key", [value, None], dtype))
    assert (keys.name, keys.dtype, keys.to_list()) == ("key", pl.String, [text, None])


def test_a_double_in_the_plain_range_has_python_s_shortest_digits():
    chance = np.random.default_rng(1)
    numbers = 10 ** chance.uniform(-2.9, 6.9, 5_000) * chance.choice([-1, 1], 5_000)
    numbers = [*numbers.tolist(), *numbers.round(3).tolist(), *(2.0**power for power in range(-9, 24))]
    assert key_text(pl.Series(numbers)).to_list() == list(map(repr, numbers))


def test_a_field_is_found_through_records_and_is_null_under_a_null():
    frame = pl.DataFrame({"who": [{"home": {"city": "Oslo"}}, None]})
    assert frame.select(column_at("who.home.city")).to_series().to_list() == ["Oslo", None]


LOWER = "a1b2c3d4-0000-4000-8000-00000000000a"
SCHEMA = record(id=UUID)


@pytest.mark.parametrize(("read", "count"), [(from_json, 1), (from_avro, 1), (from_avro, MANY)])
def test_a_uuid_is_one_key_in_either_case(read, count):
    decoded = read(SCHEMA, [{"id": LOWER}, {"id": LOWER.upper()}] * count)
    assert key_text(decoded.frame["id"]).to_list() == [LOWER] * 2 * count


def test_a_uuid_that_passes_keeps_its_spelling():
    assert from_json(SCHEMA, [{"id": LOWER.upper()}]).encoded[0].endswith(LOWER.upper().encode())
