from confluent_kafka import Consumer, TopicPartition
from msgspec.structs import replace

from headrace.core.clock import now_ms
from headrace.ops.seek import seek
from headrace.ops.worker.raw_retention import trim_raw_topics
from tests.events import event
from tests.kafka_workspace import eventually

DAY = 86_400_000


def retention(deployment):
    config = deployment.cluster.config(deployment.topic("raw"))
    return int(config["retention.ms"]), int(config["retention.bytes"])


def start_on(deployment, day):
    trim_raw_topics(deployment.catalog, now_ms() + day * DAY)
    (start,) = deployment.cluster.starts(
        deployment.cluster.topic(deployment.topic("raw")).partitions
    ).values()
    return start


def test_the_broker_deletes_nothing_from_our_raw_topic_and_its_period_moves_to_read_records(deployment):
    deployment.stream("partitions: 1")
    raw, manifest = deployment.topic("raw"), deployment.catalog.get("events")
    assert (retention(deployment), manifest.read_retention_ms) == ((-1, -1), 7 * DAY)

    deployment.catalog.compare_and_set(manifest, replace(manifest, read_retention_ms=None))
    deployment.cluster.configure(raw, {"retention.ms": str(30 * DAY), "retention.bytes": "1000000"})
    eventually(lambda: retention(deployment) != (-1, -1))
    assert deployment.apply()["events"].changes == [f"keep the records of {raw} until they have been read"]
    eventually(lambda: retention(deployment) == (-1, -1))
    assert deployment.apply()["events"].changes == []
    assert deployment.catalog.get("events").read_retention_ms == 30 * DAY


def test_a_worker_stops_the_expiry_of_a_raw_topic_that_was_made_with_one(deployment, caplog):
    deployment.stream("partitions: 1")
    raw, manifest = deployment.topic("raw"), deployment.catalog.get("events")
    deployment.catalog.compare_and_set(manifest, replace(manifest, read_retention_ms=None))
    deployment.cluster.configure(raw, {"retention.ms": None})
    eventually(lambda: retention(deployment) == (7 * DAY, -1))
    deployment.drain(only=["gate"])
    eventually(lambda: retention(deployment) == (-1, -1))
    assert deployment.catalog.get("events") == manifest

    deployment.cluster.configure(raw, {"retention.ms": str(DAY)})
    eventually(lambda: retention(deployment) == (DAY, -1))
    trim_raw_topics(deployment.catalog, now_ms())
    assert f"{raw}: Kafka may delete unread records" in caplog.text


def test_a_raw_record_goes_only_long_after_every_stream_and_group_has_read_it(deployment):
    deployment.stream("partitions: 1")
    raw = deployment.topic("raw")
    deployment.send(map(event, range(4)), partition=0)
    assert start_on(deployment, 1) == start_on(deployment, 10) == 0
    deployment.drain(only=["gate"])
    deployment.send([event(4)], partition=0)
    assert start_on(deployment, 11) == start_on(deployment, 17) == 0

    deployment.stream(f"partitions: 1\ntopics: {{raw: {raw}}}", name="second")
    assert start_on(deployment, 19) == 0
    seek(deployment.catalog, "second", "1")
    assert start_on(deployment, 20) == 1

    seek(deployment.catalog, "second", "latest")
    reader = Consumer(
        {"bootstrap.servers": deployment.env.bootstrap, "group.id": f"{deployment.env.prefix}theirs"}
    )
    reader.commit(offsets=[TopicPartition(raw, 0, 2)], asynchronous=False)
    assert start_on(deployment, 21) == 2
    reader.commit(offsets=[TopicPartition(raw, 0, 5)], asynchronous=False)
    reader.close()
    assert start_on(deployment, 30) == 4


def test_a_record_that_quarantine_holds_by_reference_stays(deployment):
    deployment.stream("partitions: 1")
    manifest = deployment.catalog.get("events")
    deployment.catalog.compare_and_set(
        manifest, replace(manifest, limits=replace(manifest.limits, quarantine_bytes=200_000))
    )
    deployment.send([event(0, -1), event(1, -1, note="x" * 300_000), event(2)], partition=0)
    deployment.drain(only=["gate"])
    assert (start_on(deployment, 1), start_on(deployment, 9)) == (0, 1)
