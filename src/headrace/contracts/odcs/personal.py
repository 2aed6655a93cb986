"""Finds the paths that hold personal data, from the classifications, tags and custom properties that a
contract or its schema gives them. A label that is in doubt counts as personal.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from headrace.contracts.odcs.node import YamlNode
from headrace.contracts.odcs.properties import FrameField, Property, described_elements, field_name
from headrace.schemas.model.types import with_recursions, within

# The first three patterns match text in lower case, with all but letters and digits taken out.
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
_DENIAL = re.compile(r"(.+)\W(false|no|none)", re.IGNORECASE)
_CAMEL_CASE = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def personal_paths(
    contract: YamlNode, properties: Sequence[Property], recursions: Mapping[str, str], marked: Collection[str]
) -> frozenset[str]:
    """Every path at or under one that the contract labels, or that the schema has `marked`."""
    whole, record = properties[0], properties[0].field
    labelled = [*_labelled(whole.node, record), *_labelled_by_other_objects(contract, whole)]
    in_schema = set(map(_as_map, marked))
    labelled += [field for field in record.walk() if _as_map(field.path) in in_schema]
    tagged = [record] if _has_personal_label(contract) else labelled
    paths = _both_spellings(record, (inner.path for field in tagged for inner in field.walk()))
    return _both_spellings(record, with_recursions(paths, recursions))


def has_personal_attribute(attributes: Mapping[str, Any]) -> bool:
    """Whether a field or type of a schema is marked, as by `confluent:tags`."""
    lists = [attributes.get(key) or [] for key in ("tags", "confluent:tags")]
    tags = (str(tag).strip() for one in lists for tag in (one if isinstance(one, list) else [one]))
    named = (_is_privacy_property(name, str(value)) for name, value in attributes.items())
    return any(map(_is_privacy_tag, tags)) or any(named)


def outermost(paths: Collection[str]) -> list[str]:
    """The paths that lie under no other of them, sorted."""
    return sorted(path for path in paths if not any(path != other and within(path, other) for other in paths))


def is_personal_class(classification: str) -> bool:
    return bool(classification.strip()) and not _NOT_PERSONAL.fullmatch(_compact(classification))


def _labelled(node: YamlNode, field: FrameField) -> Iterator[FrameField]:
    """Walks the file and not the bound properties, which leave out a measure: its label counts too."""
    if _has_personal_label(node):
        yield field
    for child in node["properties"].entries():
        if name := field_name(child, field):
            yield from _labelled(child, field.child(name))
    for element_node, element in described_elements(node, field):
        yield from _labelled(element_node, element)


def _labelled_by_other_objects(contract: YamlNode, whole: Property) -> Iterator[FrameField]:
    """Another schema object describes any nested record that has every property that it lists."""
    for other in contract["schema"].entries():
        if other.location != whole.node.location and (listed := other["properties"].entries()):
            for field in whole.field.walk():
                if field.path and all(field_name(child, field) for child in listed):
                    yield from _labelled(other, field)


def _both_spellings(record: FrameField, paths: Iterable[str]) -> frozenset[str]:
    """A contract may describe a map as an array of entries, so `m{}` and `m[].value` are one field."""
    wanted = set(map(_as_map, paths)) - {""}
    return frozenset(field.path for field in record.walk() if _as_map(field.path) in wanted)


def _as_map(path: str) -> str:
    return path.replace("[].value", "{}").replace("[].key", "{key}")


def _has_personal_label(node: YamlNode) -> bool:
    """Whether a contract, a schema object or a property is labelled as personal."""
    custom = (entry for entry in node["customProperties"].entries() if entry["value"].value is not False)
    return (
        is_personal_class(node["classification"].text)
        or any(_is_privacy_tag(tag.text.strip()) for tag in node["tags"].entries())
        or any(_is_privacy_property(entry["property"].text, entry["value"].text) for entry in custom)
    )


def _is_privacy_tag(tag: str) -> bool:
    """A term counts anywhere in the tag, as in `contains_pii`, unless negated: `non-pii`, `pii:false`."""
    key, *value = re.split(r"[:=./]", tag, maxsplit=1)
    if value and _CLASSIFICATION.fullmatch(_compact(key)):
        return is_personal_class(value[0])
    if (denial := _DENIAL.fullmatch(tag)) and _PRIVACY_TERM.fullmatch(_compact(denial[1])):
        return False
    return bool(_PRIVACY_TERM.fullmatch(_compact(tag))) or any(
        _PRIVACY_TERM.fullmatch(word.lower()) and before.lower() not in ("no", "non", "not")
        for words in (re.findall("[A-Za-z]+", tag), _CAMEL_CASE.findall(tag))
        for before, word in zip(["", *words], words, strict=False)
    )


def _is_privacy_property(name: str, value: str) -> bool:
    """A name that merely contains a term, such as `x-pii` or `privacyPolicy`, needs `true` or `yes`."""
    if _PRIVACY_TERM.fullmatch(_compact(name)) or _CLASSIFICATION.fullmatch(_compact(name)):
        return is_personal_class(value)
    return value.lower() in ("true", "yes") and _is_privacy_tag(name)


def _compact(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())
