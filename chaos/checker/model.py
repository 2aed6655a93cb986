"""What the gate should make of each order, worked out from the raw topic. It restates the workspace."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from chaos.checker.history import Record
from chaos.checker.wire import Order, order_of

#: Any other verdict is the name of the rule that refuses the record.
ACCEPTED, DUPLICATE = "accepted", "duplicate"
LIMIT, WINDOW_MS = 25, 5_000

_MOST_SCHEMA_ID = 1_000
_MOVES = {
    None: (b"CREATED",),
    b"CREATED": (b"PAID", b"CANCELLED"),
    b"PAID": (b"SHIPPED", b"CANCELLED"),
}


class Arrival(NamedTuple):
    send: int
    record: Record
    order: Order | None
    #: The rule that it breaks all by itself, under every version of the contract.
    flaw: str | None


def arrival_of(record: Record) -> Arrival:
    value, order = record.value, None
    if value[:1] != b"\0":
        flaw = "framing"
    elif int.from_bytes(value[1:5]) > _MOST_SCHEMA_ID:
        flaw = "unknown_schema"
    elif (order := order_of(value)) is None:
        flaw = "decode"
    else:
        flaw = "minimum" if order.amount < 0 else None if order.currency in (b"EUR", b"USD") else "enum"
    return Arrival(record.send, record, order, flaw)


def verdicts(
    arrivals: Iterable[Arrival], limited: Collection[int], passed: Collection[int]
) -> dict[int, str]:
    """By send. Two things are the gate's to choose, so they are given: which sends were over the rate limit,
    and which passed, of those that raced through several raw partitions.
    """
    due, orders = {}, defaultdict(list)
    for arrival in arrivals:
        if arrival.flaw:
            due[arrival.send] = arrival.flaw
        else:
            orders[arrival.order.order_id].append(arrival)
    for own in orders.values():
        if any(one.record.partition != own[0].record.partition for one in own):
            own.sort(key=lambda one: one.send not in passed)
        due.update(_life(own, limited))
    return due


def _life(arrivals: list[Arrival], limited: Collection[int]) -> Iterator[tuple[int, str]]:
    state, accepted = None, {}
    for send, _, order, _ in arrivals:
        if order.event in accepted:
            yield send, DUPLICATE if accepted[order.event] == order else "id_conflict"
        elif order.status not in _MOVES.get(state, ()):
            yield send, "order_life"
        elif send in limited:
            yield send, "rate_limit"
        else:
            state, accepted[order.event] = order.status, order
            yield send, ACCEPTED
