"""What the Python peers share: decoding an order, and judging it.

They call fastavro themselves, since their own deserializers go through Confluent's slower one.
"""

import json
import re
from collections.abc import Callable
from functools import cache
from io import BytesIO
from typing import Any
from urllib.request import urlopen

import pygeohash
from fastavro import parse_schema, schemaless_reader

Order = dict[str, Any]
Headers = list[tuple[str, bytes]]

EMAIL = re.compile(r"^[^@ ]+@[^@ ]+$")
CURRENCIES = frozenset({"EUR", "GBP", "USD"})


def fetch_schema(registry: str, path: str) -> tuple[int | None, Any]:
    """No rule needs a datetime, so timestamps stay numbers."""
    with urlopen(registry + path) as reply:
        found = json.load(reply)
    plain = json.loads(found["schema"], object_hook=lambda node: {**node, "logicalType": None})
    return found.get("id"), parse_schema(plain)


def decoder(registry: str) -> Callable[[bytes], Order]:
    @cache
    def writer(prefix: bytes) -> Any:
        return fetch_schema(registry, f"/schemas/ids/{int.from_bytes(prefix[1:])}")[1]

    return lambda value: schemaless_reader(BytesIO(value[5:]), writer(value[:5]))


def broken_rules(order: Order) -> list[str]:
    broken = []
    if order["customer_id"] is None:
        broken.append("customer_id")
    if order["customer_email"] is not None and not EMAIL.match(order["customer_email"]):
        broken.append("customer_email")
    if order["total_amount"] < 0:
        broken.append("total_amount")
    if order["currency"] not in CURRENCIES:
        broken.append("currency")
    if order["status"] == "PAID" and order["total_amount"] == 0:
        broken.append("paid_something")
    return broken


def reasons(broken: list[str]) -> Headers:
    return [("headrace.violations", json.dumps([{"rule": rule} for rule in broken]).encode())]


def cell(order: Order) -> Headers:
    return [("headrace.geohash", pygeohash.encode(order["lat"], order["lon"], 7).encode())]
