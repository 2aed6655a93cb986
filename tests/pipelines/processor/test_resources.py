"""A worker that is short of memory or of disk space."""

import errno
import os
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from headrace.core.disk import DiskUnwritable, disk_faults
from headrace.core.errors import HeadraceError, Unreachable
from headrace.kafka.transactions import TransactionalProducer
from headrace.ops.worker.context import claim_identity
from headrace.pipelines.gate.processor import GateProcessor
from headrace.pipelines.processor.api import ProcessorResult
from headrace.pipelines.processor.budget import MemoryAllowance, MemoryBudget
from headrace.pipelines.processor.stores import StateStores
from headrace.pipelines.state.store import StateStore, WriteBuffer
from headrace.schemas.registry import Registry
from tests.events import avro, event
from tests.kafka_workspace import eventually
from tests.pipelines.processor.test_budget import UNIONS
from tests.pipelines.state.test_store import filled
from tests.schemas.wire import parse


@pytest.fixture
def disk(monkeypatch):
    """Its free space is what the test says."""
    disk = SimpleNamespace(f_bavail=2**40, f_frsize=1)
    monkeypatch.setattr(os, "statvfs", lambda path: disk)
    return disk


def test_batches_are_cut_to_their_decoded_size_and_a_larger_record_still_passes(deployment, monkeypatch):
    monkeypatch.setattr(MemoryAllowance, "batch_bytes", 2**22)
    monkeypatch.setattr(MemoryAllowance, "write_buffer_bytes", 100)
    process, sizes = GateProcessor.process, []

    def noting(processor, batch, *rest):
        result = process(processor, batch, *rest)
        sizes.append((len(batch), batch.size))
        return result

    monkeypatch.setattr(GateProcessor, "process", noting)
    deployment.stream()
    # Only the writer's schema has the array, which is decoded all the same.
    schema_id = Registry(deployment.env.registry).register(f"{deployment.env.prefix}unions", parse(UNIONS))
    records = [event(n, more=[7] * (20_000 if n == 30 else 500)) for n in range(60)]
    values = [avro(record, schema_id, UNIONS) for record in records]
    deployment.send(values * 2)
    deployment.drain()
    assert sorted(message.value() for message in deployment.read("validated")) == sorted(values)
    assert deployment.outcome_counts() == (120, 60, 0, 60)
    assert max(size for records, size in sizes if records > 1) < 2**22 / 100


@pytest.mark.parametrize("outage", [False, True])
def test_a_stream_that_waits_with_an_oversized_record_lets_others_decode_theirs(
    deployment, monkeypatch, outage
):
    monkeypatch.setattr(MemoryAllowance, "batch_bytes", 100)
    join, process, budgets, locked = MemoryBudget.join, GateProcessor.process, [], []

    def waiting(processor, batch, *rest):
        if batch:
            locked.append(budgets[0].oversized.locked())
        if not batch or len(locked) > 3:
            return process(processor, batch, *rest)
        if outage:
            raise Unreachable("the registry is down")
        return ProcessorResult(deferred=range(len(batch)))

    monkeypatch.setattr(MemoryBudget, "join", lambda budget: budgets.append(budget) or join(budget))
    monkeypatch.setattr(GateProcessor, "process", waiting)
    deployment.stream()
    deployment.send([event(0), event(1)], key=lambda record: record["id"])
    deployment.drain()
    assert deployment.outcome_counts() == (2, 2, 0, 0)
    assert locked[:5] == [True, False, False, False, True]


def test_records_with_large_headers_are_queued_a_portion_at_a_time(deployment):
    topic, queued = deployment.create_topic("headers", 1), []
    with closing(TransactionalProducer(deployment.env, "headers", 1_000_000, 1_000_000)) as producer:
        producer.queue_bytes, produce = 100_000, producer._produce

        def noting(*arguments):
            produce(*arguments)
            queued.append(len(producer._producer))

        producer._produce = noting
        producer.begin()
        producer.write(topic, [(b"%d" % n, None, 0, 0, [("why", bytes(10_000))]) for n in range(100)])
        producer.commit()
    assert [message.value() for message in deployment.read_topic(topic)] == [b"%d" % n for n in range(100)]
    assert max(queued) < 15


@pytest.mark.parametrize("write_fails", [False, True])
def test_a_full_disk_keeps_the_state_and_the_stream_waiting_until_there_is_room(
    deployment, disk, monkeypatch, write_fails
):
    add, wipe, wiped = WriteBuffer.add, StateStore.wipe, []

    def failing(buffer, entries):
        if write_fails and not disk.f_bavail:
            with disk_faults(deployment.root):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        add(buffer, entries)

    monkeypatch.setattr(WriteBuffer, "add", failing)
    deployment.stream()
    with deployment.running():
        deployment.send([event(n) for n in range(40)], key=lambda record: record["id"])
        eventually(lambda: deployment.status()["accepted"] == 40)
        monkeypatch.setattr(StateStore, "wipe", lambda store: wiped.append(wipe(store)))
        disk.f_bavail = 0
        deployment.send([event(40)], key=lambda record: record["id"])
        eventually(lambda: deployment.status()["gate"] == "waiting")
        deployment.send([event(n) for n in range(50)], key=lambda record: record["id"])
        for _ in range(5):
            time.sleep(0.3)
            (reason,) = (status := deployment.status())["waiting"]
            assert "the state disk is full; free at least 2 MiB" in reason
            assert status["accepted"] <= 41
        disk.f_bavail = 2**40
        eventually(
            lambda: deployment.outcome_counts() == (91, 50, 0, 41) and deployment.status()["gate"] == "ok"
        )
    assert not wiped


def test_a_disk_that_is_full_at_the_first_restore_keeps_the_state_of_the_assigned_slots(tmp_path, disk):
    for slot in "01":
        filled(tmp_path / "id" / slot, (0, [0])).close()
    stores = StateStores(SimpleNamespace(spans=lambda asked: dict.fromkeys(asked, range(1))), tmp_path)
    disk.f_bavail = 0
    with pytest.raises(DiskUnwritable):
        stores.restore(SimpleNamespace(journal=SimpleNamespace(id="id", name="journal")), [1], lambda: None)
    stores.suspend(wipe=False)
    assert [path.parent.name for path in tmp_path.rglob("*.run")] == ["1"]


def test_a_start_on_a_full_disk_says_so(tmp_path, disk):
    disk.f_bavail = 0
    with (
        pytest.raises(DiskUnwritable, match=f"disk is full; free at least 1 MiB for {tmp_path}"),
        claim_identity(tmp_path, "test"),
    ):
        pass


def test_a_start_in_a_folder_that_cannot_be_written_says_so(tmp_path):
    (tmp_path / ".headrace").touch()
    with pytest.raises(HeadraceError, match="cannot write the state in"), claim_identity(tmp_path, "test"):
        pass
