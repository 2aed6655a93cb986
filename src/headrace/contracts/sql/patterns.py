"""The standard's regular expressions (ECMA-262), run in linear time so that no value can stall a batch.

Dates and times that are kept as text, read by a pattern of Java's DateTimeFormatter.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

_TOKEN = re.compile(r"\\[pPux]\{[^}]*\}|\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|\{\d+,?\d*\}|.", re.DOTALL)
_LONGEST, _MOST_LOOK_AHEADS = 20_000, 50
_CLASSES = {
    r"\d": "[0-9]",
    r"\D": "[^0-9]",
    r"\w": "[0-9A-Za-z_]",
    r"\W": "[^0-9A-Za-z_]",
    r"\<": "<",
    r"\>": ">",
    r"\0": r"\x00",
}
_OUTSIDE = _CLASSES | {
    r"\b": r"(?-u:\b)",
    r"\B": r"(?-u:\B)",
    "{": r"\{",
    "[^]": "(?s:.)",
    ".": r"[^\n\r\u2028\u2029]",
}
_INSIDE = _CLASSES | {"[": r"\[", "&": r"\&", "~": r"\~", r"\b": r"\x08"}


class Unenforceable(ValueError):
    """The contract is valid, but the gate cannot hold records to this part of it."""


def matches(text: pl.Expr, pattern: str) -> pl.Expr:
    """Whether `pattern` occurs in `text`. Raises ValueError if it is broken."""
    if len(pattern) > _LONGEST:
        raise ValueError(f"the pattern is longer than {_LONGEST:,} characters; shorten it")
    tokens = _TOKEN.findall(pattern)
    if tokens.count("(?=") + tokens.count("(?!") > _MOST_LOOK_AHEADS:
        raise ValueError(f"the pattern has more than {_MOST_LOOK_AHEADS} look-aheads; merge some")
    conditions = []
    while tokens[:2] in (["^", "(?="], ["^", "(?!"]) and "|" not in dict(_top_level(tokens)).values():
        end = next((at for at, token in _top_level(tokens) if token == ")"), None)
        if end is None:
            raise ValueError("the pattern is broken: unclosed group; close it")
        ahead = _contains(text, ["^", "(", *tokens[2:end], ")"])
        conditions.append(ahead if tokens[1] == "(?=" else ~ahead)
        tokens = ["^", *tokens[end + 1 :]]
    return pl.all_horizontal(*conditions, _contains(text, tokens)) if conditions else _contains(text, tokens)


def _top_level(tokens: list[str]) -> Iterator[tuple[int, str]]:
    depth = 0
    for at, token in enumerate(tokens):
        depth += token.startswith("(") - (token == ")")
        if depth == 0:
            yield at, token


def _contains(text: pl.Expr, tokens: list[str]) -> pl.Expr:
    regex = "".join(map(_translate, tokens))
    try:
        pl.Series([""]).str.contains(regex)
    except pl.exceptions.PolarsError as error:
        reason = next(iter(re.findall(r"^error: (.*)", str(error), re.MULTILINE)), "it is too large")
        if "look-around" in reason or "backreferences" in reason:
            raise Unenforceable(
                "the pattern has a back-reference or a look-around (other than a look-ahead right after ^), "
                "which could stall a stream; rewrite it without"
            ) from None
        raise ValueError(f"the pattern is broken: {reason}; mend it, with \\ before a literal sign") from None
    return text.str.contains(regex)


def _translate(token: str) -> str:
    """Rust's classes are Unicode where JavaScript's are ASCII, and its brackets nest."""
    if token in _OUTSIDE or not token.startswith("["):
        return _OUTSIDE.get(token, token)
    return "[" + re.sub(r"\\.|.", lambda part: _INSIDE.get(part[0], part[0]), token[1:], flags=re.DOTALL)


_DATE_TOKEN = re.compile(r"'(?:[^']|'')*'|([A-Za-z])\1*|.", re.DOTALL)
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


class ParsedTime(NamedTuple):
    """Microseconds, since 1970 or since midnight; null where the text is not of that sort."""

    zoned: pl.Expr
    local: pl.Expr

    @property
    def readable(self) -> pl.Expr:
        return self.zoned.is_not_null() | self.local.is_not_null()


def parse_time_column(text: pl.Expr, pattern: str) -> ParsedTime:
    """Raises Unenforceable for a pattern that we cannot follow."""
    if pattern.count("[") > _MOST_SECTIONS:
        raise Unenforceable(f"the format has more than {_MOST_SECTIONS} optional sections")
    nothing = [pl.lit(None, pl.Int64)]
    found: dict[bool, list[pl.Expr]] = {True: [], False: []}
    for variant in _variants(pattern):
        regex, spelling = _translate_date_format(variant)
        _try(spelling)
        found["%#z" in spelling].append(_parse(pl.when(text.str.contains(regex)).then(text), spelling))
    return ParsedTime(pl.coalesce(found[True] or nothing), pl.coalesce(found[False] or nothing))


def _variants(pattern: str) -> list[str]:
    """The pattern with and without each optional section."""
    section = _SECTION.search(pattern)
    if section is None:
        return [pattern]
    before, after = pattern[: section.start()], pattern[section.end() :]
    return list(dict.fromkeys(_variants(before + section[1] + after) + _variants(before + after)))


def _translate_date_format(pattern: str) -> tuple[str, str]:
    """A regex for the exact shape, since strptime is lenient, and the format for strptime."""
    parts = []
    for match in re.finditer(rf"\.S+|\.F|{_DATE_TOKEN.pattern}", pattern, re.DOTALL):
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
