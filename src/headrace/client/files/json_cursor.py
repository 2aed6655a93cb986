"""Steps through a JSON document of any size, and gives each value's own text and line."""

import json
import re
from collections.abc import Iterator

from headrace.client.files.source import LONGEST, TOO_LONG, Source, Span
from headrace.errors import ConfigError

_TOKEN = re.compile(r"[^ \t\r\n\ufeff]")
_AHEAD = 1 << 16
# Only the extent of a value matters here: the gate judges its numbers and its text.
_scan = json.JSONDecoder(parse_int=str, parse_float=str, strict=False).raw_decode


class Cursor:
    def __init__(self, source: Source, span: Span) -> None:
        self.line = 1
        self._source = source
        self._pieces = source.pieces(span)
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """The first character of what comes next, or nothing at the end."""
        while not (token := _TOKEN.search(self._text, self._at)):
            self._advance(len(self._text.removesuffix("\r")))
            if not self._fill():
                return ""
        self._advance(token.start())
        return token[0]

    def value(self) -> str:
        self.peek()
        while True:
            try:
                _, end = _scan(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if not (cut_short and self._fill()):
                    self._advance(error.pos)
                    raise self._broken(error.msg.removesuffix(" at").lower()) from None
            except RecursionError:
                raise self._broken("nested too deeply") from None
            else:
                # A number at the end of what has been read may go on.
                if len(self._text) - end > 2 or not self._fill():
                    start = self._at
                    self._advance(end)
                    return self._text[start:end]

    def elements(self) -> Iterator[None]:
        """Stops before each element of a list, for the caller to read it."""
        return self._entries("[", "]")

    def members(self) -> Iterator[str]:
        """Stops after each key of an object, for the caller to read its value."""
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                raise self._broken("expecting a key in double quotes")
            key = _scan(self.value())[0]
            self._take(":")
            yield key

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._take(",")
        self._take(closing)

    def _take(self, character: str) -> None:
        if self.peek() != character:
            raise self._broken(f"expecting {character!r}")
        self._at += 1

    def _advance(self, end: int) -> None:
        passed = self._text[self._at : end]
        self.line += passed.count("\n") + passed.count("\r") - passed.count("\r\n")
        self._at = end

    def _fill(self) -> bool:
        """Reads as much again as is held, so that a long value is scanned only a few times."""
        held = len(self._text) - self._at
        if held > LONGEST:
            raise self._source.error(self.line, TOO_LONG)
        more, wanted = [], min(max(held, _AHEAD), LONGEST + 1 - held)
        while wanted > 0 and (piece := next(self._pieces, "")):
            more.append(piece)
            wanted -= len(piece)
        if more:
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)

    def _broken(self, cause: str) -> ConfigError:
        found = self._text[self._at : self._at + 40].strip()
        return self._source.error(
            self.line,
            f"not valid JSON: {cause} at {repr(found) if found else 'the end of the file'}. "
            "Correct it, or pass --format jsonl if each line is a record.",
        )
