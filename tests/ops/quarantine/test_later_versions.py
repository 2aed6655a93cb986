"""Replays of old versions of rows, once the gate's state has forgotten the later ones."""

import pytest

from headrace.ops.quarantine.repairs import Assignments
from headrace.ops.quarantine.replay import rehearse_replay
from tests.events import event, unframed
from tests.ops.quarantine.test_on_kafka import choose, drain, listing, replay
from tests.site import eventually

TABLE = "dedupe: {updates: accept, window: 1s}\ntombstones: pass\n"
#: Each row's second version is quarantined.
ROWS = {"updated": [1, -2, 3], "deleted": [1, -2, None], "back": [1, -2, 1], "stuck": [1, -2], "new": [-2]}


def send(site, rows, **options):
    for id, amounts in rows.items():
        records = [amount and event(id, amount) for amount in amounts]
        site.send(records, partition=0, key=lambda _, id=id: id.encode(), **options)


def expire_state(site):
    """Until the journal has lost all that it holds now. The open set is written again, further on."""
    partitions = site.cluster.topic(site.topic("journal")).partitions
    ends = site.cluster.ends(partitions)
    with site.running(only=["gate"], tidy_seconds=0.2, skew_ms=0):
        eventually(lambda: all(at >= ends[p] - 1 for p, at in site.cluster.starts(partitions).items()))


def table(site):
    records = site.read("validated")
    return {one.key().decode(): one.value() and unframed(one.value())["amount"] for one in records}


def dry_run(site):
    chooser = choose(site)
    result = rehearse_replay(chooser, Assignments(["amount=2"], chooser))
    return result["would_pass"], {one["example"][:19]: one["count"] for one in result["groups"]}


def test_an_old_version_never_passes_after_the_window_and_the_last_one_does(site):
    site.stream(TABLE.replace("1s", "3s") + "partitions: 2")
    send(site, ROWS)
    drain(site)
    expire_state(site)
    assert dry_run(site) == (2, {"a later version of ": 3})
    replay(site, "amount=2")
    drain(site)
    assert table(site) == {"updated": 3, "deleted": None, "back": 1, "stuck": 2, "new": 2}
    assert [(one["rule"], one["count"]) for one in listing(site)["groups"]] == [("superseded", 3)]


def test_offsets_decide_where_producers_clocks_run_backwards_and_the_raw_records_are_gone(site):
    raw = site.create_topic("rows", 1, {"retention.ms": "-1"})
    site.stream(TABLE + f"topics: {{raw: {raw}}}")
    send(site, {"a": [1], "b": [1]}, timestamp=3_000)
    send(site, {"a": [-2], "b": [-2]}, timestamp=2_000)
    send(site, {"a": [3]}, timestamp=1_000)
    drain(site)
    expire_state(site)
    site.cluster.trim(site.cluster.ends(site.cluster.topic(raw).partitions))
    assert dry_run(site) == (1, {"a later version of ": 1})


def test_tombstones_supersede_in_a_stream_with_no_primary_key(site):
    site.stream("tombstones: pass\npartitions: 1", id="")
    send(site, ROWS)
    drain(site)
    assert dry_run(site) == (2, {"a later version of ": 3})


@pytest.mark.parametrize("loss", ["trimmed", "compacted"])
def test_a_version_does_not_pass_where_the_validated_topic_may_have_lost_a_later_one(site, loss):
    config = {"cleanup.policy": "compact", "delete.retention.ms": "1"} if loss == "compacted" else {}
    validated = site.create_topic("table", 1, {**config, "retention.bytes": str(2**30)})
    site.stream(f"tombstones: pass\npartitions: 1\ntopics: {{validated: {validated}}}", id="")
    send(site, {"new": [-2], "other": [1]})
    drain(site)
    if loss == "trimmed":
        site.cluster.trim(site.cluster.ends(site.cluster.topic(validated).partitions))
    assert dry_run(site) == (0, {"the validated topic": 1})
