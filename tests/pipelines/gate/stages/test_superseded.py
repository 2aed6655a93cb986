"""Where rows change, a replay never follows a later version or a delete. With no broker.

Rows that only their Kafka keys name: tombstones pass, and there is no primary key.
"""

from dataclasses import replace

import msgspec
import pytest

from headrace.catalog.manifest import OffsetMove
from tests.events import event, rules_of
from tests.gate_driver import NOW, GateDriver

TABLE = "dedupe: {updates: accept}\ntombstones: pass"
BATCHES = pytest.mark.parametrize("most", [1, 100])


def row(amount, **fields):
    return event("A", amount, **fields)


def amounts(driver):
    return [one and one["amount"] for one in driver.accepted]


def last_rejection(driver):
    return rules_of(driver.quarantine[-1].headers)


@BATCHES
@pytest.mark.parametrize("partition", range(4))
@pytest.mark.parametrize("later", [row(3), None, row(1)], ids=["update", "tombstone", "changed back"])
def test_an_old_version_stays_in_quarantine(tmp_path, later, partition, most):
    driver = (
        GateDriver(tmp_path, TABLE)
        .send(row(1), row(-2), later, key=b"A", partition=partition)
        .drain(most=most)
    )
    before = amounts(driver)
    for _ in range(2):
        driver.command(driver.quarantine[-1], value=row(2)).drain(most=most)
        assert (amounts(driver), last_rejection(driver)) == (before, [("superseded", "")])


@BATCHES
def test_the_last_version_passes_and_another_row_does_not_count(tmp_path, most):
    driver = GateDriver(tmp_path, "dedupe: {updates: accept}", account="partitioned: true")
    driver.send(row(1, account="a"), row(-2, account="a"), event("B", 3, account="a")).drain(most=most)
    assert amounts(driver.command(driver.quarantine[0], value=row(2, account="a")).drain()) == [1, 3, 2]


@BATCHES
@pytest.mark.parametrize(("order", "passed"), [((0, 1), [1, 2, 3]), ((1, 0), [1, 3])])
def test_replays_pass_in_their_first_order_only(tmp_path, order, passed, most):
    driver = GateDriver(tmp_path, TABLE).send(row(1), row(-2), row(-3), key=b"A").drain()
    for index in order:
        driver.command(driver.quarantine[index], value=row(index + 2))
    assert amounts(driver.drain(most=most)) == passed


@BATCHES
def test_a_replayed_tombstone_does_not_delete_a_later_version(tmp_path, most):
    driver = GateDriver(tmp_path, "dedupe: {updates: accept}").send(row(1), None, row(-3), key=b"A").drain()
    driver.gate = GateDriver(tmp_path, TABLE).gate
    tombstone, later = driver.quarantine
    driver.command(later, value=row(3)).command(tombstone).drain(most=most)
    assert (amounts(driver), last_rejection(driver)) == ([1, 3], [("superseded", "")])


def test_a_lagging_partition_does_not_hide_the_newest_version(tmp_path):
    driver = GateDriver(tmp_path, TABLE).send(row(3), key=b"A", partition=0, at=NOW).drain()
    driver.send(row(-2), key=b"A", partition=1, at=NOW - 1).send(row(1), key=b"A", partition=2, at=NOW - 2)
    driver.drain().command(driver.quarantine[0], value=row(2)).drain()
    assert last_rejection(driver) == [("superseded", "")]


@pytest.mark.parametrize(("revision", "passed"), [(3, [1, 3]), (1, [1, 2])], ids=["newer", "retry"])
def test_with_a_version_field_a_retry_is_no_later_version(tmp_path, revision, passed):
    driver = GateDriver(tmp_path, "dedupe: {version: revision}")
    driver.send(row(1, revision=1), row(-2, revision=2), row(revision, revision=revision), key=b"A").drain()
    assert amounts(driver.command(driver.quarantine[0], value=row(2, revision=2)).drain()) == passed


def test_a_copy_that_passed_since_makes_the_replay_a_duplicate(tmp_path):
    driver = GateDriver(tmp_path, TABLE).send(row(-2), row(2), key=b"A").drain()
    assert driver.command(driver.quarantine[0], value=row(2)).drain().outcome_counts == (2, 1, 1, 1)


def seek_to_start(driver):
    moves = *driver.gate.manifest.moves, OffsetMove(NOW + 10, "", "seek", ())
    driver.gate = replace(driver.gate, manifest=msgspec.structs.replace(driver.gate.manifest, moves=moves))
    driver.offsets["raw", 0] = 0
    return driver


@BATCHES
@pytest.mark.parametrize(
    ("versions", "last"),
    [([1, -2, 3], 3), ([1, -2, None], None), ([1, -2, 1], 1), ([1, None, 3], 3), ([1, -2], 2)],
)
def test_after_a_seek_a_row_still_ends_on_its_newest_version(tmp_path, versions, last, most):
    """The second reading has 2 for -2, as if the contract had been loosened."""
    driver = (
        GateDriver(tmp_path, TABLE).send(*(one and row(one) for one in versions), key=b"A").drain(most=most)
    )
    seek_to_start(driver).send(*(one and row(abs(one)) for one in versions), key=b"A").drain(most=most)
    assert amounts(driver)[-1] == last


def test_a_raw_topic_that_is_made_again_has_later_versions_at_lower_offsets(tmp_path):
    driver = GateDriver(tmp_path, TABLE).send(row(1), row(2), key=b"A").drain()
    assert amounts(seek_to_start(driver).send(row(3), key=b"A", at=NOW + 1).drain()) == [1, 2, 3]


@pytest.mark.parametrize("most", [1, 100])
@pytest.mark.parametrize(("key", "passed"), [(b"A", [1, 1, None]), (b"B", [1, 1, None, 2])])
def test_a_queued_replay_does_not_follow_a_tombstone_that_overtakes_it(tmp_path, key, passed, most):
    driver = GateDriver(tmp_path, "tombstones: pass", id="")
    driver.send(event("A", 1), event("A", 1), event("A", -2), key=b"A").drain(most=most)
    driver.command(driver.quarantine[0], value=event("A", 2)).send(None, key=key).step([("raw", 0)])
    assert [one and one["amount"] for one in driver.drain(most=most).accepted] == passed
