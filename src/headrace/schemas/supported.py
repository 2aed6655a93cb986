"""The formats that Headrace supports. Importing this module is cheap: it loads them when one is asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from headrace.core.errors import Finding, InvalidFiles

if TYPE_CHECKING:
    from headrace.schemas.format import Format

#: The `suffix` of each format, for code that lists schema files without parsing them.
SCHEMA_SUFFIXES = (".avsc",)
#: The registry leaves out the type of an Avro schema.
DEFAULT_REGISTRY_TYPE = "AVRO"


def formats() -> tuple[Format, ...]:
    """The first is the default."""
    from headrace.schemas.avro.format import AVRO

    return (AVRO,)


def format_names() -> str:
    return " or ".join(each.name for each in formats())


def format_in_registry(registry_type: str) -> Format | None:
    return next((each for each in formats() if each.registry_type == registry_type), None)


def format_of_file(file: str) -> Format:
    """By its suffix; an unknown one gets the default format. Raises InvalidFiles for Protobuf."""
    if file.endswith(".proto"):
        raise InvalidFiles([Finding(file, 1, "Protobuf is not supported yet; give an Avro schema (.avsc)")])
    return next((each for each in formats() if file.endswith(each.suffix)), formats()[0])
