"""YAML files that users write, read so that every fault can be given a line."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from headrace.errors import ConfigError, Finding, InvalidFiles

Location = Sequence[str | int]


class Section(BaseModel):
    """A part of a user's file: immutable, with camelCase keys, and no key that we do not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", alias_generator=to_camel)


SectionT = TypeVar("SectionT", bound=Section)


class _DatesStayText(SafeConstructor):
    """YAML 1.2 already leaves `NO` and `on` alone."""


_DatesStayText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


@dataclass(frozen=True)
class Document:
    """A parsed file. `data` holds plain values; `finding` maps a path of keys back to a line."""

    file: str
    data: Any
    root: Node | None

    def finding(self, location: Location, message: str) -> Finding:
        """Points at the deepest part of `location` that the file has."""
        node, line = self.root, 0
        for step in location:
            if isinstance(node, MappingNode):
                for key, value in node.value:
                    if key.value == str(step):
                        node, line = value, key.start_mark.line
                        break
            elif isinstance(node, SequenceNode) and isinstance(step, int) and step < len(node.value):
                node = node.value[step]
                line = node.start_mark.line
        return Finding(self.file, line + 1, message)

    def parse(self, model: type[SectionT]) -> SectionT:
        """Raises InvalidFiles with every key that does not fit the model."""
        try:
            return model.model_validate(self.data)
        except ValidationError as error:
            raise InvalidFiles(
                self.finding(fault["loc"], describe_fault(fault, model)) for fault in error.errors()
            ) from None


def parse_document(source: str | bytes, file: str) -> Document:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _DatesStayText
    try:
        return Document(file, yaml.load(source), yaml.compose(source))
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise InvalidFiles(
            [Finding(file, mark.line + 1 if mark else 1, f"not valid YAML: {problem}")]
        ) from None


def read_document(root: Path, file: str) -> Document:
    """Reads `file`, which is relative to the workspace at `root`."""
    try:
        return parse_document((root / file).read_bytes(), file)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None


def suggestion(word: str, known: Iterable[str]) -> str:
    """`; did you mean X?` when one of `known` is close to `word`, else nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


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
