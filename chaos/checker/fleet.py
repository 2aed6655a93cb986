"""The connector's items: each once in the raw topic, and then each with its one outcome."""

import json
from collections import Counter

from chaos.checker.findings import Findings
from chaos.checker.history import History
from chaos.checker.wire import Driver, Reader


def check(history: History, findings: Findings) -> None:
    raw = [(record.partition, Driver(**json.loads(record.value))) for record in history.topics["drivers.raw"]]
    copies = Counter(driver.id for _, driver in raw)
    for id in sorted({*range(history.items), *copies}):
        if copies[id] != (id < history.items):
            findings.add("connector", f"item {id} of {history.items} is in the raw topic {copies[id]} times")
    _check_outcomes(history, {driver for _, driver in raw}, findings)
    findings.counted["items"] = len(raw)


def _check_outcomes(history: History, came: set[Driver], findings: Findings) -> None:
    validated = [(one.partition, Reader(one.value).driver()) for one in history.topics["drivers.validated"]]
    accepted = Counter(driver for _, driver in validated)
    refused = Counter(Driver(**json.loads(one.value)) for one in history.topics["drivers.quarantine"])
    for driver in came | accepted.keys() | refused.keys():
        outcomes = accepted[driver] + refused[driver]
        if driver not in came:
            findings.add("altered", f"{driver} has an outcome, and is not in the raw topic")
        elif outcomes != 1:
            findings.add("doubled" if outcomes else "lost", f"item {driver.id} has {outcomes} outcomes")
        elif refused[driver] != (driver.speed < 0):
            findings.add(
                "misjudged", f"item {driver.id}, with the speed {driver.speed}, got the wrong verdict"
            )
    reached: dict[int, int] = {}
    for partition, driver in validated:
        if driver.id < reached.get(partition, 0):
            findings.add("reordered", f"item {driver.id} left after item {reached[partition]}")
        reached[partition] = driver.id
