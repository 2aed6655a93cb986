"""Reads the YAML, TOML and text files that users write, within limits, so that every fault has a line."""

import difflib
import io
import re
import tomllib
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from headrace.core.errors import ConfigError, Finding, InvalidFiles

Location = Sequence[str | int]

MAX_FILE_BYTES = 4 * 2**20
_MOST_VALUES = 200_000
_MOST_TEXT = 16_000_000
_LONGEST_INTEGER = 1_000
_DEEPEST = 100
_TOO_DEEP = f"it is nested more than {_DEEPEST} levels deep, or an alias refers to itself"
_TOO_LONG = f"it has more than {_MOST_TEXT:,} characters once its aliases are written out"
_TOO_MANY = f"it has more than {_MOST_VALUES:,} values once its aliases are written out; split it"

_MAX_TOML_BYTES = 256 * 2**10
_TOML_TOO_DEEP = "cannot be read: it is nested more than 100 levels deep; flatten it"
#: tomllib takes time and memory by the square of a dotted key's parts.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+')[ \t]*){100}""")
_MAY_CLOSE = re.compile(r"]|\"{3}|'{3}")


class Section(BaseModel):
    """A part of a user's file: immutable, with camelCase keys, and no key that we do not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", alias_generator=to_camel)


ModelT = TypeVar("ModelT", bound=BaseModel)


class _TextDateConstructor(SafeConstructor):
    """Leaves dates as text. YAML 1.2 already does so for `NO` and `on`."""


_TextDateConstructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
_TextDateConstructor.add_constructor(
    "tag:yaml.org,2002:value", SafeConstructor.construct_yaml_str
)  # a bare =


class _BoundedComposer(Composer):
    """Gives up at a limit, since composing the rest of a dense file could take minutes."""

    _count = _level = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._count += 1
        if self._count > _MOST_VALUES or self._level > _DEEPEST:
            raise ValueError(_TOO_DEEP if self._level > _DEEPEST else _TOO_MANY)
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        return node


@dataclass(frozen=True)
class Document:
    """A parsed file. `data` holds plain values; `finding` maps a path of keys back to a line."""

    file: str
    data: Any
    root: Node | None

    def finding(self, location: Location, message: str) -> Finding:
        """Points at the deepest part of `location` that the file has."""
        lines = [0, *(line for line, _ in self._follow(location))]
        return Finding(self.file, lines[-1] + 1, message)

    def written(self, location: Location) -> str | None:
        """A single value as it was typed, before YAML made a number of it."""
        nodes = [node for _, node in self._follow(location)]
        found = nodes[-1] if nodes and len(nodes) == len(location) else None
        return str(found.value) if isinstance(found, ScalarNode) else None

    def _follow(self, location: Location) -> Iterator[tuple[int, Node]]:
        """Steps that the file lacks are passed over: Pydantic puts the names of types among them."""
        node = self.root
        for step in location:
            if isinstance(node, MappingNode):
                # Keys from a merge come first, and the mapping's own override them.
                for key, value in reversed(node.value):
                    if key.value == str(step):
                        node = value
                        yield key.start_mark.line, value
                        break
            elif isinstance(node, SequenceNode) and isinstance(step, int) and step < len(node.value):
                node = node.value[step]
                yield node.start_mark.line, node

    def parse(self, model: type[ModelT]) -> ModelT:
        """Raises InvalidFiles with every key that does not fit the model."""
        return self.parse_part(model, self.data, ())

    def parse_part(self, model: type[ModelT], data: Any, at: Location) -> ModelT:
        """As `parse`, for the `data` that the file has at `at`."""
        try:
            return model.model_validate(data)
        except ValidationError as error:
            faults: list[Any] = [{**fault, "loc": (*at, *fault["loc"])} for fault in error.errors()]
            findings = [self.finding(one["loc"], describe_fault(one, model)) for one in faults]
            raise InvalidFiles(findings) from None


def parse_document(source: str | bytes, file: str) -> Document:
    """Raises InvalidFiles for anything but one YAML document of a sane size."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer, yaml.Constructor = _BoundedComposer, _TextDateConstructor
    try:
        _require_size(source, file)
        root = yaml.compose(source)
        _check_limits(root)
        return Document(file, None if root is None else yaml.constructor.construct_document(root), root)
    except YAMLError as error:
        raise InvalidFiles([_syntax_fault(error, source, file)]) from None
    except RecursionError:
        raise InvalidFiles([Finding(file, 1, f"cannot be read: {_TOO_DEEP}")]) from None
    except (ValueError, TypeError, LookupError, OverflowError, AssertionError) as error:
        raise InvalidFiles([Finding(file, 1, f"cannot be read: {error}")]) from None


def _check_limits(root: Node | None) -> None:
    """Counts with aliases written out, since a few lines of them can stand for billions of values."""
    pending, count, text = [(root, 0)], 0, 0
    while pending:
        node, depth = pending.pop()
        count += 1
        if depth > _DEEPEST:
            raise ValueError(_TOO_DEEP)
        if count > _MOST_VALUES:
            raise ValueError(_TOO_MANY)
        if isinstance(node, ScalarNode):
            if (text := text + len(node.value)) > _MOST_TEXT:
                raise ValueError(_TOO_LONG)
            _check_scalar(node)
        elif isinstance(node, MappingNode):
            pending += [(part, depth + 1) for pair in node.value for part in pair]
        elif isinstance(node, SequenceNode):
            pending += [(part, depth + 1) for part in node.value]


def _check_scalar(node: ScalarNode) -> None:
    if len(node.value) > _LONGEST_INTEGER and node.tag == "tag:yaml.org,2002:int":
        line = node.start_mark.line + 1
        raise ValueError(f"the integer on line {line} has more than {_LONGEST_INTEGER:,} digits; quote it")
    if not node.value.isascii():
        # JSON escapes an emoji as two halves, which YAML leaves apart.
        node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")


def _syntax_fault(error: YAMLError, source: str | bytes, file: str) -> Finding:
    mark = getattr(error, "problem_mark", None)
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    lines = (source.decode(errors="replace") if isinstance(source, bytes) else source).split("\n")
    nearby = "".join(lines[max(mark.line - 1, 0) : mark.line + 1]) if mark else ""
    if isinstance(error, ReaderError):
        problem = "it has bytes that are not text; save it as UTF-8"
    elif isinstance(error, DuplicateKeyError):
        problem = f"{problem.partition(' with value')[0]}; keep one"
    elif problem.startswith("found character '\\t'"):
        problem = "a tab is used here; use spaces"
    elif "\xa0" in nearby:
        problem = "a no-break space is used here or just above; type a plain space"
    elif problem.startswith("expected ',' or") and problem.endswith("'{'") and "${" in nearby:
        problem = 'inside braces or brackets a variable needs quotes; write "${VARIABLE}"'
    elif problem.startswith("found unknown escape"):
        problem += "; put text with backslashes in single quotes"
    elif problem.startswith("found character '`'"):
        problem = "a backtick starts a value; remove the Markdown fence, or quote the value"
    elif problem.startswith("but found another document"):
        problem = "a second document starts here; keep one in a file"
    return Finding(file, mark.line + 1 if mark else 1, f"not valid YAML: {problem}")


def read_document(root: Path, file: str) -> Document:
    """Reads `file`, which is relative to the workspace at `root`."""
    try:
        return parse_document(read_start(root / file), file)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None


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
    try:
        text = read_text(root / file, file, _MAX_TOML_BYTES)
    except FileNotFoundError:
        text = ""
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    if key := _DEEP_KEY.search(text):
        raise InvalidFiles([Finding(file, text.count("\n", 0, key.start()) + 1, _TOML_TOO_DEEP)])
    try:
        return TomlDocument(file, tomllib.loads(text), None, text)
    except tomllib.TOMLDecodeError as error:
        position = re.search(r"at line (\d+)", str(error))
        line = int(position[1]) if position else text.rstrip().count("\n") + 1
        hint = _lookalike_hint(text.split("\n")[line - 1])
        raise InvalidFiles([Finding(file, line, f"not valid TOML: {error}{hint}")]) from None
    except RecursionError:
        raise InvalidFiles([Finding(file, 1, _TOML_TOO_DEEP)]) from None
    except ValueError:
        raise InvalidFiles([Finding(file, 1, "cannot be read: a number is too long; quote it")]) from None


def _lookalike_hint(line: str) -> str:
    """Text pasted from a page brings spaces and quotes that look right."""
    found = re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d]", line)
    return f"; retype the {unicodedata.name(found[0]).lower()} in this line" if found else ""


def _depth(data: Any, location: Location) -> int:
    for depth, step in enumerate(location):
        if not isinstance(data, dict) or step not in data:
            return depth
        data = data[step]
    return len(location)


def read_start(path: Path, largest: int = MAX_FILE_BYTES) -> bytes:
    """At most `largest` + 1 bytes of the file, which is enough to tell that it is too large."""
    with path.open("rb") as file:
        return file.read(largest + 1)


def _require_size(source: str | bytes, file: str, largest: int = MAX_FILE_BYTES) -> None:
    if len(source) > largest:
        size = f"{largest // 2**20} MiB" if largest >= 2**20 else f"{largest // 2**10} KiB"
        raise InvalidFiles([Finding(file, 1, f"cannot be read: it is larger than {size}; make it smaller")])


def read_text(path: Path, file: str, largest: int = MAX_FILE_BYTES) -> str:
    """`file` is its name in messages. Raises InvalidFiles if it is too large or not UTF-8, and OSError."""
    _require_size(data := read_start(path, largest), file, largest)
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidFiles([Finding(file, line, "not UTF-8 text; save the file as UTF-8")]) from None


def suggestion(word: str, known: Iterable[str], *, sure: bool = False) -> str:
    """`; did you mean X?` when one of `known` is close to `word` (very close, if `sure`), else nothing."""
    spellings = {name.lower(): name for name in sorted(known)}
    close = difflib.get_close_matches(word.lower(), spellings, n=1, cutoff=0.8 if sure else 0.6)
    return f"; did you mean {spellings[close[0]]}?" if close else ""


def describe_fault(fault: Any, model: type[BaseModel]) -> str:
    """One of Pydantic's errors in a user's words."""
    where = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        return f"unknown key {where}{suggestion(str(fault['loc'][-1]), _keys(model))}"
    if fault["type"] == "missing":
        return f"{where} is missing"
    if fault["type"] == "model_type":
        return f"{where or 'the file'} must be a mapping of keys to values"
    message = fault["msg"].removeprefix("Value error, ")
    return f"{where}: {message}" if where else message


def _keys(model: type[BaseModel]) -> set[str]:
    schema = model.model_json_schema()
    return {key for part in (schema, *schema.get("$defs", {}).values()) for key in part.get("properties", ())}
