"""What the registry does differently for each schema type. A type's libraries load when it is first used."""

import base64
import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import avro.schema
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType
from avro.errors import AvroException
from avro.name import Names
from msgspec.structs import replace

from headrace.core.errors import Unreachable
from headrace.local.registry.model import RegistryState, RestCode, RestError, SubmittedSchema


def parse(state: RegistryState, schema: SubmittedSchema) -> Any:
    referred = list(state.dependencies(schema, set()))
    texts = {name: one.schema for name, one in referred}
    try:
        if schema.kind == "PROTOBUF":
            from headrace.schemas.protobuf.compiler import compile_text

            return compile_text(schema.schema, texts)
        if schema.kind == "JSON":
            from headrace.schemas.json_schema.compatibility_parts import root_part

            return root_part(schema.schema, texts)
        names = Names()
        with warnings.catch_warnings(action="ignore"):  # of logical types that this library lacks
            for one in {id(one): one for _, one in referred}.values():
                avro.schema.make_avsc_object(one.json(), names)
            return avro.schema.make_avsc_object(schema.json(), names)
    except (AvroException, AttributeError, TypeError, ValueError, RecursionError) as error:
        raise RestCode.INVALID_SCHEMA.error(f"Invalid schema: {error}") from None
    except Unreachable as error:
        raise RestCode.STORE.error(str(error)) from None


def parse_stored(state: RegistryState, schema: SubmittedSchema) -> Any:
    """None if it is invalid: earlier releases stored JSON and Protobuf schemas unchecked."""
    try:
        return parse(state, schema)
    except RestError as error:
        if error.code != RestCode.INVALID_SCHEMA or schema.kind == "AVRO":
            raise
        return None


def unreadable(kind: str, reader: Any, writer: Any) -> Iterator[str]:
    """Why one parsed schema cannot read another."""
    if kind == "AVRO":
        result = ReaderWriterCompatibilityChecker().get_compatibility(reader, writer)  # type: ignore[no-untyped-call]
        if result.compatibility is SchemaCompatibilityType.incompatible:
            kinds = sorted({kind.name for kind in result.incompatibilities})
            yield f"{', '.join(kinds)}: {'; '.join(sorted(result.messages))}"
        return
    if kind == "JSON":
        from headrace.schemas.json_schema.compatibility import incompatibilities

        found = incompatibilities(reader, writer)
    else:
        from headrace.schemas.protobuf.compatibility import file_incompatibilities

        found = file_incompatibilities(reader, writer)
    yield from (one.reason("the writer's", "the reader's") for one in found if not one.tolerated)


def guid_of(state: RegistryState, schema: SubmittedSchema, *, normalize: bool = False) -> str:
    """Equal for schemas that differ only in spelling, and with `normalize` also in order."""
    schema = replace(schema, metadata=_stated(schema.metadata), rule_set=_stated(schema.rule_set))
    if schema.kind == "AVRO" or (parsed := parse_stored(state, schema)) is None:
        return schema.guid()
    if schema.kind == "JSON":
        text = json.dumps(schema.json(), sort_keys=normalize)
    else:
        text = (_in_order(parsed) if normalize else parsed.serialized_pb).hex()
    references = sorted(schema.references or (), key=str) if normalize else schema.references
    return replace(schema, schema=text, references=references).guid()


def _stated(value: Any) -> Any:
    """Without the members that are null or empty, which some clients send and others leave out."""
    if isinstance(value, dict):
        return {key: kept for key, one in value.items() if (kept := _stated(one)) not in (None, [], {})}
    return list(map(_stated, value)) if isinstance(value, list) else value


def spelt(state: RegistryState, schema: SubmittedSchema, *, serialized: bool) -> SubmittedSchema:
    """A Protobuf schema as a descriptor in base64, or else as `.proto` text."""
    if serialized == is_serialized(schema) or schema.kind != "PROTOBUF":
        return schema
    if serialized:
        return replace(schema, schema=base64.b64encode(parse(state, schema).serialized_pb).decode())
    from headrace.schemas.protobuf.printer import proto_text

    with suppress(RestError):
        return replace(schema, schema=proto_text(parse(state, schema)))
    return schema


def is_serialized(schema: SubmittedSchema) -> bool:
    if schema.kind != "PROTOBUF":
        return False
    from headrace.schemas.protobuf.imports import descriptor_in

    with suppress(ValueError):
        return descriptor_in(schema.schema) is not None
    return False


def _in_order(file: Any) -> bytes:
    """The descriptor with its imports, fields and enum values sorted."""
    from google.protobuf.descriptor_pb2 import FileDescriptorProto

    from headrace.schemas.protobuf.compiler import messages_in

    declared = FileDescriptorProto.FromString(file.serialized_pb)
    declared.dependency.sort()
    messages = [message for _, message in messages_in(declared)]
    enums = [*declared.enum_type, *(one for message in messages for one in message.enum_type)]
    lists: list[Any] = [*(one.field for one in messages), *(one.value for one in enums)]
    for numbered in lists:
        numbered.sort(key=lambda one: one.number)
    return declared.SerializeToString()
