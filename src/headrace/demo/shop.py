"""A made-up shop. It sends orders with a stock Confluent serializer, and makes the usual mistakes."""

import json
import random
import threading
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from headrace.catalog.catalog import Catalog
from headrace.catalog.partitioner import HomePartitioner
from headrace.contracts.stream import Stream
from headrace.contracts.validation import JSON_HEADER
from headrace.core.errors import HeadraceError
from headrace.kafka import headers as h
from headrace.kafka.clients import Sender

Order = dict[str, Any]

_ORDERS = 2_000
_BROKEN_ORDERS = 200
_DRIVERS = 60
_FIRST_TRADED = 1_000_001
_CUT_SHORT = "cut short on the way"
#: Each mistake: one order in how many, and what is wrong with it.
_MISTAKES: dict[str, tuple[int, Order]] = {
    "with a negative amount": (97, {"total_amount": -1999}),
    "with no customer": (199, {"customer_id": None}),
    "in an unknown currency": (151, {"currency": "DOGE"}),
    "with a broken e-mail address": (251, {"customer_email": "someone at example.com"}),
    "from latitude 123": (401, {"lat": 123.0}),
    "good, but for a warning: the amount is suspiciously large": (331, {"total_amount": 2_500_000}),
    _CUT_SHORT: (499, {}),
}


def send_orders(stream: Stream, catalog: Catalog) -> Counter[str]:
    """Counts what was sent, by kind."""
    return _send(stream, catalog, b"1.0", _orders(random.Random(7)))


def send_from_broken_build(stream: Stream, catalog: Catalog) -> int:
    """New orders have their currency in lower case, which strands their payments too."""
    chance, events = random.Random(13), []
    for number in range(50_001, 50_001 + _BROKEN_ORDERS):
        order = made_up_order(number, chance)
        events += [("created", order | {"currency": "eur"}), ("paid", _paid(order))]
    return _send(stream, catalog, b"1.1", events)["created"]


def send_paid_orders(stream: Stream, catalog: Catalog, numbers: range) -> int:
    """All good. Counts the events: two an order."""
    chance = random.Random(numbers.start)
    orders = [made_up_order(number, chance) for number in numbers]
    return _send(
        stream, catalog, b"1.2", [("", one) for order in orders for one in (order, _paid(order))]
    ).total()


def trade(stream: Stream, catalog: Catalog, stop: threading.Event) -> None:
    """A few good orders each second, until `stop` is set."""
    first = _FIRST_TRADED
    while not stop.wait(1):
        with suppress(HeadraceError):
            send_paid_orders(stream, catalog, range(first, first := first + random.randint(1, 4)))


def _paid(order: Order) -> Order:
    return order | {"event_id": f"{order['event_id']}-paid", "status": "PAID"}


def _send(
    stream: Stream, catalog: Catalog, build: bytes, orders: Iterable[tuple[str, Order]]
) -> Counter[str]:
    env, topic = catalog.cluster.env, catalog.get(stream.name).topics.raw
    serialize = AvroSerializer(SchemaRegistryClient({"url": env.registry.url}), stream.schema.text)
    headers = [(h.PRODUCER, b"shop"), (h.BUILD, build)]
    sent: Counter[str] = Counter()
    with Sender(env) as sender:
        for kind, order in orders:
            value = serialize(order, SerializationContext(topic, MessageField.VALUE)) or b""
            sender.send(
                topic, -1, order["order_id"].encode(), value[:-9] if kind == _CUT_SHORT else value, headers
            )
            sent[kind] += 1
    return sent


def send_drivers(stream: Stream, catalog: Catalog) -> int:
    """As JSON, which needs no serializer. Counts what was sent."""
    partitioner, chance, now = (
        HomePartitioner(stream, catalog),
        random.Random(11),
        datetime.now(UTC).isoformat(),
    )
    drivers = [
        {"driver_id": f"D-{number:02}", **_place(chance), "event_time": now} for number in range(_DRIVERS)
    ]
    values = [json.dumps(driver).encode() for driver in drivers]
    with Sender(catalog.cluster.env) as sender:
        for value, (key, partition) in zip(values, partitioner.assign(values), strict=True):
            sender.send(partitioner.topic.name, partition, key, value, [JSON_HEADER, (h.PRODUCER, b"fleet")])
    return len(values)


def _place(chance: random.Random) -> dict[str, float]:
    return {"lat": round(chance.uniform(52.45, 52.57), 5), "lon": round(chance.uniform(13.28, 13.50), 5)}


def _orders(chance: random.Random) -> Iterator[tuple[str, Order]]:
    for number in range(1, _ORDERS + 1):
        order = made_up_order(number, chance)
        if mistake := next((kind for kind, (every, _) in _MISTAKES.items() if number % every == 0), None):
            yield mistake, order | _MISTAKES[mistake][1]
            continue
        yield "good", order
        if number % 20 == 0:
            yield "sent again after a timeout", order
        if number % 450 == 0:
            yield (
                "reusing an event id for another amount",
                order | {"total_amount": order["total_amount"] + 100},
            )


def made_up_order(number: int, chance: random.Random) -> Order:
    customer = chance.randrange(500)
    return {
        "event_id": str(uuid.UUID(int=chance.getrandbits(128), version=4)),
        "order_id": f"A-{number:05}",
        "customer_id": f"C-{customer:03}",
        "customer_email": f"customer{customer}@example.com",
        "status": "CREATED",
        "total_amount": chance.randrange(500, 20_000),
        "currency": "EUR",
        **_place(chance),
        "event_time": datetime.now(UTC),
    }
