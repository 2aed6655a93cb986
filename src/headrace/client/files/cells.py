"""Turns a column's cells into JSON values, by the one convention that the whole column allows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import polars as pl

from headrace.client.files import dates
from headrace.client.files.dates import ANY
from headrace.client.files.numbers import read_number, split_currency, whole_number
from headrace.client.files.options import FileOptions
from headrace.client.files.source import Source

encode = msgspec.json.Encoder(decimal_format="number").encode

MISSING = frozenset({"", "null", "none", "na", "n/a", r"\n"})
BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "falsch", "faux", "falso"), False),
}


@dataclass(frozen=True)
class _Kind:
    noun: str
    read: Callable[[str], Mapping[str, Any]]
    """A text's meaning under each convention that can read it."""
    narrow: Callable[[Any], object] = lambda value: value
    """The meaning as the field's type, or None."""
    option: str = ""
    """The option that names the convention."""


class Column:
    """Show it every cell with `survey`, call `settle`, and then ask for values."""

    def __init__(self, name: str, dtype: pl.DataType, options: FileOptions) -> None:
        self.name = name
        self._kind = _kind(dtype, options)
        option = self._kind.option if self._kind else ""
        self._convention: str | None = getattr(options, option, None)
        self._possible: set[str] | None = None
        self._doubt: tuple[int, str] | None = None
        self._misfit: tuple[int, str] | None = None
        self._fitted = False
        # An integer may count cents, so $12 is not 12 there.
        self._takes_currency = dtype.is_numeric() and not dtype.is_integer()
        self._currencies: set[str] = set()

    @property
    def is_text(self) -> bool:
        return self._kind is None

    def fits(self, cell: str) -> bool:
        return bool(self._kind and cell.strip() and self._kind.read(cell.strip()))

    def survey(self, line: int, cell: str) -> None:
        if self._kind is None or (text := cell.strip()).lower() in MISSING:
            return
        if self._takes_currency:
            text, currency = split_currency(text)
            self._currencies.update(currency)
        if not (readings := self._kind.read(text)):
            self._misfit = self._misfit or (line, text)
            return
        self._fitted = True
        if ANY not in readings:
            self._possible = set(readings) if self._possible is None else self._possible & readings.keys()
            if not self._doubt and len(set(readings.values())) > 1:
                self._doubt = (line, text)

    def settle(self, source: Source, notice: Callable[[str], None]) -> None:
        """Raises ConfigError if a cell has two meanings and the others don't say which."""
        if self._kind and self._misfit and not self._fitted:
            line, text = self._misfit
            if self._kind.option == "dates" and dates.SERIAL.fullmatch(text):
                remedy = "If it counts days as a spreadsheet does, pass --dates serial."
                raise source.error(line, f"{text!r} in {self.name!r} is not a date. {remedy}")
            notice(f"Nothing in {self.name!r} is {self._kind.noun}; line {line} has {text[:60]!r}.")
        if self._kind and self._doubt and not self._convention:
            if not self._possible or len(self._possible) > 1:
                raise source.error(self._doubt[0], self._question(self._kind, self._doubt[1]))
            (self._convention,) = self._possible

    def value(self, cell: str) -> object:
        """A cell that doesn't fit stays the text that it is, for the gate to quarantine."""
        if self._kind is None:
            return cell or None
        if (text := cell.strip()).lower() in MISSING:
            return None
        if len(self._currencies) == 1:
            text, _ = split_currency(text)
        for convention, meaning in self._kind.read(text).items():
            if convention == ANY or self._convention in (None, convention):
                return cell if (value := self._kind.narrow(meaning)) is None else value
        return cell

    def _question(self, kind: _Kind, text: str) -> str:
        ways = [f"--{kind.option} {key!r} for {meaning}" for key, meaning in kind.read(text).items()]
        cause = "nothing in the column settles it" if self._possible else "the column mixes spellings"
        return f"{text!r} in {self.name!r} is ambiguous, and {cause}. Pass {', or '.join(ways)}."


def _kind(dtype: pl.DataType, options: FileOptions) -> _Kind | None:
    if dtype.is_integer():
        return _Kind("a number", read_number, whole_number, "decimal")
    if dtype.is_numeric():
        return _Kind("a number", read_number, option="decimal")
    if dtype.is_temporal():
        return _temporal(dtype, options)
    if dtype.is_nested():
        return _Kind("JSON", _read_json)
    return _Kind("true or false", _read_boolean) if dtype == pl.Boolean else None


def _temporal(dtype: pl.DataType, options: FileOptions) -> _Kind:
    if dtype == pl.Time:
        return _Kind("a time", dates.read_time)
    spelled = dates.read_instant if isinstance(dtype, pl.Datetime) and dtype.time_zone else dates.read_moment
    read = (lambda text: dates.read_serial(text) or spelled(text)) if options.dates == "serial" else spelled
    return _Kind("a date", read, dates.whole_day if dtype == pl.Date else str, "dates")


def _read_boolean(text: str) -> dict[str, bool]:
    return {ANY: BOOLEANS[text.lower()]} if text.lower() in BOOLEANS else {}


def _read_json(text: str) -> dict[str, msgspec.Raw]:
    try:
        return {ANY: msgspec.json.decode(text, type=msgspec.Raw)}
    except (ValueError, RecursionError):
        return {}
