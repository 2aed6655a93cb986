"""Debezium's and Kafka Connect's logical types, as schemas and the JSON wrapper name them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from headrace.schemas.format import RecordSchema
from headrace.schemas.model.types import child_path, respelt

_CONNECT, _TIME = "org.apache.kafka.connect.data.", "io.debezium.time."


class Annotation(NamedTuple):
    """What a column's values mean."""

    #: A logical type of the model, with the unit of its numbers. Empty if nothing tells.
    logical: str = ""
    scale: int | None = None
    #: What text holds: `precise` for a decimal in base64, `string` for digits or an ISO time. Else unknown.
    spelling: str = ""
    #: Whether it comes from the contract, which may be wrong about a unit.
    is_declared: bool = False


#: By the type's name in Connect.
NAMED = {
    f"{_CONNECT}Date": Annotation("date"),
    f"{_CONNECT}Time": Annotation("time-millis"),
    f"{_CONNECT}Timestamp": Annotation("timestamp-millis"),
    f"{_CONNECT}Decimal": Annotation("decimal", spelling="precise"),
    f"{_TIME}Date": Annotation("date"),
    f"{_TIME}Time": Annotation("time-millis"),
    f"{_TIME}MicroTime": Annotation("time-micros"),
    f"{_TIME}NanoTime": Annotation("time-nanos"),
    f"{_TIME}Timestamp": Annotation("local-timestamp-millis"),
    f"{_TIME}MicroTimestamp": Annotation("local-timestamp-micros"),
    f"{_TIME}NanoTimestamp": Annotation("local-timestamp-nanos"),
    f"{_TIME}IsoDate": Annotation("date", spelling="string"),
    f"{_TIME}IsoTime": Annotation("time-micros", spelling="string"),
    f"{_TIME}IsoTimestamp": Annotation("local-timestamp-micros", spelling="string"),
    f"{_TIME}ZonedTime": Annotation("time-micros", spelling="string"),
    f"{_TIME}ZonedTimestamp": Annotation("timestamp-micros", spelling="string"),
    "io.debezium.data.VariableScaleDecimal": Annotation("decimal", spelling="precise"),
    "io.debezium.data.Uuid": Annotation("uuid"),
}
Annotations = Mapping[str, Annotation]


def annotations_of(schema: RecordSchema) -> dict[str, Annotation]:
    """By path. That of an array's items is under the array's own path."""
    found: dict[str, Annotation] = {}

    def of(attributes: Mapping[str, Any]) -> Annotation:
        name = attributes.get("connect.name", attributes.get("title"))
        return _annotation(name, attributes.get("connect.parameters", attributes))

    kinds: dict[Annotation, None] = {}
    schema.format.annotated_paths(schema, lambda attributes: bool(kinds.setdefault(of(attributes))))
    for kind in filter(Annotation().__ne__, kinds):
        paths = schema.format.annotated_paths(schema, lambda one: of(one) == kind)  # noqa: B023
        found |= dict.fromkeys(map(column_path, paths), kind)
    for node in (one for one in schema.root.walk() if one.logical):
        spelling = "precise" * (node.kind == "bytes")
        found[column_path(node.path)] = Annotation(node.logical, node.scale, spelling)
    return found


def inline_annotations(schema: Any, path: str = "") -> dict[str, Annotation]:
    """As `annotations_of`, for the `schema` of the JSON wrapper. What is no such schema gives none."""
    found: dict[str, Annotation] = {}
    if not isinstance(schema, dict):
        return found
    if (own := _annotation(schema.get("name"), schema.get("parameters"))).logical:
        found[path] = own
    for one in fields if isinstance(fields := schema.get("fields"), list) else ():
        if isinstance(one, dict):
            found |= inline_annotations(one, child_path(path, respelt(str(one.get("field")))))
    return found | inline_annotations(schema.get("items"), path)


def column_path(path: str) -> str:
    return path.replace("[]", "")


def _annotation(name: Any, parameters: Any) -> Annotation:
    own = NAMED.get(str(name), Annotation())
    scale = str(parameters.get("scale")) if own.logical and isinstance(parameters, Mapping) else ""
    is_number = scale.removeprefix("-").isdecimal() and len(scale) < 6
    return own._replace(scale=int(scale) if is_number else None)
