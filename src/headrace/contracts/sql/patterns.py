"""Matches a text column against a regular expression, a date format or a named format such as `email`.

The standard's regular expressions are ECMA-262, and its date formats those of Java's DateTimeFormatter. Both
are translated for Polars, whose matching takes linear time, so that no value can stall a batch.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from headrace.config.documents import suggestion

_TOKEN = re.compile(r"\\[pPux]\{[^}]*\}|\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|\{\d+,?\d*\}|.", re.DOTALL)
_MAX_LENGTH, _MAX_LOOK_AHEADS = 20_000, 50
_CLASSES = {
    r"\d": "[0-9]",
    r"\D": "[^0-9]",
    r"\w": "[0-9A-Za-z_]",
    r"\W": "[^0-9A-Za-z_]",
    r"\<": "<",
    r"\>": ">",
    r"\0": r"\x00",
}
# What to write for a token outside square brackets, and inside them.
_OUTSIDE = _CLASSES | {
    r"\b": r"(?-u:\b)",
    r"\B": r"(?-u:\B)",
    "{": r"\{",
    "[^]": "(?s:.)",
    ".": r"[^\n\r\u2028\u2029]",
}
_INSIDE = _CLASSES | {"[": r"\[", "&": r"\&", "~": r"\~", r"\b": r"\x08"}

_DATE_TOKEN = re.compile(r"'(?:[^']|'')*'|([A-Za-z])\1*|.", re.DOTALL)
_SECTION = re.compile(r"\[([^\[\]]*)\]")
_MAX_SECTIONS = 5
_OFFSET = ("(?:Z|[+-](?:[01][0-9]|2[0-3])(?::?[0-5][0-9])?)", "%#z")
_TWO, _SHORT, _SIXTY = "[0-9]{2}", "[0-9]{1,2}", "[0-5][0-9]"
# For each run of letters in a date format: a regex for its shape, and its strptime directive.
# The standard itself writes YYYY and DD for the year and the day of the month, and T without quotes.
_DATE_FIELDS = {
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
_LETTERS = {letters: pair for spellings, pair in _DATE_FIELDS.items() for letters in spellings.split()}
# `.F` is Headrace's own addition: a fraction of any length, or none.
ISO = {"date": "yyyy-MM-dd", "time": "HH:mm[:ss.F][XXX]", "timestamp": "yyyy-MM-dd'T'HH:mm[:ss.F][XXX]"}

_HEX = "[0-9A-Fa-f]"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_URI_TEXT = rf"(?:[A-Za-z0-9._~:/?#\[\]@!$&'()*+,;=-]|%{_HEX}{{2}})"
_SCHEME = "[A-Za-z][A-Za-z0-9+.-]*:"


def _ipv6() -> str:
    """Eight groups, or fewer around one `::`; the last two may be written as an IPv4 address."""
    group = f"{_HEX}{{1,4}}"
    last_two = f"(?:{group}:{group}|{_IPV4})"
    tails = ["", group, *(f"(?:{group}:){{{count}}}{last_two}" for count in range(6))]
    heads = [*(f"(?:{group}(?::{group}){{0,{more}}})?" for more in range(6, -1, -1)), ""]
    shortened = (f"{head}::{tail}" for head, tail in zip(heads, tails, strict=True))
    return "|".join([f"(?:{group}:){{6}}{last_two}", *shortened])


_SHAPES = {
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_LABEL}(?:\.{_LABEL})+",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"{_SCHEME}{_URI_TEXT}*",
    "url": f"{_SCHEME}//{_URI_TEXT}+",
    "uri-reference": f"{_URI_TEXT}*",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*\.?",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "byte": "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
}
_MAX_BYTES = {"hostname": 253, "email": 254}
_TIME_FORMATS = {"date": "date", "time": "time", "date-time": "timestamp"}
#: The named formats that any text has.
ANY_TEXT = ("password", "binary")


class Unenforceable(ValueError):
    """The contract is valid, but the gate cannot enforce this part of it."""


class ParsedTime(NamedTuple):
    """Microseconds since 1970 or since midnight: `zoned` for text with an offset, `local` for the rest."""

    zoned: pl.Expr
    local: pl.Expr

    @property
    def readable(self) -> pl.Expr:
        return self.zoned.is_not_null() | self.local.is_not_null()


def matches(text: pl.Expr, pattern: str) -> pl.Expr:
    """Whether `pattern` occurs in `text`. Raises ValueError if it is broken, or Unenforceable."""
    if len(pattern) > _MAX_LENGTH:
        raise ValueError(f"the pattern is longer than {_MAX_LENGTH:,} characters; shorten it")
    tokens = _TOKEN.findall(pattern)
    if tokens.count("(?=") + tokens.count("(?!") > _MAX_LOOK_AHEADS:
        raise ValueError(f"the pattern has more than {_MAX_LOOK_AHEADS} look-aheads; merge some")
    conditions = []
    # Polars has no look-ahead, so each one at the start becomes a condition of its own.
    while tokens[:2] in (["^", "(?="], ["^", "(?!"]) and "|" not in dict(_top_level(tokens)).values():
        end = next((at for at, token in _top_level(tokens) if token == ")"), None)
        if end is None:
            raise ValueError("the pattern is broken: unclosed group; close it")
        ahead = _contains(text, ["^", "(", *tokens[2:end], ")"])
        conditions.append(ahead if tokens[1] == "(?=" else ~ahead)
        tokens = ["^", *tokens[end + 1 :]]
    return pl.all_horizontal(*conditions, _contains(text, tokens)) if conditions else _contains(text, tokens)


def has_format(text: pl.Expr, name: str) -> pl.Expr:
    """Raises Unenforceable for an unknown name, since the standard allows any."""
    if name in _TIME_FORMATS:
        return text.is_null() | parse_time_column(text, ISO[_TIME_FORMATS[name]]).readable
    if name not in _SHAPES:
        known = [*_SHAPES, *_TIME_FORMATS, *ANY_TEXT]
        raise Unenforceable(f"{name} is not a known format{suggestion(name, known) or '; use a pattern'}")
    shaped = text.str.contains(f"^(?:{_SHAPES[name]})$")
    return shaped & (text.str.len_bytes() <= _MAX_BYTES[name]) if name in _MAX_BYTES else shaped


def parse_time_column(text: pl.Expr, pattern: str) -> ParsedTime:
    """Text that does not fit the date format gives null. Raises Unenforceable for an unsupported one."""
    if pattern.count("[") > _MAX_SECTIONS:
        raise Unenforceable(f"the format has more than {_MAX_SECTIONS} optional sections")
    nothing = [pl.lit(None, pl.Int64)]
    found: dict[bool, list[pl.Expr]] = {True: [], False: []}
    for variant in _variants(pattern):
        regex, directives = _translate_date_format(variant)
        try:
            pl.select(_strptime(pl.lit(""), directives))
        except pl.exceptions.PolarsError:
            raise Unenforceable("the format mixes parts that Headrace cannot read together") from None
        found["%#z" in directives].append(_strptime(pl.when(text.str.contains(regex)).then(text), directives))
    return ParsedTime(pl.coalesce(found[True] or nothing), pl.coalesce(found[False] or nothing))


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
    return f"^{''.join(regex for regex, _ in parts)}$", "".join(directive for _, directive in parts)


def _strptime(text: pl.Expr, directives: str) -> pl.Expr:
    """Fills in what the format leaves out, as strptime needs a whole date and time."""
    if "%I" in directives and "%p" not in directives:
        raise Unenforceable("the format has the hour hh but no AM or PM; write HH for hours up to 23")
    dated = re.search("%[YymbBdj]", directives)
    for given, directive, default in (
        ("Yy", "%Y", "2000" if dated else "1970"),
        ("mbBj", "%m", "01"),
        ("dj", "%d", "01"),
        ("HI", "%H", "00"),
        ("M", "%M", "00"),
    ):
        if not re.search(f"%[{given}]", directives):
            text, directives = text + pl.lit(f" {default}"), f"{directives} {directive}"
    return text.str.to_datetime(directives, time_unit="us", strict=False, cache=False).to_physical()
