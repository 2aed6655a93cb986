"""TOML files that users write, read so that every fault can be given a line."""

import re
import tomllib
import unicodedata
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from headrace.documents import Document, Location, read_text
from headrace.errors import ConfigError, Finding, InvalidFiles

_LARGEST = 256 * 2**10
_TOO_DEEP = "cannot be read: it is nested more than 100 levels deep; flatten it"
#: tomllib takes time and memory by the square of a dotted key's parts.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+')[ \t]*){100}""")
_MAY_CLOSE = re.compile(r"]|\"{3}|'{3}")


@dataclass(frozen=True, repr=False)
class TomlDocument(Document):
    text: str

    def __repr__(self) -> str:
        return f"TomlDocument({self.file!r})"

    def finding(self, location: Location, message: str) -> Finding:
        """Points at the statement that first gives the deepest part of `location`."""
        lines, ends = self.text.split("\n"), self._ends
        first = bisect_left(
            ends,
            _depth(self.data, location),
            key=lambda end: _depth(tomllib.loads("\n".join(lines[:end])), location),
        )
        return Finding(self.file, ends[first - 1] + 1 if first else 1, message)

    @cached_property
    def _ends(self) -> list[int]:
        """Each statement's last line: tomllib keeps no positions."""
        lines, start, ends = self.text.split("\n"), 0, []
        for end, line in enumerate(lines, 1):
            if end == start + 1 or _MAY_CLOSE.search(line):
                with suppress(tomllib.TOMLDecodeError):
                    tomllib.loads("\n".join(lines[start:end]))
                    ends.append(start := end)
        return ends


def read_toml(root: Path, file: str) -> TomlDocument:
    """Reads `file`, which is relative to the workspace at `root`. An absent file is an empty one."""
    text = _read_text(root, file)
    if key := _DEEP_KEY.search(text):
        raise InvalidFiles([Finding(file, text.count("\n", 0, key.start()) + 1, _TOO_DEEP)])
    try:
        return TomlDocument(file, tomllib.loads(text), None, text)
    except tomllib.TOMLDecodeError as error:
        position = re.search(r"at line (\d+)", str(error))
        line = int(position[1]) if position else text.rstrip().count("\n") + 1
        hint = _lookalike_hint(text.split("\n")[line - 1])
        raise InvalidFiles([Finding(file, line, f"not valid TOML: {error}{hint}")]) from None
    except RecursionError:
        raise InvalidFiles([Finding(file, 1, _TOO_DEEP)]) from None
    except ValueError:
        raise InvalidFiles([Finding(file, 1, "cannot be read: a number is too long; quote it")]) from None


def _lookalike_hint(line: str) -> str:
    """Text pasted from a page brings spaces and quotes that look right."""
    found = re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d]", line)
    return f"; retype the {unicodedata.name(found[0]).lower()} in this line" if found else ""


def _read_text(root: Path, file: str) -> str:
    try:
        return read_text(root / file, file, _LARGEST)
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None


def _depth(data: Any, location: Location) -> int:
    for depth, step in enumerate(location):
        if not isinstance(data, dict) or step not in data:
            return depth
        data = data[step]
    return len(location)
