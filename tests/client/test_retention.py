from headrace.client.retention import expire
from headrace.clock import now_ms
from tests.events import event
from tests.site import eventually

DAY = 86_400_000
TWO_DAYS = "slaProperties: [{property: retention, value: 2, unit: d}]"


def kept(site, topic):
    return int(site.cluster.config(topic)["retention.ms"])


def test_our_topics_follow_the_contract_and_quarantine_never_does(site):
    site.stream("masked: true", note="tags: [pii]", more=TWO_DAYS)
    raw, masked = site.topic("raw"), site.catalog.get("events").masked.topic
    eventually(lambda: kept(site, raw) == kept(site, masked) == 2 * DAY)
    assert {kept(site, site.topic(role)) for role in ("validated", "quarantine", "inbox", "journal")} == {-1}
    assert site.apply()["events"].changes == []
    site.stream("masked: true", note="tags: [pii]")
    eventually(lambda: (kept(site, raw), kept(site, masked)) == (7 * DAY, -1))


def test_validated_records_expire_by_when_they_were_written_and_others_topics_are_left_alone(site):
    theirs = site.create_topic("theirs", 1)
    report = site.stream(f"topics: {{raw: {theirs}}}", more=TWO_DAYS)
    assert any("retention is for its owner" in note for note in report["events"].notes)
    assert kept(site, theirs) == 7 * DAY
    manifest, now = site.catalog.get("events"), now_ms()
    for day, timestamp in (1, now + 60_000), (2, 1_000):
        site.send([event(day)], partition=0, timestamp=timestamp)
        site.drain(only=["gate"])
        expire(site.catalog, manifest, now + day * DAY)
    assert site.accepted_ids() == ["1", "2"]
    expire(site.catalog, manifest, now + 3 * DAY)
    assert site.accepted_ids() == ["2"]
