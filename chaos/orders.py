"""What is sent: the stories of many orders, interleaved. The checker is told nothing of them."""

import io
import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import fastavro

PARTITIONS = 4
_BY_KEY = -1
_SCHEMA = fastavro.parse_schema(
    json.loads((Path(__file__).parent / "workspace/schemas/order.avsc").read_text())
)
_LIVES = (("CREATED", "PAID", "SHIPPED"), ("CREATED", "PAID", "CANCELLED"), ("CREATED", "CANCELLED"))
_UNKNOWN_SCHEMA = b"\0" + (999_999).to_bytes(4)
_OPEN_STORIES = 3_000
_REMEMBERED = 20_000


class Send(NamedTuple):
    value: bytes
    key: bytes | None
    partition: int


def position(draw: random.Random) -> dict[str, float]:
    return {"lat": 52.45 + draw.random() / 10, "lon": 13.35 + draw.random() / 10}


class Orders:
    def __init__(self, seed: int, schema_id: int, began_ms: int, rate: float) -> None:
        self._draw, self._prefix = random.Random(f"{seed} orders"), b"\0" + schema_id.to_bytes(4)
        self._began, self._rate = began_ms, rate
        self._sent, self._events, self._orders = 0, itertools.count(1), itertools.count(1)
        #: Some of the lives' records, to send again long after.
        self._past: list[Send] = []

    def __iter__(self) -> Iterator[Send]:
        stories = [self._story() for _ in range(_OPEN_STORIES)]
        while True:
            at = self._draw.randrange(_OPEN_STORIES)
            if send := next(stories[at], None):
                self._sent += 1
                yield send
            else:
                stories[at] = self._story()

    def _story(self) -> Iterator[Send]:
        """What a replay or a rollout may judge again is the only record of its order."""
        draw, order = self._draw, next(self._orders)
        # An unkeyed order keeps to one raw partition, as transitions need. Mostly that is not its home.
        place = (None, draw.randrange(PARTITIONS)) if draw.random() < 0.2 else (b"%d" % order, _BY_KEY)
        alone = (
            (0.12, {"amount": 9_000}),
            (0.14, {"amount": -draw.randint(1, 999)}),
            (0.15, {"weight": 150}),
        )
        chance = draw.random()
        if oddity := next((fields for below, fields in alone if chance < below), None):
            yield Send(self._encoded(self._event(order, "CREATED") | oddity), *place)
        elif chance < 0.23:  # Two customers go over the rate limit, and their retries must cost them nothing.
            value = self._encoded(self._event(order, "CREATED") | {"customer": -draw.randint(1, 2)})
            yield from [Send(value, *place)] * draw.choice((1, 1, 2))
        elif chance < 0.26:
            yield from self._scattered(order)
        elif chance < 0.32 and self._past:
            yield draw.choice(self._past)
        else:
            for status in draw.choice(_LIVES):
                for value in self._step(order, status):
                    yield self._remembered(Send(value, *place))

    def _step(self, order: int, status: str) -> Iterator[bytes]:
        event, chance = self._event(order, status), self._draw.random()
        value = self._encoded(event)
        if chance < 0.01:
            yield self._encoded(event | {"currency": "XXX"})
        elif chance < 0.02:
            yield self._encoded(self._event(order, "SHIPPED"))
        elif chance < 0.025:
            yield self._draw.choice((value[:-3], value + b"\0", b"junk", _UNKNOWN_SCHEMA + value[5:]))
        yield value
        if chance > 0.99:
            yield self._encoded(event | {"amount": event["amount"] + 1})
        elif chance > 0.96:
            yield value

    def _scattered(self, order: int) -> Iterator[Send]:
        """Equal and conflicting copies race through several raw partitions."""
        event = self._event(order, "CREATED")
        for partition in self._draw.sample(range(PARTITIONS), 3):
            yield Send(self._encoded(event | {"amount": self._draw.randint(1, 2)}), None, partition)

    def _remembered(self, send: Send) -> Send:
        if len(self._past) < _REMEMBERED:
            self._past.append(send)
        elif self._draw.random() < 0.1:
            self._past[self._draw.randrange(_REMEMBERED)] = send
        return send

    def _event(self, order: int, status: str) -> dict[str, Any]:
        return {
            "event": next(self._events),
            "order_id": order,
            "customer": order,
            "status": status,
            "amount": self._draw.randrange(1_000),
            "currency": "EUR",
            "weight": 1,
            "event_time": self._began + int(self._sent * 1000 / self._rate),
            **(position(self._draw) if self._draw.random() < 0.1 else {}),
        }

    def _encoded(self, event: dict[str, Any]) -> bytes:
        buffer = io.BytesIO()
        fastavro.schemaless_writer(buffer, _SCHEMA, event)
        return self._prefix + buffer.getvalue()
