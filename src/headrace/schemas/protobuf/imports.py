"""The files that a schema needs: the workspace's or the registry's, and those that come with Headrace."""

import base64
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import resources

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError

from headrace.config.documents import MAX_FILE_BYTES
from headrace.schemas.format import SchemaReference
from headrace.schemas.protobuf.source import (
    VALIDATION_FILES,
    code_of,
    imports_in,
    line_at,
    without_validation,
)

#: The name under which the schema's own file is compiled. A registry keeps no name for it.
MAIN = "headrace-schema.proto"
META_FILE = "confluent/meta.proto"
_MAX_FILES, _MAX_NESTING, _MAX_IMPORTS = 1000, 100, 100_000
_NAME = re.compile(r"(?=.{1,500}\Z)\w[\w.@+ -]*(/\w[\w.@+ -]*)*")
#: Registries and deserializers have these files, so they are not registered as references.
_BUILT_IN = re.compile(r"(google/protobuf/\w+|confluent/[\w/]+|google/type/(?!localized_text)\w+)\.proto")


class SchemaError(ValueError):
    """A fault at a line of one of the schema's files, which is named as it is imported."""

    def __init__(self, message: str, file: str = MAIN, line: int = 1) -> None:
        super().__init__(message)
        self.file, self.line = file, line


def is_built_in(name: str) -> bool:
    return bool(_BUILT_IN.fullmatch(name)) and _bundled(name) is not None


@lru_cache(maxsize=256)
def _bundled(name: str) -> str | None:
    if not re.fullmatch(r"(confluent|google/(api|protobuf|rpc|type))(/\w{1,50}){1,2}\.proto", name):
        return None
    if name.startswith("confluent/"):
        file = resources.files(__package__) / name
    elif name.startswith("google/protobuf/"):
        file = resources.files("grpc_tools") / "_proto" / name
    else:
        _, package, rest = name.split("/", 2)
        file = resources.files(f"google.{package}") / rest
    return file.read_text("utf-8") if file.is_file() else None


def descriptor_in(text: str) -> FileDescriptorProto | None:
    """The descriptor that the text holds in base64; None for `.proto` text."""
    if not re.fullmatch(r"[A-Za-z0-9+/]++={0,2}", text.strip()):
        return None
    try:
        return FileDescriptorProto.FromString(base64.b64decode(text))
    except (DecodeError, ValueError):
        raise SchemaError("it is neither .proto text nor a descriptor in base64") from None


@dataclass
class ImportedFiles:
    """Gathers a file and all that it imports."""

    #: The text of the file with a name, given the name of the file that imports it.
    find: Callable[[str, str], str | None]
    #: By name, each after those that it imports.
    files: dict[str, SchemaReference] = field(default_factory=dict)
    _size: int = 0
    #: How many references lie under each file, counting one each time that it is imported.
    _counts: dict[str, int] = field(default_factory=dict)

    @property
    def texts(self) -> dict[str, str]:
        return {name: each.text for name, each in self.files.items()}

    def add(self, name: str, text: str, importers: tuple[str, ...] = ()) -> SchemaReference:
        """Raises SchemaError."""
        self._size += len(text)
        if self._size > MAX_FILE_BYTES or len(self.files) > _MAX_FILES or len(importers) > _MAX_NESTING:
            raise _too_large()
        text = text.removeprefix("\ufeff").replace("\r\n", "\n")
        if META_FILE not in imports_in(text) and re.search(r"\(confluent\.\w+_meta\)", code_of(text)):
            text += f'\nimport "{META_FILE}";\n'  # Confluent's registry takes these options without it.
        descriptor, spans = descriptor_in(text), imports_in(text)
        registered, references = text, []
        for imported in (*descriptor.dependency, *descriptor.option_dependency) if descriptor else spans:
            found, fault = None, ""
            if not (isinstance(imported, str) and _NAME.fullmatch(imported)):
                fault = "name it by its path from a folder above, with no . or .."
            elif imported in (name, *importers):
                fault = "the files import one another"
            elif found := (not is_built_in(imported) and self.find(imported, name)) or _bundled(imported):
                reference = self.files.get(imported) or self.add(imported, found, (*importers, name))
                references += [] if is_built_in(imported) else [reference]
            elif imported in VALIDATION_FILES and not descriptor:
                registered = without_validation(registered, imported)
            else:
                fault = "there is no such file"
            if fault:
                line = line_at(text, spans.get(imported, (0, 0))[0])
                raise SchemaError(f"cannot import {imported[:200]!r}: {fault}", name, line)
        self._counts[name] = sum(1 + self._counts[each.name] for each in references)
        if self._counts[name] > _MAX_IMPORTS:
            raise _too_large()
        return self.files.setdefault(name, SchemaReference(name, registered, tuple(references)))


def _too_large() -> SchemaError:
    limits = f"{_MAX_FILES:,} files, {_MAX_NESTING} levels or {_MAX_IMPORTS:,} chains of imports"
    return SchemaError(
        f"with its imports it has over {MAX_FILE_BYTES // 2**20} MiB, {limits}; make it smaller"
    )
