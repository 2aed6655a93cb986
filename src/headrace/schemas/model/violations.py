"""Why a record is rejected, in a message that quotes no personal value."""

from collections.abc import Collection
from typing import Any, NamedTuple

import xxhash

from headrace.core.errors import HeadraceError
from headrace.schemas.model.types import FieldError

#: What is shown in place of a personal value.
MASK = "***"


class Violation(NamedTuple):
    """`rule` and `field` group violations, so they never vary with a record's values.

    `field` is a path such as `customer.email` or `items[].sku`; it is empty for the whole record.
    `message` is short, and never holds the value of a personal field.
    """

    rule: str
    field: str
    message: str


def violation_of(rule: str, error: FieldError) -> Violation:
    return Violation(rule, error.path, f"the {'value' if error.path else 'record'} {error}")


class UnknownSchema(HeadraceError):
    """The registry has no usable record schema under that id. This is bad data, not an outage."""

    def __init__(self, message: str, rule: str = "unknown_schema", as_key: Any = None) -> None:
        """`as_key` is the schema as `Format.parse_key` gives it, if it is that of a bare value."""
        super().__init__(message)
        self.rule, self.as_key = rule, as_key


def personal_digest(personal: Collection[str]) -> bytes:
    """Stored with a violation's message, to detect later whether the personal fields have changed since."""
    return xxhash.xxh3_64_hexdigest("\n".join(sorted(personal)).encode()).encode()
