"""Ids that pass under two home keys."""

import pytest

from headrace.contracts.rules.objectives import HOUR_MS
from headrace.contracts.workspace import Workspace
from headrace.core.clock import now_ms
from headrace.ops.monitor import id_reuse
from headrace.ops.monitor.id_reuse import IdReuseCheck, can_reuse_ids
from headrace.ops.monitor.state import IdReuseState
from headrace.ops.monitor.watch import judge_once
from tests.events import event, write_stream
from tests.ops.monitor.test_on_kafka import monitor_of

BY_ACCOUNT = "partitioned: true"


def passed(deployment, records, **options):
    deployment.send(records, **options)
    deployment.drain()
    return deployment.outcome_counts()


def found(health):
    return [(one.result.rule, one.result.value) for one in health.breaches]


@pytest.mark.parametrize(
    ("pipeline", "contract", "watched"),
    [
        ("", {"account": BY_ACCOUNT}, True),
        ("dedupe: {updates: accept}", {"account": BY_ACCOUNT}, False),
        ("", {"id": "primaryKey: true, partitioned: true"}, False),
        ("", {"id": "", "account": BY_ACCOUNT}, False),
        ("home: key", {}, True),
        ("home: primaryKey", {"account": BY_ACCOUNT}, False),
        ("tombstones: pass", {}, False),
    ],
)
def test_only_a_stream_where_the_gate_can_miss_a_conflict_is_watched(tmp_path, pipeline, contract, watched):
    write_stream(tmp_path, pipeline=pipeline, **contract)
    assert can_reuse_ids(Workspace(tmp_path).stream("events")) is watched


def test_a_reused_id_is_one_breach_through_restarts_and_shows_no_value(deployment):
    deployment.stream("dedupe: {version: revision}", account=f"{BY_ACCOUNT}, tags: [pii]")
    first = [event("planted", account="planted-a"), event("planted", account="planted-b", revision=1)]
    assert passed(deployment, [*first, first[0]]) == (3, 2, 0, 1)
    assert found(judge_once(deployment.workspace, deployment.env)["events"].health) == []

    assert passed(deployment, [event("planted", 2, account="planted-c")]) == (4, 3, 0, 1)
    health, (alert,) = judge_once(deployment.workspace, deployment.env)["events"]
    (culprit,) = (one for one in deployment.read("validated") if b"planted-c" in one.value())
    assert (health.state, found(health)) == ("degraded", [("idReuse", 1)])
    assert f"{culprit.topic()}:{culprit.partition()}:{culprit.offset()}" in alert.breach.result.summary
    stored = [one.value() for one in deployment.read_topic(f"{deployment.env.prefix}headrace.monitor")]
    assert "planted" not in f"{stored} {deployment.status()}"

    health, alerts = judge_once(deployment.workspace, deployment.env)["events"]
    assert (found(health), alerts) == ([("idReuse", 1)], [])
    (alert,) = monitor_of(deployment, lambda: now_ms() + HOUR_MS + 1).run_round().alerts
    assert alert.event == "end"


def test_under_home_key_a_repeat_with_another_kafka_key_is_found_too(deployment):
    deployment.stream("home: key")
    keys = iter("abbcd")
    records = [event(1), event(2), event(2), event(1, 5), event(2)]
    assert passed(deployment, records, key=lambda _: next(keys)) == (5, 4, 0, 1)
    assert found(judge_once(deployment.workspace, deployment.env)["events"].health) == [("idReuse", 2)]


def test_an_id_may_come_again_after_the_window(deployment):
    raw = deployment.create_topic("theirs", 4)
    deployment.stream(f"topics: {{raw: {raw}}}\ndedupe: {{window: 1h}}", account=BY_ACCOUNT)
    start = now_ms() - 9 * HOUR_MS
    deployment.send([event(1, account="a"), event(2, account="a")], timestamp=start)
    deployment.send([event(1, 2, account="b")], timestamp=start + HOUR_MS)
    assert passed(deployment, [event(2, 2, account="b")], timestamp=start + HOUR_MS + 1) == (4, 4, 0, 0)
    assert found(judge_once(deployment.workspace, deployment.env)["events"].health) == [("idReuse", 1)]


def test_reading_waits_while_the_gate_writes_more_than_a_round_can_read(deployment, monkeypatch):
    deployment.stream("partitions: 1", account=BY_ACCOUNT)
    monkeypatch.setattr(id_reuse, "_ROUND_RECORDS", 3)
    search = IdReuseCheck(deployment.workspace.stream("events"), deployment.catalog, 1_000, IdReuseState())
    search.evaluate(start := now_ms())
    for round, (now, expected) in enumerate([(start + 3_000, 0), (start + 30_000, 5)]):
        passed(deployment, [event(n, account=f"a{round}") for n in range(5)], partition=0)
        assert (search.evaluate(now).value, search.state.checked != {0: 0}) == (expected, bool(expected))


def test_memory_and_each_round_are_bounded_and_what_is_skipped_is_said(deployment, monkeypatch):
    deployment.stream("partitions: 1", account=BY_ACCOUNT)
    records = [event(n, account="a", note="x" * 10_000) for n in range(300)]
    passed(deployment, [*records, event(0, account="b"), event(150, account="b")], partition=0)
    monkeypatch.setattr(id_reuse, "_ROUND_BYTES", 1)

    def readings(capacity):
        search = IdReuseCheck(
            deployment.workspace.stream("events"), deployment.catalog, capacity, IdReuseState()
        )
        every = [search.evaluate(now_ms())]
        while search.behind:
            every.append(search.evaluate(now_ms()))
        return every

    assert [one.value for one in readings(1_000)][:3] == [0, 0, 2]
    assert readings(200)[-1].value == 1
    assert "offsets were skipped" in readings(100)[-1].summary
