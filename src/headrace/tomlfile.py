"""TOML files that users write, read so that every fault can be given a line."""

import re
import tomllib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from headrace.documents import Document, Location
from headrace.errors import ConfigError, Finding, InvalidFiles


@dataclass(frozen=True, repr=False)
class TomlDocument(Document):
    text: str

    def __repr__(self) -> str:
        return f"TomlDocument({self.file!r})"

    def finding(self, location: Location, message: str) -> Finding:
        """Points at the statement that first gives the deepest part of `location`."""
        line, _ = max(self._statements, key=lambda found: _depth(found[1], location), default=(1, None))
        return Finding(self.file, line, message)

    @cached_property
    def _statements(self) -> list[tuple[int, dict[str, Any]]]:
        """Each statement's first line, and the data up to its end: tomllib keeps no positions."""
        lines, start, found = self.text.split("\n"), 1, []
        for end in range(1, len(lines) + 1):
            try:
                found.append((start, tomllib.loads("\n".join(lines[:end]))))
            except tomllib.TOMLDecodeError:
                continue
            start = end + 1
        return found


def read_toml(root: Path, file: str) -> TomlDocument:
    """Reads `file`, which is relative to the workspace at `root`. An absent file is an empty one."""
    text = _read_text(root, file)
    try:
        return TomlDocument(file, tomllib.loads(text), None, text)
    except tomllib.TOMLDecodeError as error:
        position = re.search(r"at line (\d+)", str(error))
        line = int(position[1]) if position else len(text.splitlines())
        raise InvalidFiles([Finding(file, line, f"not valid TOML: {error}")]) from None


def _read_text(root: Path, file: str) -> str:
    try:
        return (root / file).read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidFiles([Finding(file, line, "not UTF-8 text; save the file as UTF-8")]) from None


def _depth(data: Any, location: Location) -> int:
    for depth, step in enumerate(location):
        if not isinstance(data, dict) or step not in data:
            return depth
        data = data[step]
    return len(location)
