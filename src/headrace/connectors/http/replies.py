"""Turns an API's reply into its JSON, or into a transient or permanent error."""

import codecs
import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import msgspec

from headrace.connectors.config.paths import find, steps
from headrace.connectors.config.secrets import Secrets
from headrace.connectors.errors import BadReply, CredentialsRefused, RequestRefused, TransientError, one_line
from headrace.connectors.http.transport import HttpReply

# A number with a fraction stays as it was written, so that it keeps every digit.
_decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode
_RATE_LIMITED = re.compile(r"rate.?limit|throttl|too many requests", re.IGNORECASE)
_NOT_SUPPORTED = (501, 505)
_SURROGATES = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))", re.IGNORECASE)


def parse(reply: HttpReply, secrets: Secrets) -> Any:
    """The JSON of a reply that succeeded. Raises TransientError or a PermanentError for any other."""
    if not 200 <= reply.status < 300:
        raise _failure(reply, secrets)
    try:
        return _decode(_well_formed(reply.body.removeprefix(codecs.BOM_UTF8)))
    except RecursionError:
        raise BadReply("the reply's JSON is nested too deeply to read") from None
    except ValueError as error:  # what a proxy's maintenance page or a reply cut short looks like
        if _holds_nan(reply.body):
            raise BadReply(
                "the reply holds NaN or Infinity, which JSON lacks; skip the page, or use a Python source"
            ) from None
        # Quote only an HTML page, since anything else may hold items.
        is_html = reply.body.lstrip().lower().startswith((b"<!doctype html", b"<html"))
        quoted = f": {_shown(_excerpt(reply.body, secrets, 60), secrets)}" if is_html else ""
        raise TransientError(f"the reply is not JSON ({error}){quoted}") from None


def check_success(body: Any, expect: Mapping[str, Any] | None, items: str, secrets: Secrets) -> None:
    """Raises for a failure that came with status 200."""
    if expect is not None:
        failures = {path: find(body, path) for path, value in expect.items() if find(body, path) != value}
    elif isinstance(body, dict):
        failures = {key: False for key in ("ok", "success") if body.get(key) is False}
        errors = (key for key in ("error", "errors") if body.get(key) and (key,) != steps(items)[:1])
        failures |= {key: body[key] for key in errors}
    else:
        return
    if failures:
        quoted = _excerpt(msgspec.json.encode(failures), secrets)
        shown = _shown(quoted, secrets)
        if _RATE_LIMITED.search(quoted):
            raise TransientError(f"the API limits the rate: {shown}")
        raise RequestRefused(f"the reply reports a failure: {shown}; check the request, or set expect")


def _excerpt(body: bytes, secrets: Secrets, length: int = 300) -> str:
    """Redacts before it cuts, so that no half of a secret is left."""
    text = secrets.redact(body[:65_536].decode(errors="replace"))[:length]
    return " ".join(one_line(text).split())


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds to wait, by Retry-After or X-RateLimit-Reset. None if neither can be read."""
    value = headers.get("retry-after", "")
    if (seconds := _number(value)) is not None:
        return seconds
    if (date := _date(value)) is not None:
        return max(date - _server_time(headers), 0)
    if _quota_is_spent(headers) and (reset := _number(headers.get("x-ratelimit-reset", ""))) is not None:
        return max(reset - _server_time(headers), 0) if reset > 1e9 else reset
    return None


def _shown(quoted: str, secrets: Secrets) -> str:
    return "***, which `headrace connector test --reveal` shows" if secrets.personal else quoted


def _holds_nan(text: bytes) -> bool:
    found: list[str] = []
    with suppress(ValueError, RecursionError):
        json.loads(text, parse_constant=found.append)
    return bool(found)


def _well_formed(text: bytes) -> bytes:
    """Replaces half a surrogate pair, as in text cut in mid-emoji, with U+FFFD. It would fail the page."""
    return _SURROGATES.sub(lambda match: rb"\ufffd" if match[1] else match[0], text)


def _failure(reply: HttpReply, secrets: Secrets) -> Exception:
    status, quoted = reply.status, _excerpt(reply.body, secrets)
    message = f"HTTP {status} ({_shown(quoted, secrets)})" if quoted else f"HTTP {status}"
    limited = "retry-after" in reply.headers or _quota_is_spent(reply.headers) or _RATE_LIMITED.search(quoted)
    server_error = status >= 500 and status not in _NOT_SUPPORTED
    if status in (408, 425, 429) or server_error or (status == 403 and limited):
        return TransientError(message, retry_after(reply.headers))
    if status in (401, 403, 407):
        return CredentialsRefused(f"{message}; check the credentials and their rights")
    return RequestRefused(f"{message}; check the address and its parameters")


def _quota_is_spent(headers: Mapping[str, str]) -> bool:
    return headers.get("x-ratelimit-remaining") == "0"


def _server_time(headers: Mapping[str, str]) -> float:
    return _date(headers.get("date", "")) or time.time()


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) and number >= 0 else None


def _date(text: str) -> float | None:
    try:
        return mktime_tz(parts) if (parts := parsedate_tz(text)) else None
    except (ValueError, OverflowError):
        return None
