"""The contract's retention in quarantine. Passes are made as of later times, so no test waits for one."""

from msgspec.structs import replace

from headrace.catalog.quarantine import QuarantineDeadlines, deadlines
from headrace.core.clock import now_ms, parse_time
from headrace.kafka import headers as h
from headrace.ops.quarantine.commands import discard_records
from headrace.ops.quarantine.erase import erase_records
from headrace.pipelines.gate import quarantine_deletion
from headrace.pipelines.gate.quarantine_deletion import expire
from tests.events import event
from tests.ops.quarantine.test_erasures import quarantined_ids
from tests.ops.quarantine.test_on_kafka import choose, drain, listing, replay

DAY = 86_400_000
RETENTION = "slaProperties: [{property: retention, value: 30, unit: d}]"


def test_every_attempt_goes_by_the_first_quarantine_and_open_records_are_counted(deployment, monkeypatch):
    deployment.stream(id="", more=RETENTION)
    old = [event(id, -1) for id in ("moved", "erased", "failed", "unmarked", "discarded")]
    deployment.send(old, partition=1, headers=[("headrace.producer", b"till")])
    drain(deployment)
    between = now_ms()
    deployment.send([event("young", -1)], partition=1)
    replay(deployment, where="id = 'failed'")
    discard_records(choose(deployment, where="id = 'discarded'"), "a test")
    erase_records(choose(deployment, where="id = 'erased'"), "asked to")
    drain(deployment)
    replay(deployment, where="id = 'unmarked'")
    with monkeypatch.context() as patch:  # Attempts that are stored may lack the header.
        patch.setattr(h, "FIRST_QUARANTINED", "headrace.other")
        drain(deployment)
    status = deployment.status()
    oldest, expires = (parse_time(status["quarantine"][what]) for what in ("oldest", "expires"))
    assert expires - oldest == 30 * DAY
    assert listing(deployment)["groups"][0]["expires"] == status["quarantine"]["expires"]

    manifest = deployment.catalog.get("events")
    expire(deployment.catalog, manifest, between + 29 * DAY)
    assert len(quarantined_ids(deployment)) == 7
    expire(deployment.catalog, manifest, between + 30 * DAY)
    drain(deployment)
    assert quarantined_ids(deployment) == ["young"]
    assert deployment.outcome_counts() == (6, 0, 8, 0)
    status, listed = deployment.status(), listing(deployment)
    assert (status["expired"], status["quarantine"]["open"], listed["open"], listed["missing"]) == (
        3,
        1,
        1,
        0,
    )
    assert {name: one["open"] for name, one in status["quarantine_by"]["producer"].items()} == {
        "till": 0,
        "unnamed": 1,
    }


def test_old_records_get_notice_of_a_new_or_shorter_retention_and_then_workers_delete_them(
    deployment, monkeypatch
):
    deployment.stream(id="")
    deployment.send([event(1, -1)])
    drain(deployment)
    deployment.stream(id="", more=RETENTION)
    later = now_ms() + 100 * DAY
    monkeypatch.setattr(quarantine_deletion, "now_ms", lambda: later)
    monkeypatch.setattr("headrace.catalog.quarantine.now_ms", lambda: later)
    drain(deployment)
    manifest = deployment.catalog.get("events")
    assert quarantined_ids(deployment) == ["1"]
    assert abs(parse_time(deployment.status()["quarantine"]["expires"]) - (later + 7 * DAY)) < 1_000
    later += 7 * DAY
    assert deadlines(deployment.catalog, replace(manifest, retention_ms=2 * DAY)) == QuarantineDeadlines(
        retention_ms=2 * DAY, not_before=later + DAY
    )
    drain(deployment)
    assert (quarantined_ids(deployment), deployment.outcome_counts(), deployment.status()["expired"]) == (
        [],
        (1, 0, 1, 0),
        1,
    )


def test_a_topic_that_is_not_ours_is_left_alone(deployment):
    deployment.stream(f"topics: {{quarantine: {deployment.create_topic('theirs', 4)}}}", more=RETENTION)
    deployment.send([event(1, -1)])
    drain(deployment)
    expire(deployment.catalog, deployment.catalog.get("events"), now_ms() + 100 * DAY)
    assert (quarantined_ids(deployment), deployment.status()["quarantine"]["expires"]) == (["1"], None)
