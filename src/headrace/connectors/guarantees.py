"""What an API's paging lets a connector promise while the data changes."""

import re
from enum import Enum

from headrace.connectors.connector import Connector
from headrace.connectors.cursor import Cursor

_COUNTING_LINK = re.compile(
    r"[?&](page|page\[number\]|page%5Bnumber%5D|offset|(\$|%24)?skip)=\d+(&|$)", re.IGNORECASE
)


class Guarantee(Enum):
    SNAPSHOT = "Every row of the snapshot arrives once."
    KEYSET = "Every row that exists throughout the walk and keeps its place in the order arrives once."
    OPAQUE = "Each page arrives once; whether rows can slip between pages depends on the API's tokens."
    POSITIONAL = (
        "Exact only while the data stands still: a row deleted or moved behind the walk hides another."
    )
    SINGLE = "Every row of the one reply arrives once."


def guarantee(connector: Connector, cursor: Cursor | None = None) -> Guarantee:
    """With a cursor in mid-walk, also recognises next links that merely count rows or pages."""
    if connector.paging is None:
        return Guarantee.OPAQUE if connector.python else Guarantee.SINGLE
    if connector.snapshot:
        return Guarantee.SNAPSHOT
    if connector.paging.style == "last_id" or (connector.checks_seams and connector.is_oldest_first):
        return Guarantee.KEYSET
    token = cursor.checkpoint.token if cursor and cursor.checkpoint else None
    if connector.paging.is_positional or _COUNTING_LINK.search(str(token)):
        return Guarantee.POSITIONAL
    return Guarantee.OPAQUE
