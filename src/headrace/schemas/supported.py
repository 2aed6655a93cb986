"""The formats that Headrace supports. Importing this module is cheap: it loads them when one is asked for."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, cast

if TYPE_CHECKING:
    from headrace.schemas.format import Format


class _Listed(NamedTuple):
    """The first three are the format's own."""

    name: str
    registry_type: str
    suffix: str
    #: Its folder. The module `format` there has the format under that name, in capitals.
    folder: str

    def load(self) -> Format:
        module = import_module(f"headrace.schemas.{self.folder}.format")
        return cast("Format", getattr(module, self.folder.upper()))


_FORMATS = (
    _Listed("Avro", "AVRO", ".avsc", "avro"),
    _Listed("JSON Schema", "JSON", ".json", "json_schema"),
    _Listed("Protobuf", "PROTOBUF", ".proto", "protobuf"),
)
#: For code that lists schema files without parsing them.
SCHEMA_SUFFIXES = tuple(each.suffix for each in _FORMATS)
#: The registry leaves out the type of an Avro schema.
DEFAULT_REGISTRY_TYPE = "AVRO"


def formats() -> tuple[Format, ...]:
    """Loads them all. The first is the default."""
    return tuple(each.load() for each in _FORMATS)


def format_names() -> str:
    return " or ".join(each.name for each in _FORMATS)


def format_in_registry(registry_type: str) -> Format | None:
    return next((each.load() for each in _FORMATS if each.registry_type == registry_type), None)


def format_of_file(file: str) -> Format:
    """By its suffix; an unknown one gets the default format."""
    return next((each for each in _FORMATS if file.endswith(each.suffix)), _FORMATS[0]).load()
