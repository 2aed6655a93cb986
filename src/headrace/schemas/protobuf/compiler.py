"""Runs the compiler of grpcio-tools. It has a process of its own, since a schema may crash or stall it."""

import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib import resources
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    Edition,
    FeatureSet,
    FileDescriptorProto,
    FileDescriptorSet,
)
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from headrace.core.errors import Unreachable
from headrace.schemas.protobuf.imports import MAIN, ImportedFiles, SchemaError, descriptor_in

_SECONDS, _MEMORY_BYTES, _OUTPUT_BYTES = 10, 2**29, 2**24
_MAX_MESSAGES, _LONGEST_NAME = 10_000, 1000
#: Its limit is on CPU time, so that a busy machine refuses no schema.
_PROGRAM = f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_CPU, ({_SECONDS}, {_SECONDS + 1}))
resource.setrlimit(resource.RLIMIT_FSIZE, ({_OUTPUT_BYTES}, {_OUTPUT_BYTES}))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_DATA, ({_MEMORY_BYTES}, {_MEMORY_BYTES}))
sys.path.append(sys.argv[1])
from grpc_tools._protoc_compiler import run_main
sys.exit(run_main([b"protoc", b"@arguments"]) and 65)
"""
_REFUSED = 65
_CRASHES = (signal.SIGXCPU, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGTRAP)
#: Confluent's registry writes out a map's entry with this option, which the compiler refuses in text.
_MAP_ENTRY = re.compile(r"\boption +map_entry *= *true *;")
_STAND_IN: Final = "no_standard_descriptor_accessor"


def compile_text(text: str, references: Mapping[str, str] = {}) -> FileDescriptor:
    """A file, as text or as a descriptor in base64, with all that it refers to. Raises SchemaError."""
    imported = ImportedFiles(lambda name, _: references.get(name))
    imported.add(MAIN, text)
    return compiled(tuple(imported.texts.items()))


@lru_cache(maxsize=256)
def compiled(files: tuple[tuple[str, str], ...]) -> FileDescriptor:
    """`MAIN`, in a pool of its own, from the name and text of each file. Raises SchemaError."""
    pool = DescriptorPool()
    try:
        made = _run({name: descriptor_in(text) or text for name, text in files})
        messages = dict(pair for file in made for pair in messages_in(file))
        if len(messages) > _MAX_MESSAGES or max(map(len, messages), default=0) > _LONGEST_NAME:
            raise SchemaError(
                f"it has over {_MAX_MESSAGES:,} messages, or a name of over {_LONGEST_NAME:,} characters"
            )
        entries = [
            one for one in messages.values() if getattr(one.options, _STAND_IN) and one.name.endswith("Entry")
        ]
        for entry in entries:
            entry.options.ClearField(_STAND_IN)
            entry.options.map_entry = True
        for file in _run({file.name: file for file in made}) if entries else made:
            pool.Add(file)
    except (TypeError, DecodeError) as error:
        raise SchemaError(str(error)[:500]) from None
    except OSError as error:
        raise Unreachable(f"The Protobuf compiler cannot run: {error}.") from None
    return pool.FindFileByName(MAIN)


def allow_any_style(file: FileDescriptorProto) -> FileDescriptorProto:
    """A descriptor loses the options that lift an edition's rules for names and for their visibility."""
    if file.edition >= Edition.EDITION_2024:
        file.options.features.enforce_naming_style = FeatureSet.STYLE_LEGACY
        file.options.features.default_symbol_visibility = FeatureSet.VisibilityFeature.EXPORT_ALL
    return file


def has_file(pool: Any, name: str) -> bool:
    with suppress(KeyError):
        return bool(pool.FindFileByName(name))
    return False


def with_extensions(options: Any, pool: Any) -> Any:
    """The options, with those that the pool declares as fields."""
    if not (has_file(pool, options.DESCRIPTOR.file.name) and (data := options.SerializeToString())):
        return options
    return GetMessageClass(pool.FindMessageTypeByName(options.DESCRIPTOR.full_name)).FromString(data)


def messages_in(file: FileDescriptorProto) -> Iterator[tuple[str, DescriptorProto]]:
    """Each message at any depth, with its full name after a dot, as a field's `type_name` has it."""

    def walk(scope: str, messages: Iterable[DescriptorProto]) -> Iterator[tuple[str, DescriptorProto]]:
        for message in messages:
            yield f"{scope}.{message.name}", message
            yield from walk(f"{scope}.{message.name}", message.nested_type)

    return walk(f".{file.package}".rstrip("."), file.message_type)


def _run(files: Mapping[str, str | FileDescriptorProto]) -> Sequence[FileDescriptorProto]:
    """The files are written under numbers, so no name from a schema becomes a path."""
    given, arguments = FileDescriptorSet(), ["--descriptor_set_in=in", "-oout", "--include_imports"]
    with TemporaryDirectory(prefix="headrace-") as temporary:
        folder = Path(temporary)
        for number, (name, file) in enumerate(files.items()):
            if isinstance(file, str):
                text = _MAP_ENTRY.sub(f"option {_STAND_IN} = true;", file)
                (folder / str(number)).write_text(text, "utf-8", "replace")
                arguments.append(f"-I{name}={number}")
            else:
                given.file.append(allow_any_style(file))
                given.file[-1].name = name
        (folder / "in").write_bytes(given.SerializeToString())
        (folder / "arguments").write_text("\n".join([*arguments, MAIN]), "utf-8")
        library = Path(str(resources.files("grpc_tools"))).parent
        command = [sys.executable, "-I", "-S", "-c", _PROGRAM, str(library)]
        with (folder / "errors").open("w+", errors="replace") as errors:
            status = subprocess.call(
                command, cwd=folder, stdout=errors, stderr=errors, start_new_session=True
            )
            if not status:
                return FileDescriptorSet.FromString((folder / "out").read_bytes()).file
            errors.seek(0)
            raise _failure(status, errors.read(), list(files))


def _failure(status: int, said: str, names: list[str]) -> Exception:
    """The schema's first fault. A compiler that was killed, or found the disk full, has judged nothing."""
    if -status in _CRASHES or "out: File too large" in said:
        return SchemaError("it is too large or too complex for the Protobuf compiler")
    if status != _REFUSED or not said or re.search(r"(?m)^out: ", said):
        return Unreachable(f"The Protobuf compiler ended with status {status}: {said[-200:].strip()}")
    files = {key: name for number, name in enumerate(names) for key in (name, str(number))}
    for found in re.finditer(r"(?m)^([^:\n]+):(?:(\d+):\d+:)? (?!warning)(.+)", said):
        if found[1] in files:
            message = found[3][:500].replace(f'"{MAIN}"', "the schema's own file")
            return SchemaError(message, files[found[1]], int(found[2] or 1))
    return SchemaError(said[-500:].strip())
