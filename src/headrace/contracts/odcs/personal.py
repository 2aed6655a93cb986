"""Which classifications, tags and custom properties mark data as personal. What is in doubt is personal.

Every path whose values are personal, from the places that a contract or its Avro schema marks.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from headrace.contracts.odcs.node import YamlNode
from headrace.contracts.odcs.properties import FrameField, Property
from headrace.schemas.format import RecordSchema
from headrace.schemas.model.types import with_recursions, within

# These patterns match text in lower case, with all but letters and digits taken out.
_NOT_PERSONAL = re.compile(
    r"(public|internal|open|general|unclassified|unrestricted|anonymous|anonymi[sz]ed|none|no|false"
    r"|(no|non|not)(pii|personal|sensitive|confidential|restricted))(use|data)?(only)?"
)
_PRIVACY_TERM = re.compile(
    r"(is|has|contains|top|highly|strictly)?"
    r"(pii|spii|spi|phi|ephi|npi|pci|pcidss|gdpr|dsgvo|rgpd|ccpa|cpra|hipaa|lgpd|pipeda|popia|pdpa|ferpa|coppa"
    r"|personal|personallyidentifiable|specialcategory|sensitive|private|privacy|confidential|restricted|secret)"
    r"(data|info|information|relevant|fields?|type|category|level)?"
)
_CLASSIFICATION = re.compile(r"(data|security)?(classification|sensitivity|confidentiality)(level)?")
_NESTED = ("type", "fields", "items", "values")
_NEGATIONS = ("no", "non", "not")
_DENIAL = re.compile(r"(.+)\W(false|no|none)", re.IGNORECASE)
_CAMEL_CASE = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def says_personal(part: YamlNode) -> bool:
    """For a contract, a schema object or a property."""
    return (
        is_personal_class(part["classification"].text)
        or any(_is_privacy_tag(tag.text.strip()) for tag in part["tags"].entries())
        or any(
            _is_privacy_property(entry["property"].text, entry["value"].text)
            for entry in part["customProperties"].entries()
            if entry["value"].value is not False
        )
    )


def attributes_say_personal(attributes: Mapping[str, Any]) -> bool:
    """For a field or a type of an Avro schema."""
    tags = [attributes.get(key) or [] for key in ("tags", "confluent:tags")]
    return any(
        _is_privacy_tag(str(tag).strip()) for one in tags for tag in (one if isinstance(one, list) else [one])
    ) or any(
        _is_privacy_property(name, str(value)) for name, value in attributes.items() if name not in _NESTED
    )


def is_personal_class(text: str) -> bool:
    return bool(text.strip()) and not _NOT_PERSONAL.fullmatch(_compact(text))


def _is_privacy_tag(tag: str) -> bool:
    """A term counts anywhere in the tag, as in `contains_pii`, unless negated: `non-pii`, `pii:false`."""
    key, *value = re.split(r"[:=./]", tag, maxsplit=1)
    if value and _CLASSIFICATION.fullmatch(_compact(key)):
        return is_personal_class(value[0])
    if (denial := _DENIAL.fullmatch(tag)) and _PRIVACY_TERM.fullmatch(_compact(denial[1])):
        return False
    return bool(_PRIVACY_TERM.fullmatch(_compact(tag))) or any(
        _PRIVACY_TERM.fullmatch(word.lower()) and before.lower() not in _NEGATIONS
        for words in (re.findall("[A-Za-z]+", tag), _CAMEL_CASE.findall(tag))
        for before, word in zip(["", *words], words, strict=False)
    )


def _is_privacy_property(name: str, value: str) -> bool:
    """A name that only holds a term, such as `x-pii` or `privacyPolicy`, needs a plain yes."""
    if _PRIVACY_TERM.fullmatch(_compact(name)) or _CLASSIFICATION.fullmatch(_compact(name)):
        return is_personal_class(value)
    return value.lower() in ("true", "yes") and _is_privacy_tag(name)


def _compact(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def personal_paths(
    contract: YamlNode,
    properties: Sequence[Property],
    recursions: Mapping[str, str],
    in_schema: Collection[str] = (),
) -> frozenset[str]:
    whole, record = properties[0], properties[0].field
    labelled = [*_labelled(whole.part, record), *_labelled_apart(contract, whole)]
    places = set(map(_as_map, in_schema))
    labelled += [field for field in record.beneath() if _as_map(field.path) in places]
    tagged = [record] if says_personal(contract) else labelled
    marked = _spellings(record, (inner.path for field in tagged for inner in field.beneath()))
    return _spellings(record, with_recursions(marked, recursions))


def labelled_in_schema(schema: RecordSchema) -> set[str]:
    """The paths of the fields and named types that an attribute such as `confluent:tags` marks."""
    labels, paths = set(_labelled_names(schema.parsed, ("", ""))), set()
    for node in schema.root.walk():
        if (node.name, "") in labels:
            paths.add(node.path)
        paths.update(field.type.path for field in node.fields if (node.name, field.name) in labels)
    return paths


def _labelled_names(schema: Any, holder: tuple[str, str]) -> Iterator[tuple[str, str]]:
    """Pairs of a type's full name and a field's name, if any. A type with no name marks its field."""
    if isinstance(schema, list):
        for branch in schema:
            yield from _labelled_names(branch, holder)
    elif isinstance(schema, dict):
        if attributes_say_personal(schema):
            yield (schema["name"], "") if schema["type"] in ("record", "error", "enum", "fixed") else holder
        yield from _labelled_names([schema.get("items"), schema.get("values")], holder)
        for field in schema.get("fields", ()) if schema["type"] in ("record", "error") else ():
            if attributes_say_personal(field):
                yield schema["name"], field["name"]
            yield from _labelled_names(field["type"], (schema["name"], field["name"]))


def outermost(paths: Collection[str]) -> list[str]:
    """Sorted, and without those that lie beneath another."""
    return sorted(path for path in paths if not any(path != other and within(path, other) for other in paths))


def _labelled(part: YamlNode, field: FrameField) -> Iterator[FrameField]:
    """It goes by the file and not by the properties that have rules, since a measure's label counts too."""
    if says_personal(part):
        yield field
    for child in part["properties"].entries():
        if name := _name_in(field, child):
            yield from _labelled(child, field.child(name))
    if part["items"] and field.dtype == pl.List:
        yield from _labelled(part["items"], field.item())
    for side in ("key", "value"):
        if part["map"][side] and field.is_map:
            yield from _labelled(part["map"][side], field.entry(side))


def _labelled_apart(contract: YamlNode, whole: Property) -> Iterator[FrameField]:
    """Another schema object may describe a nested record: one that has every property that it lists."""
    for other in contract["schema"].entries():
        if other.location != whole.part.location and (listed := other["properties"].entries()):
            for field in whole.field.beneath():
                if field.path and all(_name_in(field, child) for child in listed):
                    yield from _labelled(other, field)


def _name_in(record: FrameField, part: YamlNode) -> str | None:
    names = part["physicalName"].text, part["name"].text
    return next((name for name in names if name in record.children), None)


def _spellings(record: FrameField, paths: Iterable[str]) -> frozenset[str]:
    """A contract may describe a map as an array of entries; what is personal as one is so as the other."""
    wanted = set(map(_as_map, paths)) - {""}
    return frozenset(field.path for field in record.beneath() if _as_map(field.path) in wanted)


def _as_map(path: str) -> str:
    return path.replace("[].value", "{}").replace("[].key", "{key}")
