"""Forwarded records travel in packs."""

import msgspec
import numpy as np
import pytest
from confluent_kafka import Message

from headrace.catalog import topic_configs
from headrace.catalog.inbox import ARRIVED, PACK_HEADERS, PACK_RECORDS, InboxPack
from headrace.core.errors import ConfigError
from headrace.pipelines.gate.inbox import InboxUnpacker
from headrace.pipelines.processor.api import ProcessorResult
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.processor.consumer import sizes_without_packs
from tests.events import avro, event
from tests.gate_driver import NOW, DriverRecord, GateDriver

HOME = "inbox", 3
KEY = b"abc"


def forwarded(driver, *records, **options):
    driver.send(*records, key=KEY, **options).step([("raw", 0)])
    return [InboxPack.load(one.value, one.headers) for one in driver.queues[HOME]]


@pytest.mark.parametrize("most", [400, 10**9])
def test_records_keep_their_order_wherever_a_batch_ends_and_whatever_is_aborted(tmp_path, most):
    driver, count = GateDriver(tmp_path), PACK_RECORDS + 10
    packs = forwarded(driver, *(event(n, n) for n in range(count)))
    assert [len(one.values) for one in packs] == [PACK_RECORDS, 10]
    while driver.waiting:
        driver.step([HOME], most, commit=False)
        driver.step([HOME], most)
    assert [one["amount"] for one in driver.accepted] == list(range(count))
    assert driver.outcome_counts == (count, count, 0, 0)
    assert driver.totals.partial_pack == ((packs[0].id_at(0), 800) if most == 400 else (0, 0))


def test_no_more_packs_are_unpacked_than_the_batch_has_room_for(tmp_path):
    driver = GateDriver(tmp_path)
    forwarded(driver, event(1), event(2))
    pack = driver.queues[HOME][0]
    batch = RecordBatch.of(
        Message("inbox", 3, offset, None, pack.value, pack.headers, timestamp=(1, NOW)) for offset in range(9)
    )
    assert [len(sizes_without_packs(batch, inbox)) for inbox in ("inbox", "another")] == [0, 9]
    inbox = InboxUnpacker(batch, driver.transactions(), driver.gate.manifest, 3)
    assert list(inbox.records.offsets) == [0, 0, 1, 1]
    for left, consumed, handled in (0, 2, 4), (1, 1, 3), (3, 0, 1), (4, 0, 0):
        result = inbox.complete(ProcessorResult(deferred=range(4 - left, 4)))
        assert (result.deferred, consumed + result.unpacked) == (range(consumed, 9), handled)


def test_progress_in_a_pack_does_not_count_for_an_inbox_that_was_made_again(tmp_path):
    driver = GateDriver(tmp_path)
    forwarded(driver, event(1), event(2))
    driver.step([HOME], 1)
    driver.gate.manifest.topic_ids["inbox"] = "another"
    assert driver.drain().outcome_counts == (2, 2, 0, 1)


@pytest.mark.parametrize("count", [2, 5])
def test_progress_in_a_pack_does_not_count_for_another_at_its_offset(tmp_path, count):
    driver = GateDriver(tmp_path)
    forwarded(driver, *map(event, range(5)))
    driver.step([HOME], 3)
    driver.drain().offsets[HOME] = 0  # The partition was truncated.
    forwarded(driver, *map(event, range(5, 5 + count)))
    assert driver.drain().outcome_counts == (5 + count, 5 + count, 0, 0)


def test_no_pack_is_larger_than_the_inbox_takes(tmp_path):
    limits = topic_configs.limits_of(topic_configs.configs_by_role(0))
    driver = GateDriver(tmp_path, limits=msgspec.structs.replace(limits, inbox_bytes=20_000))
    sizes = [10, 18_000, 10, 9_000, 9_000, 9_000, *[1] * 300, 18_800]
    records = [event(n, note="x" * size) for n, size in enumerate(sizes)]
    assert len(forwarded(driver, *records, headers=[("a", b"b")])) < 10
    assert max(len(one.value) for one in driver.queues[HOME]) < 20_000
    assert [len(one["note"]) for one in driver.drain().accepted] == sizes


def test_records_of_both_formats_and_of_both_topics_keep_their_order_and_their_sources(tmp_path):
    driver = GateDriver(tmp_path).send(event("abc"), partition=3).drain()
    old = [("headrace.format", b"1"), ("headrace.source", b"earlier:7:8"), ("headrace.arrived", b"%d" % NOW)]
    driver.queues[HOME].append(DriverRecord(avro(event("abc", 2), 1), None, 3, NOW, old))
    driver.queues["inbox", 1].append(DriverRecord(avro(event("abc", 4), 1), None, 1, NOW, None))
    driver.send(event("abc", 3), partition=1).step([("raw", 1), ("inbox", 1)])
    sources = [dict(one.headers)["headrace.source"] for one in driver.drain().quarantine]
    assert sources == [b"earlier:7:8", b"raw:1:0", b"inbox:1:0"]
    assert driver.outcome_counts == (3, 1, 3, 0)


@pytest.mark.parametrize(
    "change",
    [
        {"keys": []},
        {"keys": [None, None]},
        {"topic": ""},
        {"topic": "a:b"},
        {"numbers": np.full(4, -1).tobytes()},
        {"headers": [1]},
    ],
)
def test_what_is_no_valid_pack_counts_as_raw(tmp_path, change):
    driver = GateDriver(tmp_path)
    value = msgspec.msgpack.encode(msgspec.structs.replace(forwarded(driver, event(1))[0], **change))
    driver.queues[HOME][0] = DriverRecord(value, None, 3, NOW, PACK_HEADERS)
    assert [one.value for one in driver.drain().quarantine] == [value]


@pytest.mark.parametrize("arrived", [-(2**63), 10**17])
def test_an_arrival_that_is_no_date_counts_as_now(tmp_path, arrived):
    driver = GateDriver(tmp_path)
    table = (pack := forwarded(driver, event(1))[0]).table.copy()
    table[ARRIVED] = arrived
    pack.numbers = table.tobytes()
    driver.queues[HOME][0] = DriverRecord(msgspec.msgpack.encode(pack), None, 3, NOW, PACK_HEADERS)
    assert driver.drain().outcome_counts == (1, 1, 0, 0)
    assert driver.totals.newest == {"arrival": NOW, "accepted": NOW}


def test_a_pack_in_the_raw_topic_is_not_unpacked(tmp_path):
    driver = GateDriver(tmp_path)
    forwarded(driver, event(1))
    driver.send(driver.queues[HOME].pop().value, partition=3, headers=PACK_HEADERS)
    assert driver.drain().outcome_counts == (2, 0, 1, 0)


def test_only_a_later_format_is_refused(tmp_path):
    driver = GateDriver(tmp_path)
    for version in b"0", b"01":
        driver.queues[HOME].append(DriverRecord(b"", None, 3, NOW, [("headrace.format", version)]))
    assert driver.drain().outcome_counts == (2, 0, 2, 0)
    driver.queues[HOME].append(DriverRecord(b"", None, 3, NOW, [("headrace.format", b"3")]))
    with pytest.raises(ConfigError, match="format version 3"):
        driver.drain()
