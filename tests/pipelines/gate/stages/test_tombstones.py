"""Compacted topics without change events: repeats around a tombstone, and stale rows. With no broker."""

import pytest

from headrace.contracts.workspace import Workspace
from headrace.pipelines.gate.pipeline import Gate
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
    assert stale_and_open(driver) == (1, ["stale", "stale"])
    driver.command(driver.quarantine[0], value=event("A", 2, revision=1)).drain(most=most)
    assert stale_and_open(driver) == (1, ["stale"])
    sent(driver, (2 if later == 1 else later, 4)).drain(most=most)
    assert stale_and_open(driver) == (0, ["superseded"])
    before = amounts(driver)
    driver.state[slot] = {key: one for key, one in driver.state[slot].items() if len(one) != 16}  # Arrivals.
    assert amounts(driver.command(driver.quarantine[1], value=event("A", 9)).drain()) == before
    assert stale_and_open(driver) == (0, ["superseded"])


def stale_and_open(driver):
    tallies = driver.gate.idle(driver.transactions(), NOW).tallies.values()
    return sum(one.stale_rows for one in tallies), [state for _, state in open_records(driver)]


@BATCHES
@pytest.mark.parametrize(
    ("pipeline", "records", "found"),
    [
        ("", [(-1, 1), (None, 2), (-1, 1)], (0, ["superseded"])),
        ("", [(-1, 1), (None, 2), (-1, 3)], (1, ["superseded", "stale"])),
        ("", [(1, 1), (-2, 2), (1, 3), (-2, 4)], (1, ["superseded", "stale"])),
        (VERSIONED, [(-1, 1), (None, 2), (-1, 3)], (0, ["superseded"])),
        (VERSIONED, [(-1, 1), (2, 2), (-1, 3), (2, 4)], (0, ["superseded"])),
        (VERSIONED, [(1, 1), (-2, 2), (1, 3), (-2, 4)], (1, ["stale"])),
        (VERSIONED, [(1, 1), (None, 2), (-2, 3), (None, 4), (-2, 5)], (1, ["superseded", "stale"])),
    ],
    ids=["old timestamp", "back", "changed again", "deleted", "updated", "still stale", "sent anew"],
)
def test_a_repeat_of_a_quarantined_record_is_no_new_version(tmp_path, pipeline, records, found, most):
    driver = sent(GateDriver(tmp_path, f"compacted: true\n{pipeline}"), *records).drain(most=most)
    assert stale_and_open(driver) == found


def test_a_replay_that_may_be_old_does_not_become_its_rows_latest_version(tmp_path):
    """The record is from before the stream was a table, so only the replay command can tell."""
    driver = sent(GateDriver(tmp_path, "tombstones: pass\nhome: key"), (-1, 1)).drain()
    driver.gate = GateDriver(tmp_path, "compacted: true").gate
    for _ in range(2):
        driver.command(driver.quarantine[-1], value=event("A", 1), superseded="unknown").drain()
        assert (amounts(driver), stale_and_open(driver)) == ([], (0, [None]))


@BATCHES
def test_a_record_comes_back_after_one_with_another_primary_key_under_its_kafka_key(tmp_path, most):
    driver = GateDriver(tmp_path, "compacted: true")
    for time, id in enumerate("AABBAA"):
        driver.send(event(id, 1), key=b"row", at=NOW - 9 + time)
    assert [one["id"] for one in driver.drain(most=most).accepted] == list("ABA")


@BATCHES
@pytest.mark.parametrize(
    ("later", "passed", "found"),
    [
        ([], [-1], (0, ["superseded"])),
        ([(2, 2)], [2], (0, ["superseded"])),
        ([(-9, 2)], [-1], (1, ["superseded", "stale"])),
    ],
    ids=["latest", "updated", "update in quarantine"],
)
def test_a_quarantined_version_that_is_sent_again_keeps_its_place(tmp_path, later, passed, found, most):
    pipeline = f"compacted: true\n{VERSIONED}"
    driver = sent(GateDriver(tmp_path, pipeline), (-1, 1), *later).drain(most=most)
    contract = tmp_path / "contracts/events.odcs.yaml"
    contract.write_text(contract.read_text().replace("minimum: 0", "minimum: -5"))
    driver.gate = Gate.create(Workspace(tmp_path).stream("events"), driver.gate.manifest, driver.schemas.get)
    sent(driver, (-1, 3), (-1, 4)).drain(most=most)
    assert (amounts(driver), stale_and_open(driver)) == (passed, found)
