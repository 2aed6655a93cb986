"""The contract's retention in quarantine. Passes are made as of later times, so no test waits for one."""

from msgspec.structs import replace

from headrace.client import headers as h
from headrace.clock import now_ms, parse_time
from headrace.ops.quarantine.closing import discard_records
from headrace.ops.quarantine.erasing import erase_records
from headrace.pipelines.gate import expiry
from headrace.pipelines.gate.expiry import Deadlines, deadlines, expire
from tests.events import event
from tests.ops.quarantine.test_erasures import held_ids
from tests.ops.quarantine.test_on_kafka import choose, drain, listing, replay

DAY = 86_400_000
RETENTION = "slaProperties: [{property: retention, value: 30, unit: d}]"


def test_every_attempt_goes_by_the_first_quarantine_and_open_records_are_counted(site, monkeypatch):
    site.stream(id="", more=RETENTION)
    old = [event(id, -1) for id in ("moved", "erased", "failed", "unmarked", "discarded")]
    site.send(old, partition=1, headers=[("headrace.producer", b"till")])
    drain(site)
    between = now_ms()
    site.send([event("young", -1)], partition=1)
    replay(site, where="id = 'failed'")
    discard_records(choose(site, where="id = 'discarded'"), "a test")
    erase_records(choose(site, where="id = 'erased'"), "asked to")
    drain(site)
    replay(site, where="id = 'unmarked'")
    with monkeypatch.context() as patch:  # Attempts that are stored may lack the header.
        patch.setattr(h, "FIRST_QUARANTINED", "headrace.other")
        drain(site)
    status = site.status()
    oldest, expires = (parse_time(status["quarantine"][what]) for what in ("oldest", "expires"))
    assert expires - oldest == 30 * DAY
    assert listing(site)["groups"][0]["expires"] == status["quarantine"]["expires"]

    manifest = site.catalog.get("events")
    expire(site.catalog, manifest, between + 29 * DAY)
    assert len(held_ids(site)) == 7
    expire(site.catalog, manifest, between + 30 * DAY)
    drain(site)
    assert held_ids(site) == ["young"]
    assert site.books() == (6, 0, 8, 0)
    status, listed = site.status(), listing(site)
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


def test_old_records_get_notice_of_a_new_or_shorter_retention_and_then_workers_delete_them(site, monkeypatch):
    site.stream(id="")
    site.send([event(1, -1)])
    drain(site)
    site.stream(id="", more=RETENTION)
    later = now_ms() + 100 * DAY
    monkeypatch.setattr(expiry, "now_ms", lambda: later)
    drain(site)
    manifest = site.catalog.get("events")
    assert held_ids(site) == ["1"]
    assert abs(parse_time(site.status()["quarantine"]["expires"]) - (later + 7 * DAY)) < 1_000
    later += 7 * DAY
    assert deadlines(site.catalog, replace(manifest, retention_ms=2 * DAY)) == Deadlines(
        retention_ms=2 * DAY, not_before=later + DAY
    )
    drain(site)
    assert (held_ids(site), site.books(), site.status()["expired"]) == ([], (1, 0, 1, 0), 1)


def test_a_topic_that_is_not_ours_is_left_alone(site):
    site.stream(f"topics: {{quarantine: {site.create_topic('theirs', 4)}}}", more=RETENTION)
    site.send([event(1, -1)])
    drain(site)
    expire(site.catalog, site.catalog.get("events"), now_ms() + 100 * DAY)
    assert (held_ids(site), site.status()["quarantine"]["expires"]) == (["1"], None)
