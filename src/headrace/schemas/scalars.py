"""Checks and conversions of single values, shared by every way in."""

import math
import struct
from decimal import Decimal

from headrace.schemas.types import UUID_TEXT, Misfit, Type

_FLOAT = struct.Struct("<f")


def bounded(node: Type, number: int) -> int:
    low, high = node.bounds
    if low <= number <= high:
        return number
    raise out_of_range(node)


def out_of_range(node: Type) -> Misfit:
    if node.logical == "decimal":
        return Misfit(node.path, f"has more digits than {node} holds")
    if node.meaning == "time":
        return Misfit(node.path, f"is not a time of day as {node}")
    if node.logical and not node.logical.endswith("nanos"):
        return Misfit(node.path, f"lies outside the years 1 to 9999 as {node}; check its unit")
    return Misfit(node.path, f"is out of range for {node}")


def uuid_text(node: Type, text: str) -> str:
    if not UUID_TEXT.fullmatch(text):
        raise Misfit(node.path, "is not a UUID of 8-4-4-4-12 hexadecimal digits")
    return text.lower() if node.kind == "fixed" else text


def utf8(node: Type, data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise Misfit(node.path, "is not UTF-8 text") from None


def single(number: float) -> float:
    """The nearest 32-bit float."""
    try:
        return float(_FLOAT.unpack(_FLOAT.pack(float(number)))[0])
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def decimal_text(unscaled: int, scale: int) -> str:
    return format(Decimal(f"{unscaled}e-{scale}"), "f")
