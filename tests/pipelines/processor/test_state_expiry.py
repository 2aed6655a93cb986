"""Lag, timestamps and the purging of state."""

import shutil
import time

from headrace.core.clock import now_ms
from headrace.pipelines.processor.consumer import BatchConsumer
from tests.events import event
from tests.kafka_workspace import eventually


def trimmed(deployment, role):
    return any(
        deployment.cluster.starts(deployment.cluster.topic(deployment.topic(role)).partitions).values()
    )


def test_a_partition_that_lags_by_more_than_the_window_still_has_its_duplicates_caught(
    deployment, monkeypatch
):
    deployment.stream("dedupe: {window: 2s}")
    copies = [event(n) for n in range(50) for _ in range(4)]
    deployment.send(copies)
    assign = BatchConsumer.assign
    with monkeypatch.context() as patch:
        patch.setattr(
            BatchConsumer,
            "assign",
            lambda consumer, at: assign(
                consumer, {p: at[p] for p in at if p != (deployment.topic("raw"), 3)}
            ),
        )
        with deployment.running(cleanup_seconds=0.1, skew_ms=0):
            eventually(lambda: deployment.status()["duplicates"] == 100)
            time.sleep(3)
            deployment.send([event("late")], partition=0)
            eventually(lambda: deployment.status()["accepted"] == 51)
            time.sleep(1)
    assert not trimmed(deployment, "journal")
    deployment.drain(cleanup_seconds=0.1, skew_ms=0)
    assert deployment.outcome_counts() == (201, 51, 0, 150)


def test_state_and_inbox_are_trimmed_once_every_partition_has_passed_the_window(deployment, monkeypatch):
    monkeypatch.setattr("headrace.pipelines.state.store._BUFFER_BYTES", 1)
    deployment.stream("dedupe: {window: 1s}")
    deployment.send([event(n) for n in range(20)])
    with deployment.running(cleanup_seconds=0.1, skew_ms=0):
        eventually(lambda: trimmed(deployment, "journal") and trimmed(deployment, "inbox"))
        eventually(lambda: not any((deployment.root / ".headrace").glob("workers/test/*/events/*/*/*")))
        deployment.send([event(n) for n in range(20)] * 2)
        eventually(lambda: deployment.status()["duplicates"] == 20)
    assert deployment.outcome_counts() == (60, 40, 0, 20)


def test_even_a_short_drain_trims_what_it_has_passed(deployment):
    deployment.stream("dedupe: {window: 1ms}")
    deployment.send([event(n) for n in range(20)])
    deployment.drain(skew_ms=0)
    assert trimmed(deployment, "journal")
    assert trimmed(deployment, "inbox")


def test_a_disk_from_before_the_journals_start_is_not_trusted(deployment):
    deployment.stream("dedupe: {window: 1h}")
    deployment.send([event(n) for n in range(20)])
    deployment.drain()
    shutil.copytree(deployment.root / ".headrace", deployment.root / "old")
    deployment.send([event(n) for n in range(20, 40)])
    deployment.drain()
    deployment.cluster.trim(
        deployment.cluster.ends(deployment.cluster.topic(deployment.topic("journal")).partitions)
    )
    deployment.send([event(n) for n in range(40, 60)])
    deployment.drain()
    shutil.rmtree(deployment.root / ".headrace")
    shutil.move(deployment.root / "old", deployment.root / ".headrace")
    deployment.send([event(n) for n in range(60)])
    deployment.drain()
    assert deployment.outcome_counts() == (120, 100, 0, 20)


def test_wild_timestamps_are_kept_and_purge_nothing(deployment):
    raw = deployment.create_topic(
        "theirs", 4, {"message.timestamp.after.max.ms": str(2**62), "retention.ms": "-1"}
    )
    deployment.stream(f"topics: {{raw: {raw}}}")
    stamps = {"old": 1_000_000_000_000, "now": now_ms(), "wild": 2**60}
    with deployment.running(cleanup_seconds=0.1, skew_ms=0):
        for round in 1, 2:
            for id, stamp in stamps.items():
                deployment.send([event(id)] * 4, timestamp=stamp)
            eventually(lambda: deployment.status()["duplicates"] == 12 * round - 3)  # noqa: B023
            time.sleep(0.5)
    assert sorted(message.timestamp()[1] for message in deployment.read("validated")) == sorted(
        stamps.values()
    )
    assert deployment.cluster.config(deployment.topic("validated"))["retention.ms"] == "-1"
