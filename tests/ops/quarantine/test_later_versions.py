"""Replays of old versions of rows, once the gate's state has forgotten the later ones."""

import pytest

from headrace.ops.quarantine.repair import Assignments
from headrace.ops.quarantine.replay import dry_run_replay
from tests.events import event, unframed
from tests.kafka_workspace import eventually
from tests.ops.quarantine.test_on_kafka import choose, drain, listing, replay

TABLE = "dedupe: {updates: accept, window: 1s}\ntombstones: pass\n"
#: Each row's second version is quarantined.
ROWS = {"updated": [1, -2, 3], "deleted": [1, -2, None], "back": [1, -2, 1], "stuck": [1, -2], "new": [-2]}


def send(deployment, rows, **options):
    for id, amounts in rows.items():
        records = [amount and event(id, amount) for amount in amounts]
        deployment.send(records, partition=0, key=lambda _, id=id: id.encode(), **options)


def expire_state(deployment):
    """Until the journal has lost all that it holds now. The open set is written again, further on."""
    partitions = deployment.cluster.topic(deployment.topic("journal")).partitions
    ends = deployment.cluster.ends(partitions)
    with deployment.running(only=["gate"], cleanup_seconds=0.2, skew_ms=0):
        eventually(lambda: all(at >= ends[p] - 1 for p, at in deployment.cluster.starts(partitions).items()))


def table(deployment):
    records = deployment.read("validated")
    return {one.key().decode(): one.value() and unframed(one.value())["amount"] for one in records}


def dry_run(deployment):
    selector = choose(deployment)
    result = dry_run_replay(selector, Assignments(["amount=2"], selector))
    return result["would_pass"], {one["example"][:19]: one["count"] for one in result["groups"]}


def test_an_old_version_never_passes_after_the_window_and_the_last_one_does(deployment):
    deployment.stream(TABLE.replace("1s", "3s") + "partitions: 2")
    send(deployment, ROWS)
    drain(deployment)
    expire_state(deployment)
    assert dry_run(deployment) == (2, {"a later version of ": 3})
    replay(deployment, "amount=2")
    drain(deployment)
    assert table(deployment) == {"updated": 3, "deleted": None, "back": 1, "stuck": 2, "new": 2}
    assert [(one["rule"], one["count"]) for one in listing(deployment)["groups"]] == [("superseded", 3)]


def test_offsets_decide_where_producers_clocks_run_backwards_and_the_raw_records_are_gone(deployment):
    raw = deployment.create_topic("rows", 1, {"retention.ms": "-1"})
    deployment.stream(TABLE + f"topics: {{raw: {raw}}}")
    send(deployment, {"a": [1], "b": [1]}, timestamp=3_000)
    send(deployment, {"a": [-2], "b": [-2]}, timestamp=2_000)
    send(deployment, {"a": [3]}, timestamp=1_000)
    drain(deployment)
    expire_state(deployment)
    deployment.cluster.trim(deployment.cluster.ends(deployment.cluster.topic(raw).partitions))
    assert dry_run(deployment) == (1, {"a later version of ": 1})


def test_tombstones_supersede_in_a_stream_with_no_primary_key(deployment):
    deployment.stream("tombstones: pass\npartitions: 1", id="")
    send(deployment, ROWS)
    drain(deployment)
    assert dry_run(deployment) == (2, {"a later version of ": 3})


@pytest.mark.parametrize("loss", ["trimmed", "compacted"])
def test_a_version_does_not_pass_where_the_validated_topic_may_have_lost_a_later_one(deployment, loss):
    config = {"cleanup.policy": "compact", "delete.retention.ms": "1"} if loss == "compacted" else {}
    validated = deployment.create_topic("table", 1, {**config, "retention.bytes": str(2**30)})
    deployment.stream(f"tombstones: pass\npartitions: 1\ntopics: {{validated: {validated}}}", id="")
    send(deployment, {"new": [-2], "other": [1]})
    drain(deployment)
    if loss == "trimmed":
        deployment.cluster.trim(deployment.cluster.ends(deployment.cluster.topic(validated).partitions))
    assert dry_run(deployment) == (0, {"the validated topic": 1})
