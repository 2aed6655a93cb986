"""Why a record may not pass."""

from typing import NamedTuple

from headrace.errors import HeadraceError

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


class UnknownSchema(HeadraceError):
    """The registry has no Avro record schema under that id: bad data, not an outage."""

    def __init__(self, message: str, rule: str = "unknown_schema") -> None:
        super().__init__(message)
        self.rule = rule
