"""Which classifications, tags and custom properties mark data as personal. What is in doubt is personal."""

import re
from collections.abc import Mapping
from typing import Any

from headrace.contracts.parts import Part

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


def says_personal(part: Part) -> bool:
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
