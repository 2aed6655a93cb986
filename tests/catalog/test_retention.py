from headrace.catalog import retention
from headrace.catalog.retention import delete_expired
from headrace.contracts.home_key import home_partitions
from headrace.core.clock import now_ms
from tests.events import avro, event, write_stream
from tests.kafka_workspace import eventually
from tests.pipelines.join.driver import PIPELINE, PLACED, spot, write_join

DAY = 86_400_000
TWO_DAYS = "slaProperties: [{property: retention, value: 2, unit: d}]"


def kept(deployment, topic):
    return int(deployment.cluster.config(topic)["retention.ms"])


def test_our_topics_follow_the_contract_and_quarantine_never_does(deployment):
    deployment.stream("masked: true", note="tags: [pii]", more=TWO_DAYS)
    raw, masked = deployment.topic("raw"), deployment.catalog.get("events").masked.topic
    eventually(lambda: kept(deployment, raw) == kept(deployment, masked) == 2 * DAY)
    assert {
        kept(deployment, deployment.topic(role)) for role in ("validated", "quarantine", "inbox", "journal")
    } == {-1}
    assert deployment.apply()["events"].changes == []
    deployment.stream("masked: true", note="tags: [pii]")
    eventually(lambda: (kept(deployment, raw), kept(deployment, masked)) == (-1, -1))


def test_validated_records_expire_by_when_they_were_written_and_others_topics_are_left_alone(deployment):
    theirs = deployment.create_topic("theirs", 1)
    report = deployment.stream(f"topics: {{raw: {theirs}}}", more=TWO_DAYS)
    assert any("retention is for its owner" in note for note in report["events"].notes)
    assert kept(deployment, theirs) == 7 * DAY
    validated, now = deployment.topic("validated"), now_ms()
    for day, timestamp in (1, now + 60_000), (2, 1_000):
        deployment.send([event(day)], partition=0, timestamp=timestamp)
        deployment.drain(only=["gate"])
        delete_expired(deployment.catalog, validated, 2 * DAY, now + day * DAY)
    assert deployment.accepted_ids() == ["1", "2"]
    delete_expired(deployment.catalog, validated, 2 * DAY, now + 3 * DAY)
    assert deployment.accepted_ids() == ["2"]


def test_workers_expire_a_join_s_outputs_by_the_shorter_retention_of_its_sides(deployment, monkeypatch):
    write_join(deployment.root)
    for name, more in ("orders", ""), ("drivers", TWO_DAYS):
        write_stream(deployment.root, name, f"{PIPELINE}\nhome: key", schema=PLACED, more=more)
    deployment.apply()
    now = now_ms()
    for name in "orders", "drivers":
        records = [
            avro(spot(n, now - n * DAY), deployment.catalog.get(name).schema_id, PLACED) for n in (0, 1)
        ]
        deployment.send(records, name, key=lambda _: b"k", partition=home_partitions([b"k"], 4)[0])
    topics = deployment.catalog.get_join("near").topics
    names = (
        topics.matches,
        topics.late,
        deployment.topic("validated", "drivers"),
        deployment.topic("validated", "orders"),
    )

    def left_on(day):
        monkeypatch.setattr(retention, "now_ms", lambda: now + day * DAY)
        deployment.drain()
        return [len(deployment.read_topic(name)) for name in names]

    assert left_on(0) == left_on(1) == [1, 2, 2, 2]
    assert left_on(3) == [0, 0, 0, 2]
