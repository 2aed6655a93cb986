"""Numbers as people write them."""

import re
from decimal import Decimal

_SIGNS = str.maketrans("\u2212\u2013\uff0d\u00a0\u202f\u2009\u2019\uff0e\uff0c", "---   '.,")
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
_CURRENCY = re.compile(r"^([-+(]?)([$€£¥₹])\s?|\s?([$€£¥₹])$")
# From here on a spreadsheet rounds a whole number to a form such as 1.23E+11.
_ROUNDED = 10**11


def _pattern(point: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"(?!0)\d{{1,3}}(?P<group>[{thousands} '])(?:\d{{3}}(?P=group))*\d{{3}}"
    lakhs = rf"(?!0)\d\d?(?:[{thousands}]\d\d)+[{thousands}]\d{{3}}"
    return re.compile(
        rf"(?P<sign>[+-]?)(?=[{point}]?\d)(?P<whole>\d*|{grouped}|{lakhs})"
        rf"(?:[{point}](?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d{{1,3}})?"
    )


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def read_number(text: str) -> dict[str, Decimal]:
    """What the text means under each decimal mark that can read it."""
    if not text.isascii():
        text = text.translate(_SIGNS)
    if text.endswith((")", "-")) and (negative := _NEGATIVE.fullmatch(text)):
        text = "-" + (negative[1] or negative[2])
    return {mark: _value(match) for mark, form in _PATTERNS.items() if (match := form.fullmatch(text))}


def split_currency(text: str) -> tuple[str, str]:
    """The amount, and its currency sign if it has one."""
    if match := _CURRENCY.search(text):
        return (match[1] or "") + text[: match.start()] + text[match.end() :], match[2] or match[3]
    return text, ""


def _value(match: re.Match[str]) -> Decimal:
    sign, whole, _, fraction, exponent = match.groups("")
    digits = whole if whole.isdecimal() else re.sub(r"\D", "", whole)
    return Decimal(f"{sign}{digits}.{fraction}{exponent}")


def whole_number(number: Decimal) -> int | None:
    """None if the number has a fraction, or an exponent that may stand for lost digits."""
    if number.adjusted() > 40 or number != int(number):
        return None
    rounded = abs(int(number)) >= _ROUNDED and int(number.as_tuple().exponent) > 0
    return None if rounded else int(number)
