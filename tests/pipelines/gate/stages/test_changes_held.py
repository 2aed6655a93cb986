"""Change events that wait: tombstones behind their deletes, and snapshot rows that may be old."""

from dataclasses import replace

import msgspec
import pytest

from tests.change_events import ChangeTable, account, flattened
from tests.connect_converters import CONVERTERS
from tests.pipelines.gate.stages.test_changes import BATCHES, JSON, again, balance
from tests.pipelines.gate.table_driver import BAD, TableDriver, open_records


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    table = ChangeTable()
    schema = flat(table.insert(account(1)))[0].value.schema
    return (
        TableDriver(tmp_path_factory.mktemp("whole")),
        TableDriver(tmp_path_factory.mktemp("flat"), JSON, table, schema=schema),
    )


@pytest.fixture
def drivers(shared):
    gates = [one.gate for one in shared]
    for driver in shared:
        driver.table.rows.clear()
        driver.clear()
    yield shared
    for driver, gate in zip(shared, gates, strict=True):
        driver.gate = gate


def flat(events):
    return flattened(events, fields=("op", "lsn"))


def cut_short(driver, event):
    """Sends a part of it, and gives the whole value."""
    ((key, value, headers),) = driver.source.records([event])
    driver.drain().now += 1
    driver.send(value[:-1], key=key, headers=headers, at=driver.now).drain()
    return value


@BATCHES
@pytest.mark.parametrize("came_back", [False, True])
@pytest.mark.parametrize("action", ["replay", "discard"])
def test_a_tombstone_waits_behind_a_delete_that_does_not_decode(drivers, action, came_back, most):
    driver, table = drivers[0], drivers[0].table
    events = table.insert(account(1)) + table.delete(1) if came_back else []
    events += table.insert(account(1))
    delete, tombstone = table.delete(1)
    value = cut_short(driver.emit(events), delete)
    driver.emit([tombstone]).drain(most=most).replay()
    assert (driver.passed, driver.open[1:], driver.stale_rows) == (events, [("open_delete", "stale")], 1)
    first, second = (one for one, _ in open_records(driver))
    if action == "replay":
        driver.command(first, value=value)
    else:
        driver.command(first, "discard").drain()
    driver.command(second).drain(most=most)
    if action == "replay":
        driver.emit(again([delete, tombstone])).drain(most=most)
    values = [one.value for one in driver.validated[len(events) :]]
    assert (values, driver.open, driver.stale_rows) == ([value, None][action == "discard" :], [], 0)


@BATCHES
@pytest.mark.parametrize("by_replay", [False, True])
def test_a_tombstone_waits_behind_a_delete_that_is_too_big(drivers, by_replay, most):
    driver, gate = drivers[0], drivers[0].gate
    events = driver.table.insert(account(1)) + driver.table.delete(1)
    events[1] = events[1]._replace(headers=(*events[1].headers, ("big", bytes(20_000))))
    limits = msgspec.structs.replace(gate.manifest.limits, validated_bytes=10_000)
    driver.gate = replace(gate, manifest=msgspec.structs.replace(gate.manifest, limits=limits))
    driver.emit(events, again(events)).drain(most=most)
    assert (driver.passed, driver.open[1:], driver.stale_rows) == (events[:1], [("open_delete", "stale")], 1)
    driver.gate, repeats = gate, again(events, 2)
    driver.replay() if by_replay else driver.emit(repeats).drain(most=most)
    assert (driver.passed[1:], driver.stale_rows) == ((events if by_replay else repeats)[1:], 0)


def test_a_flattened_delete_passes_after_an_update_that_does_not_decode(drivers):
    driver = drivers[1]
    first, update, delete = flat(
        driver.table.insert(account(1)) + balance(driver.table, 1, 2) + driver.table.delete(1)
    )
    cut_short(driver.emit([first]), update)
    assert (driver.emit([delete]).drain().passed, driver.stale_rows) == ([first, delete], 0)


@BATCHES
@pytest.mark.parametrize("later", ["update", "snapshot", "delete", "came back", "quarantined"])
def test_a_flattened_snapshot_row_that_comes_again_follows_no_later_version(drivers, later, most):
    driver, table = drivers[1], drivers[1].table
    events = table.snapshot(account(1), incremental=True)
    events += (
        table.delete(1)
        if later in ("delete", "came back")
        else balance(table, 1, BAD if later == "quarantined" else 2)
    )
    events += table.insert(account(1, 3)) if later == "came back" else []
    events += table.snapshot(incremental=True) if later == "snapshot" else []
    driver.emit(flat(events), flat(again(events))).drain(most=most)
    if later == "quarantined":
        assert driver.open == [("minimum", "stale"), ("log_position", "superseded")]
        driver.mend().replay()
    assert driver.passed[: len(flat(events))] == flat(events)
    assert driver.passed[len(flat(events)) :] in ([], flat(again(events))[-1:])
    assert driver.stale_rows == 0


@BATCHES
def test_a_flattened_snapshot_that_finds_a_row_changed_back_is_not_lost(drivers, most):
    driver, table = drivers[1], drivers[1].table
    snapshot = table.snapshot(account(1), incremental=True)
    events = flat(snapshot + balance(table, 1, 2) + snapshot + balance(table, 1, 3))
    driver.emit(events, after_restart := flat(again(snapshot))).drain(most=most)
    assert (driver.passed, driver.open) == (events, [("log_position", "stale")])
    assert (driver.replay().passed, driver.stale_rows) == (events + after_restart, 0)


@pytest.mark.slow
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("converter", CONVERTERS)
def test_a_broken_delete_keeps_its_tombstone_in_every_format(tmp_path, converter, is_flat):
    table = ChangeTable()
    events = table.insert(account(1)) + table.delete(1)
    if is_flat:
        events = flattened(events, deletes="rewrite-with-tombstone", fields=("op", "lsn"))
    driver = TableDriver(tmp_path, converter, table, schema=events[0].value.schema)
    cut_short(driver.emit(events[:1]), events[1])
    driver.emit(events[2:]).drain()
    assert (driver.passed, driver.open[1:], driver.stale_rows) == (events[:1], [("open_delete", "stale")], 1)
