import json

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.events import SCHEMA, avro, event, rules_of
from tests.gate_driver import NOW, GateDriver

HOUR = 3_600_000
JSON = [("content-type", b"application/json")]


def test_a_repeat_is_a_duplicate_within_a_batch_and_across_batches(tmp_path):
    driver = GateDriver(tmp_path).send(event(1), event(1)).drain().send(event(1)).drain()
    assert driver.outcome_counts == (3, 1, 0, 2)


def test_the_default_window_is_a_day(tmp_path):
    driver = GateDriver(tmp_path)
    for hours in 0, 24, 25:
        driver.send(event(1), at=NOW - 30 * HOUR + hours * HOUR).drain()
    assert driver.outcome_counts == (3, 2, 0, 1)


def test_the_same_id_with_other_values_is_a_conflict_and_leaves_no_trace(tmp_path):
    driver = GateDriver(tmp_path).send(event(1, 5), event(1, 6), event(1, 6), event(1, 5)).drain()
    assert driver.outcome_counts == (4, 1, 2, 1)
    assert rules_of(driver.quarantine[0].headers) == [("id_conflict", "id")]


def test_a_corrected_record_with_the_same_id_passes(tmp_path):
    driver = GateDriver(tmp_path).send(event(1, -5), event(1, 5)).drain()
    assert [record["amount"] for record in driver.accepted] == [5]


def test_a_row_that_changes_and_changes_back_is_never_lost(tmp_path):
    driver = (
        GateDriver(tmp_path, "dedupe: {updates: accept}")
        .send(*(event(1, amount) for amount in (1, 1, 2, 2, 1)))
        .drain()
    )
    assert [record["amount"] for record in driver.accepted] == [1, 2, 1]


def test_a_lagging_copy_of_an_old_row_does_not_undo_its_update(tmp_path):
    driver = GateDriver(tmp_path, "dedupe: {updates: accept}")
    driver.send(event(1, 1), at=NOW - 30).send(event(1, 2), at=NOW - 10).drain()
    driver.send(event(1, 1), at=NOW - 20, partition=1).drain()
    assert [record["amount"] for record in driver.accepted] == [1, 2]


def test_the_version_field_is_part_of_identity(tmp_path):
    driver = GateDriver(tmp_path, "dedupe: {version: revision}")
    driver.send(
        event(1, 1, revision=1), event(1, 2, revision=2), event(1, 1, revision=1), event(1, 3, revision=2)
    )
    assert driver.drain().outcome_counts == (4, 2, 1, 1)


def test_ignored_fields_do_not_make_a_conflict(tmp_path):
    driver = GateDriver(tmp_path, "dedupe: {ignore: [note]}").send(
        event(1, note="first"), event(1, note="retry")
    )
    assert driver.drain().outcome_counts == (2, 1, 0, 1)


def test_identity_is_within_a_home_key(tmp_path):
    driver = GateDriver(tmp_path, account="partitioned: true")
    driver.send(
        event("b", account="a"), event("b", account="c"), event("ab", account=""), event("b", account="a")
    )
    assert driver.drain().outcome_counts == (4, 3, 0, 1)


def test_a_record_is_the_same_as_json_and_under_a_newer_schema(tmp_path):
    driver = GateDriver(tmp_path)
    newer = {
        **SCHEMA,
        "fields": [*SCHEMA["fields"], {"name": "tag", "type": ["null", "string"], "default": None}],
    }
    schema_id = driver.register(newer)
    driver.send(event(1), avro(event(1), schema_id, newer)).send(json.dumps(event(1)).encode(), headers=JSON)
    driver.send(avro(event(1, tag="more"), schema_id, newer))
    assert driver.drain().outcome_counts == (4, 1, 1, 2)


def test_a_stream_without_a_primary_key_keeps_every_record_on_its_partition(tmp_path):
    driver = (
        GateDriver(tmp_path, id="")
        .send(event(1), event(1), key=b"k", partition=2)
        .send(event(1), partition=7)
        .drain()
    )
    assert [record.partition for record in driver.validated] == [2, 2, 3]
    assert not any(driver.state.values())


def test_a_tombstone_is_quarantined_by_default(tmp_path):
    driver = GateDriver(tmp_path).send(None, key=b"1").drain()
    assert rules_of(driver.quarantine[0].headers) == [("tombstone", "")]
    assert driver.quarantine[0].value is None


def test_a_tombstone_that_passes_goes_home_and_clears_every_version_of_its_key(tmp_path):
    for most in 1, 100:
        driver = GateDriver(tmp_path, "tombstones: pass\ndedupe: {version: revision}")
        rows = [event(1, revision=1), event(1, revision=2)]
        driver.send(*rows, None, *rows, *rows, None, rows[0], key=b"1", partition=1).drain(most=most)
        assert [row and row["revision"] for row in driver.accepted] == [1, 2, None, 1, 2, None, 1]
        assert len({record.partition for record in driver.validated}) == 1
        assert driver.outcome_counts == (9, 7, 0, 2)


def test_with_tombstones_a_key_that_is_not_the_primary_key_is_rejected(tmp_path):
    driver = GateDriver(tmp_path, "tombstones: pass", id="primaryKey: true, partitioned: true")
    driver.send(event(1), key=b"other").send(None).drain()
    assert [rules_of(record.headers) for record in driver.quarantine] == [
        [("key", "id")],
        [("tombstone", "")],
    ]


def test_what_is_kept_of_one_identity_is_bounded(tmp_path):
    driver = GateDriver(tmp_path)
    for moment in range(500):
        driver.send(event(1), at=NOW - 500 + moment)
    assert driver.drain().outcome_counts == (500, 1, 0, 499)
    assert sum(len(value) for state in driver.state.values() for value in state.values()) < 1_000


def test_counts_do_not_depend_on_partitioner_batch_size_or_lag(tmp_path):
    driver = GateDriver(tmp_path, "dedupe: {window: 10ms}")
    sends = st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 40), st.integers(0, 5)), min_size=1, max_size=20
    )

    @settings(max_examples=80, derandomize=True, deadline=None, database=None)
    @given(sends, st.randoms(use_true_random=False))
    def check(sends, chance):
        driver.clear()
        opened, accepted = {}, 0
        for id, time, partition in sorted(sends, key=lambda send: send[1]):
            driver.send(event(id), at=NOW - 100 + time, partition=partition)
            if id not in opened or time - opened[id] > 10:
                opened[id], accepted = time, accepted + 1
        while driver.waiting:
            driver.step([chance.choice(driver.waiting)], most=chance.choice([1, 3, 100]))
        assert driver.outcome_counts == (len(sends), accepted, 0, len(sends) - accepted)

    check()


def test_a_wild_timestamp_counts_as_now(tmp_path):
    driver = (
        GateDriver(tmp_path).send(event(1), at=NOW + 10**13).send(event(1), at=NOW - 5).send(event(1), at=-1)
    )
    assert driver.drain(stamped=False).outcome_counts == (3, 1, 0, 2)
    assert driver.totals.newest["arrival"] == NOW


def test_within_a_partition_offsets_say_which_row_is_newer_whatever_producers_clocks_say(tmp_path):
    driver = GateDriver(tmp_path, "dedupe: {updates: accept}")
    for amount, at in (1, NOW - 900), (2, NOW - 700), (1, NOW - 750):
        driver.send(event(1, amount), at=at)
    assert [record["amount"] for record in driver.drain(stamped=False).accepted] == [1, 2, 1]


def test_rows_that_are_read_again_are_duplicates_even_where_updates_pass(tmp_path):
    driver = GateDriver(tmp_path, "dedupe: {updates: accept}").send(event(1, 1), event(1, 2)).drain()
    driver.offsets["raw", 0] = 0
    assert driver.send(event(1, 1), event(1, 2)).drain().outcome_counts == (4, 2, 0, 2)


def test_a_lagging_conflict_does_not_let_a_duplicate_through(tmp_path):
    driver = GateDriver(tmp_path, "dedupe: {window: 10ms}")
    for partition, (amount, at) in enumerate([(1, 0), (2, 11), (2, 5), (1, 7)]):
        driver.send(event(1, amount), at=NOW - 100 + at, partition=partition).drain()
    assert driver.outcome_counts == (4, 2, 1, 1)
