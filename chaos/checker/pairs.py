"""The join's matches, against a search through the two validated topics."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from chaos.checker.findings import Findings
from chaos.checker.history import History
from chaos.checker.wire import Driver, Order, Reader, order_of

_RADIUS_M, _WITHIN_MS, _EARTH_M = 300, 2_000, 6_371_008.8


def check(history: History, findings: Findings) -> None:
    orders = (order_of(record.value) for record in history.topics["orders.validated"])
    placed = sorted({one for one in orders if one and one.lat is not None}, key=lambda one: one.event_time)
    drivers = {Reader(record.value).driver() for record in history.topics["drivers.validated"]}
    due, written = dict(_near(placed, drivers)), Counter()
    for record in history.topics["near.matches"]:
        reader = Reader(record.value)
        pair, metres = (reader.order(), reader.driver()), reader.double()
        written[pair] += 1
        if abs(metres - due.get(pair, metres)) > 0.001:
            findings.add("pairs", f"{_named(*pair)} are {due[pair]} m apart, and their match says {metres}")
    for pair in due.keys() | written.keys():
        if written[pair] != (pair in due):
            findings.add(
                "pairs", f"{_named(*pair)} have {written[pair]} matches, and {int(pair in due)} is due"
            )
    for record in history.topics["near.late"]:
        findings.add("pairs", f"{record.headers['headrace.source'].decode()} was set aside")
    findings.counted["pairs"] = len(due)


def _near(orders: Sequence[Order], drivers: set[Driver]) -> Iterator[tuple[tuple[Order, Driver], float]]:
    """`orders` are sorted by time."""
    times = np.array([one.event_time for one in orders])
    lats, lons = np.radians([one.lat for one in orders]), np.radians([one.lon for one in orders])
    for driver in drivers:
        first, end = times.searchsorted([driver.event_time - _WITHIN_MS, driver.event_time + _WITHIN_MS + 1])
        lat, lon = np.radians(driver.lat), np.radians(driver.lon)
        north, east = np.sin((lats[first:end] - lat) / 2), np.sin((lons[first:end] - lon) / 2)
        metres = 2 * _EARTH_M * np.arcsin(np.sqrt(north**2 + np.cos(lat) * np.cos(lats[first:end]) * east**2))
        for at in np.flatnonzero(metres <= _RADIUS_M):
            yield (orders[first + at], driver), float(metres[at])


def _named(order: Order, driver: Driver) -> str:
    return f"event {order.event} and driver {driver.id}"
