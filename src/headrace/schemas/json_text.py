"""JSON text as Python data, and a JSON value as a few words in a message."""

import codecs
import json
from decimal import Decimal
from typing import Any

import msgspec

from headrace.schemas.bad_rows import bad_row_reason
from headrace.schemas.types import MAX_DEPTH, Misfit

_DECODER = msgspec.json.Decoder(float_hook=Decimal)
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
_SHOWN = 40


def parse_object(data: bytes) -> dict[str, Any]:
    """Raises Misfit, whose message quotes none of the text."""
    try:
        value = _DECODER.decode(data.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise Misfit("", _TOO_DEEP) from None
    except UnicodeDecodeError:
        raise Misfit("", "is not UTF-8 text") from None
    except msgspec.DecodeError as error:
        raise Misfit("", f"is not valid JSON: {str(error).removeprefix('JSON is malformed: ')}") from None
    except ArithmeticError:
        raise Misfit("", "holds a number whose exponent is too long") from None
    if not isinstance(value, dict):
        reason = bad_row_reason(value)
        raise Misfit("", f"is a bad CSV row: {reason}" if reason else "is JSON, but not an object")
    if data.count(b"{") + data.count(b"[") > MAX_DEPTH and too_deep(value):
        raise Misfit("", _TOO_DEEP)
    return value


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    text = str(value) if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."
