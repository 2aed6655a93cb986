"""The standard's regular expressions (ECMA-262), run in linear time so that no value can stall a batch."""

import re
from collections.abc import Iterator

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
