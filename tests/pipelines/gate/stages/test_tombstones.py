"""Compacted topics without change events: repeats around a tombstone, and stale rows. With no broker."""

import pytest

from tests.events import SCHEMA, avro, event
from tests.gate_driver import NOW, GateDriver
from tests.pipelines.gate.table_driver import open_records

BATCHES = pytest.mark.parametrize("most", [1, 100])
VERSIONED = "dedupe: {version: revision}"


def sent(driver, *records):
    """Each is an amount, or None for a tombstone, with a timestamp. A row's revision is its amount."""
    for amount, time in records:
        driver.send(amount and event("A", amount, revision=amount), key=b"A", at=NOW - 100 + time)
    return driver


def amounts(driver):
    return [one and one["amount"] for one in driver.accepted]


@BATCHES
@pytest.mark.parametrize(
    ("pipeline", "records", "passed"),
    [
        ("", [(1, 1), (None, 2), (1, 1)], [1, None]),
        ("", [(1, 1), (None, 2), (1, 3)], [1, None, 1]),
        ("", [(1, 1), (None, 1), (1, 1)], [1, None, 1]),
        ("", [(1, 1), (None, 2), (2, 3)] * 2, [1, None, 2]),
        (VERSIONED, [(1, 1), (None, 2), (1, 3)], [1, None]),
        (VERSIONED, [(1, 1), (None, 2), (2, 3), (1, 4), (None, 5), (2, 6)], [1, None, 2, None, 2]),
    ],
    ids=["old timestamp", "back", "no telling", "all again", "version", "sent anew"],
)
def test_a_repeat_does_not_undo_a_tombstone_and_a_row_can_come_back(
    tmp_path, pipeline, records, passed, most
):
    driver = sent(GateDriver(tmp_path, f"compacted: true\n{pipeline}"), *records).drain(most=most)
    assert (amounts(driver), driver.quarantine) == (passed, [])


@pytest.mark.parametrize("ignore", ["", "at"])
def test_an_event_time_tells_a_repeat_from_a_row_that_comes_back(tmp_path, ignore):
    time = {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}}
    schema = SCHEMA | {"fields": [*SCHEMA["fields"], time]}
    driver = GateDriver(
        tmp_path, f"compacted: true\neventTime: at\ndedupe: {{ignore: [{ignore}]}}", schema=schema
    )
    old, new = (avro(event("A", at=at), 1, schema) for at in (1, 2))
    for number, value in enumerate([old, None, old, new]):
        driver.send(value, key=b"A", at=NOW - 9 + number)
    assert [one.value for one in driver.drain().validated] == [old, None, old if ignore else new]


@BATCHES
@pytest.mark.parametrize("id", ["primaryKey: true", ""])
@pytest.mark.parametrize("later", [3, None, 1], ids=["update", "tombstone", "changed back"])
def test_a_row_is_stale_until_a_later_version_passes(tmp_path, id, later, most):
    driver = sent(GateDriver(tmp_path, "compacted: true", id=id), (1, 1), (-2, 2), (-3, 3)).drain(most=most)
    (slot,) = {one.partition for one in driver.quarantine + driver.validated}

    def found():
        stale_rows = driver.gate.idle(driver.transactions(), NOW).tallies[slot].stale_rows
        return stale_rows, [state for _, state in open_records(driver)]

    assert found() == (1, ["stale", "stale"])
    driver.command(driver.quarantine[0], value=event("A", 2, revision=1)).drain(most=most)
    assert found() == (1, ["stale"])
    sent(driver, (2 if later == 1 else later, 4)).drain(most=most)
    assert found() == (0, ["superseded"])
    before = amounts(driver)
    driver.state[slot] = {key: one for key, one in driver.state[slot].items() if len(one) != 16}  # Arrivals.
    assert amounts(driver.command(driver.quarantine[1], value=event("A", 9)).drain()) == before
    assert found() == (0, ["superseded"])
