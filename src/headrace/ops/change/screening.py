"""Keeping secrets out of the audit topic, from which nothing can be removed."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl

from headrace.documents import Location, parse_document
from headrace.errors import Finding, InvalidFiles
from headrace.governance.resources import is_entry

_NAME = r"(?:authorization|cookie|passw(?:or)?d|secret|token|credentials?|(?:api|access|secret).?key)"
_SECRET_NAME = re.compile(rf"{_NAME}$|^(?:key|sig|signature)$", re.IGNORECASE)
_ASSIGNED = re.compile(
    rf"""{_NAME}["']?\s*[=:]\s*b?["'](?:Bearer |Basic )?[\w+/=.-]{{12,}}["']""", re.IGNORECASE
)
_LOGIN = re.compile(r"://[^/\s:@]*:(?!\$?\{)[^/\s@]+@")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----")
_ADVICE = "this looks like a secret, and the audit keeps files for ever; take it from a ${VARIABLE}"


def require_no_secrets(files: Mapping[str, str | None]) -> None:
    """Raises InvalidFiles. It goes by names and shapes, so it cannot find every secret."""
    if findings := [one for path, text in files.items() if text for one in _suspects(path, text)]:
        raise InvalidFiles(findings)


def _suspects(path: str, text: str) -> Iterator[Finding]:
    patterns = (_LOGIN, _PRIVATE_KEY, _ASSIGNED) if path.endswith(".py") else (_LOGIN, _PRIVATE_KEY)
    for match in (match for pattern in patterns for match in pattern.finditer(text)):
        yield Finding(path, text.count("\n", 0, match.start()) + 1, _ADVICE)
    if path.startswith("connectors/") and is_entry(path):
        document = parse_document(text, path)
        data = document.data if isinstance(document.data, dict) else {}
        sent = {key: data.get(key) for key in ("query", "headers", "body", "options", "graphql")}
        sent["url"] = dict(parse_qsl(str(data.get("url")).partition("?")[2]))
        yield from (document.finding(place, _ADVICE) for place in _literals(sent, []))


def _literals(value: Any, place: Location) -> Iterator[Location]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(inner, str) and inner and "${" not in inner and _SECRET_NAME.search(str(key)):
                yield [*place, key]
            yield from _literals(inner, [*place, key])
