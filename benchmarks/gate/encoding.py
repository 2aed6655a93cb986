"""A frame of orders as Kafka values. It shares no code with the gate, whose output is checked against it."""

from functools import reduce
from operator import add

import numpy as np
import polars as pl

STATUSES = ("CREATED", "PAID", "SHIPPED")

_SMALL = {number: bytes([2 * number]) for number in range(64)}
_LENGTHS = _SMALL | {64: b"\x80\x01"}
_SHIFTS = np.arange(0, 63, 7)


def as_json(orders: pl.DataFrame) -> pl.Series:
    return orders.to_struct().struct.json_encode().cast(pl.Binary)


def as_avro(orders: pl.DataFrame, schema_id: int) -> pl.Series:
    """In the order of schemas/order.avsc, behind the registry's prefix."""
    pieces = (
        pl.lit(b"\0" + schema_id.to_bytes(4)),
        avro_text("event_id"),
        avro_text("order_id"),
        avro_optional(avro_text("customer_id")),
        avro_optional(avro_text("customer_email")),
        pl.col("status").replace_strict({name: _SMALL[index] for index, name in enumerate(STATUSES)}),
        avro_long(orders["total_amount"]),
        avro_text("currency"),
        avro_optional(_double(orders["lat"])),
        avro_optional(_double(orders["lon"])),
        avro_long(orders["event_time"]),
    )
    return orders.select(reduce(add, pieces)).to_series()


def binary(rows: np.ndarray) -> pl.Series:
    return pl.Series(rows.ravel().tolist(), dtype=pl.Binary)


def avro_text(name: str) -> pl.Expr:
    return pl.col(name).str.len_bytes().replace_strict(_LENGTHS) + pl.col(name).cast(pl.Binary)


def avro_optional(value: pl.Expr) -> pl.Expr:
    return (pl.lit(_SMALL[1]) + value).fill_null(pl.lit(_SMALL[0]))


def _double(column: pl.Series) -> pl.Expr:
    return pl.lit(binary(column.to_numpy().astype("<f8").view("V8")))


def avro_long(column: pl.Series) -> pl.Expr:
    """NumPy drops the zeros at the end of a row of type S, and with them the only byte of 0."""
    numbers = column.to_numpy()
    rests = ((numbers << 1) ^ (numbers >> 63))[:, None] >> _SHIFTS
    digits = (rests & 127 | (rests > 127) << 7).astype(np.uint8)
    return pl.when(column == 0).then(pl.lit(_SMALL[0])).otherwise(binary(digits.view(f"S{len(_SHIFTS)}")))
