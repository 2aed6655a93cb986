"""Decoded records as plain JSON values for people to read, with personal fields masked."""

import base64
import math
from collections.abc import Collection
from datetime import date, time
from decimal import Decimal
from typing import Any

import polars as pl

MASK = "***"


def plain_rows(frame: pl.DataFrame, personal: Collection[str]) -> list[dict[str, Any]]:
    row = pl.Struct(frame.schema)
    return [_plain(values, row, "", personal) for values in frame.to_dicts()]


def _plain(value: Any, dtype: Any, path: str, personal: Collection[str]) -> Any:
    if value is None:
        return None
    if path in personal:
        return MASK
    if isinstance(dtype, pl.Struct):
        stem = f"{path}." if path else ""
        return {
            one.name: _plain(value[one.name], one.dtype, stem + one.name, personal) for one in dtype.fields
        }
    if isinstance(dtype, pl.List):
        if any(hidden.startswith(f"{path}{{") for hidden in personal):
            return MASK
        return [_plain(item, dtype.inner, f"{path}[]", personal) for item in value]
    return _scalar(value)


def _scalar(value: Any) -> Any:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Decimal):
        return f"{value:f}"
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
