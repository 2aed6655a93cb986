"""How a CSV row whose cells are in doubt travels: as a JSON list, which no schema takes.

Any producer can send such a list, so a reason reaches a message only if it is one of those here.
"""

import re
from typing import Any

STRAY_QUOTE = "text follows a closing quote"
TOTALS = "the last row looks like totals"

_MARK = "headrace.bad-row.v1"
_REASON = re.compile(f"[0-9]{{1,8}} cells?, the header has [0-9]{{1,8}}|{STRAY_QUOTE}|{TOTALS}")


def ragged(cells: int, columns: int) -> str:
    return f"{cells} {'cell' if cells == 1 else 'cells'}, the header has {columns}"


def bad_row(reason: str, text: str) -> list[str]:
    return [_MARK, reason, text]


def bad_row_reason(value: Any) -> str | None:
    """None for any other JSON value."""
    match value:
        case [mark, str(reason), str()] if mark == _MARK and _REASON.fullmatch(reason):
            return reason
    return None
