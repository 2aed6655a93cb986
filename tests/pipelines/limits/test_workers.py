"""Limits with real workers, on a real broker."""

import signal
import threading
from collections import Counter
from dataclasses import replace
from itertools import count

import pytest

from headrace.contracts.home_key import home_partitions
from headrace.core.clock import now_ms
from headrace.core.errors import ConfigError, Unreachable
from headrace.kafka.transactions import TransactionalProducer
from headrace.ops.worker.run import run
from headrace.pipelines.processor.stream_processor import ProcessorTuning
from tests.events import event
from tests.kafka_workspace import eventually
from tests.pipelines.processor import crashing_worker


def test_four_workers_with_kills_admit_exactly_the_limit(deployment):
    deployment.stream("rateLimits: [{per: account, limit: 700, window: 5200w}]")
    deployment.send([event(n, account="hot" if n % 5 else f"cold{n}") for n in range(2_000)])
    doomed = [
        deployment.spawn(crashing_worker.__file__, step, 9)
        for step in ("outputs", "journal", "ledger", "offsets")
    ]
    eventually(lambda: sum(worker.poll() == -signal.SIGKILL for worker in doomed) >= 3)
    for worker in doomed:
        worker.kill()
        worker.wait()
    workers = [deployment.spawn("-m", "headrace", "run", "--drain") for _ in range(4)]
    assert [worker.wait(120) for worker in workers] == [0] * 4
    assert Counter(one["account"] == "hot" for one in deployment.accepted()) == {True: 700, False: 400}
    assert deployment.outcome_counts() == (2_000, 1_100, 900, 0)


def fail_commits(monkeypatch, every):
    commit, calls = TransactionalProducer.commit, count()

    def failing(writer):
        if next(calls) % every == every - 1:
            raise Unreachable("the commit failed")
        commit(writer)

    monkeypatch.setattr(TransactionalProducer, "commit", failing)


def test_a_batch_charged_during_a_commit_that_fails_lets_no_more_through(deployment, monkeypatch):
    deployment.stream("partitions: 1\nrateLimits: [{limit: 50, window: 5200w}]")
    deployment.send([event(n) for n in range(200)], partition=0)
    fail_commits(monkeypatch, every=3)
    deployment.drain(most_records=20)
    assert deployment.outcome_counts() == (200, 50, 150, 0)


def test_a_throttle_slows_a_backlog_and_quarantines_nothing(deployment):
    deployment.stream("rateLimits: [{limit: 400, window: 1s, action: throttle}]")
    deployment.send([event(n) for n in range(1_300)])
    began = now_ms()
    deployment.drain()
    assert now_ms() // 1000 - began // 1000 >= 3
    assert deployment.outcome_counts() == (1_300, 1_300, 0, 0)
    assert len(set(deployment.accepted_ids())) == 1_300


def test_workers_on_new_disks_go_on_inside_a_pack_whatever_commits_fail(deployment, monkeypatch):
    """With no primary key to drop a repeat by, and all records of one home."""
    pipeline = "home: account\nrateLimits: [{limit: 100, window: 500ms, action: throttle}]"
    moves = "{transitions: {field: note, moves: {NEW: NEW}}}"
    deployment.stream(
        pipeline, id="", more=f"      - {{type: custom, engine: headrace, implementation: {moves}}}"
    )
    away = (home_partitions([b"a"], 4)[0] + 1) % 4
    deployment.send([event(n, n, account="a") for n in range(900)], partition=away)
    fail_commits(monkeypatch, every=4)
    with deployment.running(name="first"):
        eventually(lambda: deployment.status()["accepted"])
    deployment.drain()
    assert [one["amount"] for one in deployment.accepted()] == list(range(900))
    assert deployment.outcome_counts() == (900, 900, 0, 0)


def test_a_stream_says_that_it_waits_for_redis_and_drops_its_keys_behind_it(deployment, server):
    deployment.stream("rateLimits: [{limit: 50, window: 1s}]")
    deployment.send([event(n) for n in range(20)])
    server.stop()
    with deployment.running(replace(deployment.env, redis=server.url), cleanup_seconds=0.2, skew_ms=0):
        eventually(lambda: "which holds the rate limits" in str(deployment.status()))
        assert deployment.outcome_counts() == (0, 0, 0, 0)
        server.start()
        eventually(lambda: deployment.status()["accepted"] == 20)
        eventually(lambda: [key[-7:] for key in server.client.keys("*")] == [b"settled"])


def test_limits_without_a_redis_are_refused_at_the_start(deployment):
    deployment.stream("rateLimits: [{limit: 1, window: 1s}]")
    with pytest.raises(ConfigError, match="rateLimits need Redis"):
        run(
            deployment.workspace,
            replace(deployment.env, redis=None),
            threading.Event(),
            drain=True,
            tuning=ProcessorTuning(),
        )
