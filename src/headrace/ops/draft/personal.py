"""Fields that are likely to be personal, by their names or their values. It errs toward tagging."""

import re

import polars as pl

from headrace.ops.draft.names import words

_WORDS = re.compile(
    r"\b(e?mails?|(tele)?phones?|tel|mobile|fax|msisdn|ssn|nino|passport|iban|cvv|cvc|pan|dob|"
    r"birth(day|date)?|(sur|fore|first|last|full|user|nick)name|password|addr(ess(es)?)?|street|"
    r"postcode|zip(code)?|postal|ipv?|gender|ethnicity|religion|salary|diagnosis|plate|licen[cs]e|"
    r"lat(itude)?|lon(gitude)?|lng|coordinates)\b"
)
_PHRASES = re.compile(
    r"\b(first|last|middle|full|given|family|maiden|display|user|customer|contact|driver|patient|employee|"
    r"passenger|holder|person|recipient|sender|owner|buyer|author|billing|shipping)s? name$|^name$|"
    r"\b((card|account|tax|national|social security) (number|no|num)|(tax|national) id|credit card)$"
)
_VALUES = (
    r"[\w.+-]+@[\w-]+\.[\w.-]+",  # An email address, also within other text.
    r"^\+\d[\d ()./-]{7,18}$|^\(?\d{3}\)?[ .-]\d{3}[ .-]\d{4}$",  # A telephone number.
    r"^\d{3}-\d\d-\d{4}$",  # A US social security number.
    r"^(\d{1,3}\.){3}\d{1,3}$",
    r"^[A-Z]{2}\d\d( ?[A-Z0-9]{4}){3,7}( ?[A-Z0-9]{1,3})?$",  # An IBAN.
    r"^[3-6]\d{3}([ -]?\d{4}){3}$",  # A payment card.
)
_VALUE = "|".join(_VALUES)


def is_personal_name(path: str) -> bool:
    own, whole = (" ".join(words(part)) for part in (path.rpartition(".")[2], path))
    return bool(_WORDS.search(own) or _PHRASES.search(whole))


def is_personal_value(text: str) -> bool:
    return bool(re.search(_VALUE, text[:200]))


def holds_personal_values(column: pl.Series) -> bool:
    return column.dtype == pl.String and bool(column.str.contains(_VALUE).any())
