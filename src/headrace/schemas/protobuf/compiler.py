"""Runs the compiler of grpcio-tools. It has a process of its own, since a schema may crash or stall it."""

import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib import resources
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from headrace.core.errors import Unreachable
from headrace.schemas.protobuf.imports import MAIN, ImportedFiles, SchemaError, descriptor_in

META_FILE = "confluent/meta.proto"
#: Its limit is on CPU time, so that a busy machine refuses no schema.
_PROGRAM = """
import resource, sys
resource.setrlimit(resource.RLIMIT_CPU, (10, 11))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
sys.path.append(sys.argv[1])
from grpc_tools._protoc_compiler import run_main
sys.exit(run_main([b"protoc", b"@arguments"]))
"""
_CRASHES = (signal.SIGXCPU, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGTRAP)
#: Confluent's registry writes out a map's entry with this option, which the compiler refuses in text.
_MAP_ENTRY = re.compile(r"(?<=\boption )map_entry(?= = true;)")
_STAND_IN = "no_standard_descriptor_accessor"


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
        for file in FileDescriptorSet.FromString(_run(files)).file:
            for message in (each for _, each in messages_in(file)):
                if getattr(message.options, _STAND_IN) and message.name.endswith("Entry"):
                    message.options.ClearField(_STAND_IN)
                    message.options.map_entry = True
            pool.Add(file)
    except (TypeError, DecodeError) as error:
        raise SchemaError(str(error)) from None
    return pool.FindFileByName(MAIN)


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


def _run(files: tuple[tuple[str, str], ...]) -> bytes:
    """The files are written under numbers, so no name from a schema becomes a path."""
    given, arguments = FileDescriptorSet(), ["--descriptor_set_in=in", "-oout", "--include_imports"]
    with TemporaryDirectory(prefix="headrace-") as folder:
        for number, (name, text) in enumerate(files):
            if descriptor := descriptor_in(text):
                descriptor.name = name
                given.file.append(descriptor)
            else:
                Path(folder, str(number)).write_text(_MAP_ENTRY.sub(_STAND_IN, text), "utf-8", "replace")
                arguments.append(f"-I{name}={number}")
        Path(folder, "in").write_bytes(given.SerializeToString())
        Path(folder, "arguments").write_text("\n".join([*arguments, MAIN]), "utf-8")
        library = Path(str(resources.files("grpc_tools"))).parent
        command = [sys.executable, "-I", "-S", "-c", _PROGRAM, str(library)]
        done = subprocess.run(command, cwd=folder, capture_output=True, start_new_session=True, check=False)
        if not done.returncode:
            return Path(folder, "out").read_bytes()
    if -done.returncode in _CRASHES:
        raise SchemaError("the Protobuf compiler crashed on it, or needed over 10 seconds")
    names = {key: name for number, (name, _) in enumerate(files) for key in (name, str(number))}
    said = done.stderr.decode(errors="replace")
    for file, line, message in re.findall(r"(?m)^([^:\n]+):(?:(\d+):\d+:)? (?!warning)(.+)", said):
        if file in names:
            raise SchemaError(message[:500].replace(MAIN, "this file"), names[file], int(line or 1))
    raise Unreachable(f"The Protobuf compiler ended with status {done.returncode}: {said[-200:].strip()}")
