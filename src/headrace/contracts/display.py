"""Records as JSON values for people to read. Personal data is masked, unless a reveal has been audited."""

import base64
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice, repeat
from operator import methodcaller
from typing import Any

import polars as pl

from headrace.contracts.stream import Stream
from headrace.kafka import headers as h
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.json_data import looks_personal
from headrace.schemas.model.violations import MASK

_is_personal_name = lru_cache(maxsize=256)(looks_personal)


@dataclass(frozen=True)
class RecordDisplay:
    """Masks personal data. Get one that does not from `ops.records.reveal`, which is audited."""

    stream: Stream
    revealed: bool = False

    @cached_property
    def personal(self) -> frozenset[str]:
        """The paths that it masks: those that any major version marks as personal."""
        versions = () if self.revealed else self.stream.versions
        return frozenset().union(*(one.contract.personal for one in versions))

    def rows(self, frame: pl.DataFrame) -> list[dict[str, Any]]:
        return plain_rows(frame, self.personal)

    def rows_by_position(self, decoded: DecodedBatch) -> dict[int, dict[str, Any]]:
        """Each record has the fields of its own type."""
        rows = (zip(own.rows.tolist(), self.rows(own.frame), strict=True) for own in decoded.types)
        return dict(chain.from_iterable(rows))

    def types(self, decoded: DecodedBatch) -> dict[int, str]:
        """By position: the type of each record, where there are several, or where its own is not listed."""
        names = {at: self._type(name) for at, name in decoded.others.items()}
        for own in decoded.types if len(decoded.types) > 1 else ():
            names |= dict.fromkeys([*own.rows.tolist(), *own.violations], own.name)
        return names

    def key(self, key: bytes | None) -> str | None:
        """Masked in a stream with any personal field, since the key may repeat that field."""
        if key is None:
            return None
        return MASK if self.personal else _text(key)

    def headers(self, headers: h.Headers | None) -> dict[str, str | None]:
        """Like a key, a producer's own header may hold anything."""
        shown = {}
        for name, value in dict(headers or ()).items():
            label = MASK if self.personal and _is_personal_name(name) else name
            shown[label] = None if value is None else self._header(name, _text(value)) if value else ""
        return shown

    def payload(self, value: bytes | None) -> str | None:
        """A value that does not decode. No contract says what is in it, so it is masked in any stream."""
        if value is None:
            return None
        return _text(value) if self.revealed else f"{MASK} ({len(value):,} bytes)"

    def _type(self, name: str) -> str:
        """A producer may write anything into the header that names it."""
        return MASK if self.personal and _is_personal_name(name) else name

    def _header(self, name: str, value: str) -> str:
        if name == h.UNKNOWN_FIELDS:  # No contract says what is in it.
            return value if self.revealed else MASK
        if name == h.TYPE:
            return self._type(value)
        if name == h.GEOHASH:
            return MASK if self.personal and self.stream.has_personal_position else value
        return MASK if self.personal and not name.startswith(h.PREFIX) and name != h.ORIGIN else value


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def plain_rows(frame: pl.DataFrame, personal: Collection[str], stem: str = "") -> list[dict[str, Any]]:
    columns = [_plain(column, stem + column.name, personal) for column in frame.get_columns()]
    rows = zip(*columns, strict=True) if columns else repeat((), frame.height)
    return list(map(dict, map(zip, repeat(frame.columns), rows)))


def _plain(column: pl.Series, path: str, personal: Collection[str]) -> list[Any]:
    if column.null_count():
        present = iter(_plain(column.drop_nulls(), path, personal))
        return [None if absent else next(present) for absent in column.is_null().to_list()]
    dtype = column.dtype
    if path in personal or (dtype == pl.List and any(one.startswith(f"{path}{{") for one in personal)):
        return [MASK] * len(column)
    if isinstance(dtype, pl.Struct):
        return plain_rows(column.struct.unnest(), personal, f"{path}.") if dtype.fields else column.to_list()
    if dtype == pl.List:
        items = iter(_plain(column.explode(empty_as_null=False), f"{path}[]", personal))
        return [list(islice(items, length)) for length in column.list.len().to_list()]
    if dtype.is_float():
        return [number if math.isfinite(number) else str(number) for number in column.to_list()]
    spell = _SPELLINGS.get(dtype.base_type())
    return list(map(spell, column.to_list())) if spell else column.to_list()


_SPELLINGS: dict[type, Callable[[Any], str]] = {
    **dict.fromkeys((pl.Date, pl.Time, pl.Datetime), methodcaller("isoformat")),
    pl.Binary: lambda data: base64.b64encode(data).decode(),
    pl.Decimal: "{:f}".format,
}
