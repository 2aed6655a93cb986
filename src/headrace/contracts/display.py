"""Records as JSON values for people to read. Personal data is masked, unless a reveal has been audited."""

import base64
import math
from collections.abc import Collection
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from typing import Any

import polars as pl

from headrace.contracts.stream import Stream
from headrace.kafka import headers as h
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.json_data import looks_personal
from headrace.schemas.model.violations import MASK


@dataclass(frozen=True)
class RecordDisplay:
    """Masks personal data. Get one that does not from `ops.records.reveal`, which is audited."""

    stream: Stream
    revealed: bool = False

    @property
    def personal(self) -> frozenset[str]:
        """The paths that it masks: those that any major version marks as personal."""
        versions = () if self.revealed else self.stream.versions
        return frozenset().union(*(one.contract.personal for one in versions))

    def rows(self, frame: pl.DataFrame) -> list[dict[str, Any]]:
        return plain_rows(frame, self.personal)

    def rows_by_position(self, decoded: DecodedBatch) -> dict[int, dict[str, Any]]:
        return dict(zip(decoded.rows.tolist(), self.rows(decoded.frame), strict=True))

    def key(self, key: bytes | None) -> str | None:
        """Masked in a stream with any personal field, since the key may repeat that field."""
        if key is None:
            return None
        return MASK if self.personal else _text(key)

    def headers(self, headers: h.Headers | None) -> dict[str, str | None]:
        """Like a key, a producer's own header may hold anything."""
        shown = {}
        for name, value in dict(headers or ()).items():
            label = MASK if self.personal and looks_personal(name) else name
            shown[label] = None if value is None else self._header(name, _text(value)) if value else ""
        return shown

    def payload(self, value: bytes | None) -> str | None:
        """A value that does not decode. No contract says what is in it, so it is masked in any stream."""
        if value is None:
            return None
        return _text(value) if self.revealed else f"{MASK} ({len(value):,} bytes)"

    def _header(self, name: str, value: str) -> str:
        if name == h.UNKNOWN_FIELDS:  # No contract says what is in it.
            return value if self.revealed else MASK
        if name == h.GEOHASH:
            return MASK if self.personal and self.stream.has_personal_position else value
        return MASK if self.personal and not name.startswith(h.PREFIX) and name != h.ORIGIN else value


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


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
        return {f.name: _plain(value[f.name], f.dtype, stem + f.name, personal) for f in dtype.fields}
    if isinstance(dtype, pl.List):
        if any(hidden.startswith(f"{path}{{") for hidden in personal):
            return MASK
        return [_plain(item, dtype.inner, f"{path}[]", personal) for item in value]
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Decimal):
        return f"{value:f}"
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
