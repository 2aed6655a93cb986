"""One outcome a record, whatever happens to a worker."""

import os
import random
import shutil
import signal
import threading
from itertools import count

import numpy as np
import pytest
from confluent_kafka import KafkaError, Message

from headrace.core.disk import StateCorrupted
from headrace.core.errors import Unreachable
from headrace.kafka.transactions import TransactionalProducer
from headrace.pipelines.gate.processor import GateProcessor
from headrace.pipelines.processor import consumer
from headrace.pipelines.processor.batch import MemoryFootprint
from headrace.pipelines.processor.budget import MemoryAllowance
from headrace.pipelines.processor.consumer import BatchConsumer
from headrace.pipelines.state import runs
from headrace.pipelines.state.store import StateStore, WriteBuffer
from tests.events import event
from tests.kafka_workspace import eventually
from tests.pipelines.processor import crashing_worker

GOOD, BAD = 400, 30


@pytest.fixture
def filled(deployment):
    """Every good record twice, and some bad ones, unkeyed and shuffled over the partitions."""
    deployment.stream()
    records = [event(n) for n in range(GOOD)] * 2 + [event(f"bad-{n}", -1) for n in range(BAD)]
    random.Random(1).shuffle(records)
    deployment.send(records)
    return deployment


def assert_one_outcome_each(deployment, sent_again=0):
    assert deployment.accepted_ids() == sorted(map(str, range(GOOD)))
    sources = [dict(message.headers())["headrace.source"] for message in deployment.read("quarantine")]
    assert len(sources) == len(set(sources)) == BAD
    assert deployment.outcome_counts() == (2 * GOOD + BAD + sent_again, GOOD, BAD, GOOD + sent_again)


@pytest.mark.parametrize("step", crashing_worker.STEPS)
def test_a_kill_after_any_step_of_the_commit_loses_and_doubles_nothing(filled, step):
    for lose_disk in False, True:
        assert filled.spawn(crashing_worker.__file__, step, 9).wait() == -9
        if lose_disk:
            shutil.rmtree(filled.root / ".headrace")
    assert filled.spawn(crashing_worker.__file__, step, 9).wait() == -9
    filled.drain()
    assert_one_outcome_each(filled)


@pytest.mark.parametrize("step", ["journal", "offsets"])
def test_a_worker_that_wakes_after_another_took_over_changes_nothing(filled, step):
    sleeper = filled.spawn(crashing_worker.__file__, step, int(signal.SIGSTOP))
    os.waitpid(sleeper.pid, os.WUNTRACED)
    with filled.running():
        eventually(lambda: filled.status()["accepted"] == GOOD)
        sleeper.send_signal(signal.SIGCONT)
        assert sleeper.wait() == 0
    filled.drain()
    assert_one_outcome_each(filled)


@pytest.mark.parametrize("went_through", [False, True])
@pytest.mark.parametrize("nth", [1, 4])
def test_a_commit_of_unknown_outcome_is_settled_from_kafka(filled, monkeypatch, went_through, nth):
    commit, calls = TransactionalProducer.commit, []

    def unsure(producer):
        calls.append(producer)
        if len(calls) != nth or went_through:
            commit(producer)
        if len(calls) == nth:
            raise Unreachable("the reply was lost")

    monkeypatch.setattr(TransactionalProducer, "commit", unsure)
    filled.drain(most_records=100)
    assert calls[nth] is not calls[nth - 1]
    assert_one_outcome_each(filled)


def test_records_lost_in_a_failed_read_ahead_are_read_again(filled, monkeypatch):
    poll, ahead = BatchConsumer.poll, []

    def failing(consumer, most, *, wait=True):
        polled = poll(consumer, most, wait=wait)
        if not wait and polled.batch:
            ahead.append(polled)
            if len(ahead) in (1, 3):
                raise Unreachable("a partition could not be read")
        return polled

    monkeypatch.setattr(BatchConsumer, "poll", failing)
    filled.drain(most_records=40)
    assert len(ahead) > 3
    assert_one_outcome_each(filled)


def test_commits_and_reads_that_fail_amid_cut_batches_and_turns_change_no_outcome(filled, monkeypatch):
    commit, consume, commits, chunks = TransactionalProducer.commit, BatchConsumer._consume, count(), count()
    error = Message(error=KafkaError(KafkaError._TRANSPORT))

    def unsure(producer):
        if (nth := next(commits)) not in (5, 19):
            commit(producer)
        if nth in (5, 12, 19):
            raise Unreachable("the reply was lost")

    def failing(reader, most, timeout, events):
        for chunk in consume(reader, most, timeout, events):
            if (chunk := list(chunk)) and next(chunks) in (2, 30, 60):
                events.append(error)
            yield chunk

    monkeypatch.setattr(TransactionalProducer, "commit", unsure)
    monkeypatch.setattr(BatchConsumer, "_consume", failing)
    monkeypatch.setattr(MemoryFootprint, "fitting", lambda _, batch, memory: min(len(batch), 37))
    monkeypatch.setattr(consumer, "CHUNK_RECORDS", 7)
    monkeypatch.setattr(consumer, "_TURN_SECONDS", 0.05)
    filled.drain(most_records=90)
    assert next(commits) > 19 and next(chunks) > 60
    assert_one_outcome_each(filled)


@pytest.mark.parametrize("went_through", [False, True])
def test_verdicts_reached_during_a_commit_stand_or_fall_with_it(deployment, monkeypatch, went_through):
    """Each record is repeated one batch later, so only the pending changes can tell."""
    deployment.stream("partitions: 1")
    deployment.send([event(n // 80 * 40 + n % 40) for n in range(800)], partition=0)
    process, commit, processed, ahead = (
        GateProcessor.process,
        TransactionalProducer.commit,
        threading.Event(),
        [],
    )

    def noting(processor, batch, states):
        result = process(processor, batch, states)
        if batch.ahead:
            ahead.append(result)
            processed.set()
        return result

    def unsure(producer):
        failing = processed.wait(0.5) and len(ahead) % 3 == 0
        processed.clear()
        if went_through or not failing:
            commit(producer)
        if failing:
            raise Unreachable("the reply was lost")

    monkeypatch.setattr(GateProcessor, "process", noting)
    monkeypatch.setattr(TransactionalProducer, "commit", unsure)
    deployment.drain(most_records=40)
    assert len(ahead) > 6
    assert [record["id"] for record in deployment.accepted()] == list(map(str, range(400)))
    assert deployment.outcome_counts() == (800, 400, 0, 400)


def test_partitions_that_move_away_and_back_bring_their_state_along(filled):
    with filled.running(name="a"):
        eventually(lambda: filled.status()["accepted"] == GOOD)
        with filled.running(name="b"):
            eventually(lambda: any((filled.root / ".headrace").glob("workers/test/b/events/*/*")))
            filled.send([event(f"new-{n}") for n in range(100)])
            eventually(lambda: filled.status()["accepted"] == GOOD + 100)
            assert filled.status()["workers"] == 2
        filled.send([event(f"new-{n}") for n in range(100)])
        eventually(lambda: filled.status()["duplicates"] == GOOD + 100)
    assert len(set(filled.accepted_ids())) == len(filled.accepted_ids()) == GOOD + 100
    assert filled.status()["workers"] == 0


def test_a_rebalance_during_a_restore_is_answered(filled, monkeypatch):
    filled.drain(most_records=40)
    restoring, joined, apply = threading.Event(), threading.Event(), StateStore.apply

    def slowly(store, *arguments):
        restoring.set()
        if "workers/test/a/" in str(store._path):
            joined.wait(2)
        elif "workers/test/b/" in str(store._path):
            joined.set()
        apply(store, *arguments)

    monkeypatch.setattr(StateStore, "apply", slowly)
    with filled.running(name="a"):
        restoring.wait()
        with filled.running(name="b"):
            assert joined.wait(30)
            filled.send([event(n) for n in range(GOOD)])
            eventually(lambda: filled.status()["duplicates"] == 2 * GOOD)
    assert_one_outcome_each(filled, sent_again=GOOD)


def test_a_disk_that_fails_after_a_commit_is_built_again(filled, monkeypatch):
    add, calls = WriteBuffer.add, []

    def failing(buffer, entries):
        calls.append(1)
        if len(calls) in (5, 7):
            raise StateCorrupted("a block is corrupt")
        add(buffer, entries)

    monkeypatch.setattr(WriteBuffer, "add", failing)
    filled.drain(most_records=100)
    assert len(calls) > 7
    assert_one_outcome_each(filled)


def test_a_saturated_bloom_filter_loses_nothing(filled, monkeypatch):
    monkeypatch.setattr(runs, "_empty_bloom", lambda keys: np.full(1, -1))
    monkeypatch.setattr(MemoryAllowance, "write_buffer_bytes", 100)
    filled.drain(most_records=100)
    assert_one_outcome_each(filled)


def test_a_broker_that_is_killed_mid_stream_loses_and_doubles_nothing(filled, stack):
    validated = filled.cluster.topic(filled.topic("validated")).partitions
    with filled.running(most_records=10):
        eventually(lambda: any(filled.cluster.ends(validated).values()))
        stack.stop("kafka", kill=True)
        stack.start("kafka")
        filled.send([event(n) for n in range(8)])
        eventually(lambda: filled.status()["duplicates"] == GOOD + 8)
    filled.drain()
    assert_one_outcome_each(filled, sent_again=8)


def test_a_crash_between_a_restore_and_the_first_commit_leaves_a_disk_that_can_be_trusted(filled):
    filled.drain(most_records=40)
    shutil.rmtree(filled.root / ".headrace")
    filled.send([event(n) for n in range(GOOD)])
    script = f"""
import os, runpy
from headrace.pipelines.processor.tasks import ActiveTasks
from headrace.pipelines.state import store
store._BUFFER_BYTES = 1
ActiveTasks.commit = lambda *_: os.kill(os.getpid(), 9)
runpy.run_path({crashing_worker.__file__!r})["main"]("store", 9, ["gate"])
"""
    assert filled.spawn("-c", script).wait() == -9
    filled.drain()
    assert_one_outcome_each(filled, sent_again=GOOD)
