"""A worker that is short of memory or of disk space."""

import os
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from headrace.errors import HeadraceError, Unreachable
from headrace.ops.seat import take_seat
from headrace.pipelines.engine.budget import Allowance, Budget
from headrace.pipelines.engine.plan import Result
from headrace.pipelines.engine.transactions import Writer
from headrace.pipelines.gate.plan import GatePlan
from headrace.pipelines.state.disk import DiskUnwritable, disk_faults
from headrace.pipelines.state.generation import Generation
from headrace.pipelines.state.store import Store
from headrace.schemas.registry import Registry
from tests.events import avro, event
from tests.pipelines.engine.test_budget import UNIONS, schema
from tests.site import eventually


@pytest.fixture
def disk(monkeypatch):
    """Its free space is what the test says."""
    disk = SimpleNamespace(f_bavail=2**40, f_frsize=1)
    monkeypatch.setattr(os, "statvfs", lambda path: disk)
    return disk


def test_batches_are_cut_to_their_decoded_size_and_a_larger_record_still_passes(site, monkeypatch):
    monkeypatch.setattr(Allowance, "batch_bytes", 2**22)
    monkeypatch.setattr(Allowance, "write_buffer_bytes", 100)
    process, sizes = GatePlan.process, []

    def noting(plan, batch, *rest):
        result = process(plan, batch, *rest)
        sizes.append((len(batch), batch.size))
        return result

    monkeypatch.setattr(GatePlan, "process", noting)
    site.stream()
    # Only the writer's schema has the array, which is decoded all the same.
    schema_id = Registry(site.env.registry).register(f"{site.env.prefix}unions", schema(UNIONS))
    records = [event(n, more=[7] * (20_000 if n == 30 else 500)) for n in range(60)]
    values = [avro(record, schema_id, UNIONS) for record in records]
    site.send(values * 2)
    site.drain()
    assert sorted(message.value() for message in site.read("validated")) == sorted(values)
    assert site.books() == (120, 60, 0, 60)
    assert max(size for records, size in sizes if records > 1) < 2**22 / 100


@pytest.mark.parametrize("outage", [False, True])
def test_a_stream_that_waits_with_an_oversized_record_lets_others_decode_theirs(site, monkeypatch, outage):
    monkeypatch.setattr(Allowance, "batch_bytes", 100)
    join, process, budgets, locked = Budget.join, GatePlan.process, [], []

    def waiting(plan, batch, *rest):
        if batch:
            locked.append(budgets[0].oversized.locked())
        if not batch or len(locked) > 3:
            return process(plan, batch, *rest)
        if outage:
            raise Unreachable("the registry is down")
        return Result(deferred=range(len(batch)))

    monkeypatch.setattr(Budget, "join", lambda budget: budgets.append(budget) or join(budget))
    monkeypatch.setattr(GatePlan, "process", waiting)
    site.stream()
    site.send([event(0), event(1)], key=lambda record: record["id"])
    site.drain()
    assert site.books() == (2, 2, 0, 0)
    assert locked[:5] == [True, False, False, False, True]


def test_records_with_large_headers_are_queued_a_portion_at_a_time(site):
    topic, queued = site.create_topic("headers", 1), []
    with closing(Writer(site.env, "headers", 1_000_000, 1_000_000)) as writer:
        writer.queue_bytes, produce = 100_000, writer._produce

        def noting(*arguments):
            produce(*arguments)
            queued.append(len(writer._producer))

        writer._produce = noting
        writer.begin()
        writer.write(topic, [(b"%d" % n, None, 0, 0, [("why", bytes(10_000))]) for n in range(100)])
        writer.commit()
    assert [message.value() for message in site.read_topic(topic)] == [b"%d" % n for n in range(100)]
    assert max(queued) < 15


@pytest.mark.parametrize("rocksdb_fails", [False, True])
def test_a_full_disk_keeps_the_state_and_the_stream_waiting_until_there_is_room(
    site, disk, monkeypatch, rocksdb_fails
):
    put, wipe, wiped = Generation.put, Store.wipe, []

    def failing(generation, values):
        if rocksdb_fails and not disk.f_bavail:
            with disk_faults(site.root):
                raise Exception("IO error: No space left on device: While appending to file")
        put(generation, values)

    monkeypatch.setattr(Generation, "put", failing)
    site.stream()
    with site.running():
        site.send([event(n) for n in range(40)], key=lambda record: record["id"])
        eventually(lambda: site.status()["accepted"] == 40)
        monkeypatch.setattr(Store, "wipe", lambda store: wiped.append(wipe(store)))
        disk.f_bavail = 0
        site.send([event(40)], key=lambda record: record["id"])
        eventually(lambda: site.status()["gate"] == "waiting")
        site.send([event(n) for n in range(50)], key=lambda record: record["id"])
        for _ in range(5):
            time.sleep(0.3)
            (reason,) = (status := site.status())["waiting"]
            assert "the state disk is full; free at least 2 MiB" in reason
            assert status["accepted"] <= 41
        disk.f_bavail = 2**40
        eventually(lambda: site.books() == (91, 50, 0, 41) and site.status()["gate"] == "ok")
    assert not wiped


def test_a_start_on_a_full_disk_says_so(tmp_path, disk):
    disk.f_bavail = 0
    with (
        pytest.raises(DiskUnwritable, match=f"disk is full; free at least 1 MiB for {tmp_path}"),
        take_seat(tmp_path, "test"),
    ):
        pass


def test_a_start_in_a_folder_that_cannot_be_written_says_so(tmp_path):
    (tmp_path / ".headrace").touch()
    with pytest.raises(HeadraceError, match="cannot write the state in"), take_seat(tmp_path, "test"):
        pass
