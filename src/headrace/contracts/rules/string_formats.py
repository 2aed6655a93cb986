"""The named formats of strings."""

import polars as pl

from headrace.config.documents import suggestion
from headrace.contracts.sql import patterns
from headrace.contracts.sql.patterns import Unenforceable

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
_LONGEST = {"hostname": 253, "email": 254}
_MOMENTS = {"date": "date", "time": "time", "date-time": "timestamp"}
ANY_TEXT = ("password", "binary")


def has_format(text: pl.Expr, name: str) -> pl.Expr:
    """Raises Unenforceable for a name that we do not know: the standard allows any."""
    if name in _MOMENTS:
        return text.is_null() | patterns.parse_time_column(text, patterns.ISO[_MOMENTS[name]]).readable
    if name not in _SHAPES:
        known = [*_SHAPES, *_MOMENTS, *ANY_TEXT]
        raise Unenforceable(f"{name} is not a known format{suggestion(name, known) or '; use a pattern'}")
    shaped = text.str.contains(f"^(?:{_SHAPES[name]})$")
    return shaped & (text.str.len_bytes() <= _LONGEST[name]) if name in _LONGEST else shaped
