from headrace.client import retention
from headrace.client.homes import home_partitions
from headrace.client.retention import expire
from headrace.clock import now_ms
from tests.events import avro, event, write_stream
from tests.pipelines.join.table import PIPELINE, PLACED, spot, write_join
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
    eventually(lambda: (kept(site, raw), kept(site, masked)) == (-1, -1))


def test_validated_records_expire_by_when_they_were_written_and_others_topics_are_left_alone(site):
    theirs = site.create_topic("theirs", 1)
    report = site.stream(f"topics: {{raw: {theirs}}}", more=TWO_DAYS)
    assert any("retention is for its owner" in note for note in report["events"].notes)
    assert kept(site, theirs) == 7 * DAY
    validated, now = site.topic("validated"), now_ms()
    for day, timestamp in (1, now + 60_000), (2, 1_000):
        site.send([event(day)], partition=0, timestamp=timestamp)
        site.drain(only=["gate"])
        expire(site.catalog, validated, 2 * DAY, now + day * DAY)
    assert site.accepted_ids() == ["1", "2"]
    expire(site.catalog, validated, 2 * DAY, now + 3 * DAY)
    assert site.accepted_ids() == ["2"]


def test_workers_expire_a_join_s_outputs_by_the_shorter_retention_of_its_sides(site, monkeypatch):
    write_join(site.root)
    for name, more in ("orders", ""), ("drivers", TWO_DAYS):
        write_stream(site.root, name, f"{PIPELINE}\nhome: key", schema=PLACED, more=more)
    site.apply()
    now = now_ms()
    for name in "orders", "drivers":
        records = [avro(spot(n, now - n * DAY), site.catalog.get(name).schema_id, PLACED) for n in (0, 1)]
        site.send(records, name, key=lambda _: b"k", partition=home_partitions([b"k"], 4)[0])
    topics = site.catalog.get_join("near").topics
    names = topics.matches, topics.late, site.topic("validated", "drivers"), site.topic("validated", "orders")

    def left_on(day):
        monkeypatch.setattr(retention, "now_ms", lambda: now + day * DAY)
        site.drain()
        return [len(site.read_topic(name)) for name in names]

    assert left_on(0) == left_on(1) == [1, 2, 2, 2]
    assert left_on(3) == [0, 0, 0, 2]
