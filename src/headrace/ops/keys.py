"""Kafka keys as operators see them and type them."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from headrace.config.settings import RegistrySettings
from headrace.contracts.display import RecordDisplay, plain_rows
from headrace.schemas.envelope import Headers
from headrace.schemas.key_decoder import KeyDecoder

_as_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_as_sorted_json = json.JSONEncoder(sort_keys=True).encode
#: How a terminal or JSON shows a byte that is not text.
_ESCAPED_BYTE = re.compile(rb"(?:\\{1,2}x|\\u00)([0189a-f][0-9a-f]|7f)|\\([bfnrt])")


class KeyDisplay:
    """Neither decodes nor searches the keys that `display` masks. Raises Unreachable if the registry is."""

    def __init__(self, display: RecordDisplay, registry: RegistrySettings, raw_topic: str) -> None:
        self._display = display
        self._decoder = KeyDecoder(registry, raw_topic, partial(plain_rows, personal=()))

    def shown(self, keys: Sequence[bytes | None], headers: Sequence[Headers]) -> list[str | None]:
        decoded = {} if self._display.personal else self._decoder.decode(keys, headers)
        return [
            _text(decoded[at]) if at in decoded else self._display.key(key) for at, key in enumerate(keys)
        ]

    def matching(
        self, typed: Collection[bytes], keys: Sequence[bytes | None], headers: Sequence[Headers]
    ) -> set[int]:
        """The positions of the keys that have these bytes, are shown so, or have that as their only field."""
        if self._display.personal:
            return set()
        plain, texts = {*typed, *map(_unescaped, typed)}, {one.decode(errors="replace") for one in typed}
        found, objects = {at for at, key in enumerate(keys) if key in plain}, set()
        for text in texts:
            with suppress(ValueError, RecursionError):
                objects.add(_as_sorted_json(json.loads(text)))
        for at, value in self._decoder.decode(keys, headers).items():
            if isinstance(value, dict) and objects and _as_sorted_json(value) in objects:
                found.add(at)
            only = next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else value
            if _text(only) in texts:
                found.add(at)
        return found


def _text(value: Any) -> str:
    return value if isinstance(value, str) else _as_json(value)


def _unescaped(typed: bytes) -> bytes:
    """A binary key from the text that shows it. Without a byte in hexadecimal, a backslash is only that."""
    if not any(found[1] for found in _ESCAPED_BYTE.finditer(typed)):
        return typed
    letters = dict(zip(b"bfnrt", b"\b\f\n\r\t", strict=True))
    return _ESCAPED_BYTE.sub(lambda one: bytes([int(one[1], 16) if one[1] else letters[one[2][0]]]), typed)
