"""The campaign's two Avro records, read by hand, so that no decoder is shared with the gate."""

import struct
from typing import NamedTuple

PREFIX = 5

_DOUBLE = struct.Struct("<d").unpack_from


class Order(NamedTuple):
    event: int
    order_id: int
    customer: int
    status: bytes
    amount: int
    currency: bytes
    weight: int
    lat: float | None
    lon: float | None
    event_time: int


class Driver(NamedTuple):
    id: int
    speed: int
    lat: float
    lon: float
    event_time: int


class Reader:
    """Raises IndexError or struct.error past the end."""

    def __init__(self, value: bytes) -> None:
        self._value, self.at = value, PREFIX

    def long(self) -> int:
        value, at = self._value, self.at
        number, shift = value[at] & 127, 7
        while value[at] & 128:
            at += 1
            number |= (value[at] & 127) << shift
            shift += 7
        self.at = at + 1
        return (number >> 1) ^ -(number & 1)

    def text(self) -> bytes:
        size = self.long()
        self.at += size
        return self._value[self.at - size : self.at]

    def double(self) -> float:
        self.at += 8
        return _DOUBLE(self._value, self.at - 8)[0]

    def optional(self) -> float | None:
        return self.double() if self.long() else None

    def order(self) -> Order:
        long, text, optional = self.long, self.text, self.optional
        return Order(long(), long(), long(), text(), long(), text(), long(), optional(), optional(), long())

    def driver(self) -> Driver:
        return Driver(self.long(), self.long(), self.double(), self.double(), self.long())


def order_of(value: bytes) -> Order | None:
    """None unless the bytes after the prefix are exactly one order."""
    reader = Reader(value)
    try:
        order = reader.order()
    except (IndexError, struct.error):
        return None
    return order if reader.at == len(value) else None
