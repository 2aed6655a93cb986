"""Dates and times that are kept as text, read by a pattern of Java's DateTimeFormatter."""

import re
from typing import NamedTuple

import polars as pl

from headrace.contracts.patterns import Unenforceable

_TOKEN = re.compile(r"'(?:[^']|'')*'|([A-Za-z])\1*|.", re.DOTALL)
_SECTION = re.compile(r"\[([^\[\]]*)\]")
_MOST_SECTIONS = 5
_OFFSET = ("(?:Z|[+-](?:[01][0-9]|2[0-3])(?::?[0-5][0-9])?)", "%#z")
_TWO, _SHORT, _SIXTY = "[0-9]{2}", "[0-9]{1,2}", "[0-5][0-9]"
# The standard itself writes YYYY and DD for the year and the day of the month, and T without quotes.
_READINGS = {
    "yyyy uuuu YYYY y u": ("[0-9]{4}", "%Y"),
    "yy uu YY": (_TWO, "%y"),
    "MMMM": ("[A-Z][a-z]+", "%B"),
    "MMM": ("[A-Z][a-z]{2}", "%b"),
    "MM": (_TWO, "%m"),
    "M": (_SHORT, "%m"),
    "DDD": ("[0-9]{3}", "%j"),
    "dd DD": (_TWO, "%d"),
    "d": (_SHORT, "%d"),
    "EEEE": ("[A-Z][a-z]+", "%A"),
    "E EE EEE": ("[A-Z][a-z]{2}", "%a"),
    "T": ("T", "T"),
    "HH": (_TWO, "%H"),
    "H": (_SHORT, "%H"),
    "hh": (_TWO, "%I"),
    "h": (_SHORT, "%I"),
    "a": ("[AP]M", "%p"),
    "mm": (_SIXTY, "%M"),
    "m": ("[0-5]?[0-9]", "%M"),
    "ss": (_SIXTY, "%S"),
    "s": ("[0-5]?[0-9]", "%S"),
    "SSS": ("[0-9]{3}", "%3f"),
    ".F": (r"(?:\.[0-9]{1,9})?", "%.f"),
    "X XX XXX x xx xxx Z ZZ ZZZ ZZZZZ": _OFFSET,
    **{f".{'S' * digits}": (rf"\.[0-9]{{{digits}}}", "%.f") for digits in range(1, 10)},
}
_LETTERS = {letters: reading for spellings, reading in _READINGS.items() for letters in spellings.split()}
# `.F` is ours: a fraction of any length, or none.
ISO = {"date": "yyyy-MM-dd", "time": "HH:mm[:ss.F][XXX]", "timestamp": "yyyy-MM-dd'T'HH:mm[:ss.F][XXX]"}


class Reading(NamedTuple):
    """Microseconds, since 1970 or since midnight; null where the text is not of that sort."""

    zoned: pl.Expr
    local: pl.Expr

    @property
    def readable(self) -> pl.Expr:
        return self.zoned.is_not_null() | self.local.is_not_null()


def read(text: pl.Expr, pattern: str) -> Reading:
    """Raises Unenforceable for a pattern that we cannot follow."""
    if pattern.count("[") > _MOST_SECTIONS:
        raise Unenforceable(f"the format has more than {_MOST_SECTIONS} optional sections")
    nothing = [pl.lit(None, pl.Int64)]
    found: dict[bool, list[pl.Expr]] = {True: [], False: []}
    for variant in _variants(pattern):
        regex, spelling = _translate(variant)
        _try(spelling)
        found["%#z" in spelling].append(_parse(pl.when(text.str.contains(regex)).then(text), spelling))
    return Reading(pl.coalesce(found[True] or nothing), pl.coalesce(found[False] or nothing))


def _variants(pattern: str) -> list[str]:
    """The pattern with and without each optional section."""
    section = _SECTION.search(pattern)
    if section is None:
        return [pattern]
    before, after = pattern[: section.start()], pattern[section.end() :]
    return list(dict.fromkeys(_variants(before + section[1] + after) + _variants(before + after)))


def _translate(pattern: str) -> tuple[str, str]:
    """A regex for the exact shape, since strptime is lenient, and the format for strptime."""
    parts = []
    for match in re.finditer(rf"\.S+|\.F|{_TOKEN.pattern}", pattern, re.DOTALL):
        token = match[0]
        if token in _LETTERS:
            parts.append(_LETTERS[token])
        elif match[1] or token in "[]'":
            raise Unenforceable(f"the format has {token}, which Headrace cannot read")
        else:
            plain = token[1:-1].replace("''", "'") or "'" if token.startswith("'") else token
            parts.append((pl.escape_regex(plain), plain.replace("%", "%%")))
    return f"^{''.join(regex for regex, _ in parts)}$", "".join(spelling for _, spelling in parts)


def _try(spelling: str) -> None:
    try:
        pl.select(_parse(pl.lit(""), spelling))
    except pl.exceptions.PolarsError:
        raise Unenforceable("the format mixes parts that Headrace cannot read together") from None


def _parse(text: pl.Expr, spelling: str) -> pl.Expr:
    """Fills in what the format leaves out, as strptime needs a whole date and time."""
    if "%I" in spelling and "%p" not in spelling:
        raise Unenforceable("the format has the hour hh but no AM or PM; write HH for hours up to 23")
    dated = re.search("%[YymbBdj]", spelling)
    for given, directive, default in (
        ("Yy", "%Y", "2000" if dated else "1970"),
        ("mbBj", "%m", "01"),
        ("dj", "%d", "01"),
        ("HI", "%H", "00"),
        ("M", "%M", "00"),
    ):
        if not re.search(f"%[{given}]", spelling):
            text, spelling = text + pl.lit(f" {default}"), f"{spelling} {directive}"
    return text.str.to_datetime(spelling, time_unit="us", strict=False, cache=False).to_physical()
