"""Why a record may not pass."""

from typing import NamedTuple


class Violation(NamedTuple):
    """`rule` and `field` group violations, so they never vary with a record's values.

    `field` is a path such as `customer.email` or `items[].sku`; it is empty for the whole record.
    `message` is short, and never holds the value of a personal field.
    """

    rule: str
    field: str
    message: str
