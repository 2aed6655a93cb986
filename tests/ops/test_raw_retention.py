from confluent_kafka import Consumer, TopicPartition
from msgspec.structs import replace

from headrace.clock import now_ms
from headrace.ops.raw_retention import trim_raw_topics
from headrace.ops.seek import seek
from tests.events import event
from tests.site import eventually

DAY = 86_400_000


def retention(site):
    config = site.cluster.config(site.topic("raw"))
    return int(config["retention.ms"]), int(config["retention.bytes"])


def start_on(site, day):
    trim_raw_topics(site.catalog, now_ms() + day * DAY)
    (start,) = site.cluster.starts(site.cluster.topic(site.topic("raw")).partitions).values()
    return start


def test_the_broker_deletes_nothing_from_our_raw_topic_and_its_period_moves_to_read_records(site):
    site.stream("partitions: 1")
    raw, manifest = site.topic("raw"), site.catalog.get("events")
    assert (retention(site), manifest.read_retention_ms) == ((-1, -1), 7 * DAY)

    site.catalog.swap(manifest, replace(manifest, read_retention_ms=None))
    site.cluster.configure(raw, {"retention.ms": str(30 * DAY), "retention.bytes": "1000000"})
    eventually(lambda: retention(site) != (-1, -1))
    assert site.apply()["events"].changes == [f"keep the records of {raw} until they have been read"]
    eventually(lambda: retention(site) == (-1, -1))
    assert site.apply()["events"].changes == []
    assert site.catalog.get("events").read_retention_ms == 30 * DAY


def test_a_worker_stops_the_expiry_of_a_raw_topic_that_was_made_with_one(site, caplog):
    site.stream("partitions: 1")
    raw, manifest = site.topic("raw"), site.catalog.get("events")
    site.catalog.swap(manifest, replace(manifest, read_retention_ms=None))
    site.cluster.configure(raw, {"retention.ms": None})
    eventually(lambda: retention(site) == (7 * DAY, -1))
    site.drain(only=["gate"])
    eventually(lambda: retention(site) == (-1, -1))
    assert site.catalog.get("events") == manifest

    site.cluster.configure(raw, {"retention.ms": str(DAY)})
    eventually(lambda: retention(site) == (DAY, -1))
    trim_raw_topics(site.catalog, now_ms())
    assert f"{raw}: Kafka may delete unread records" in caplog.text


def test_a_raw_record_goes_only_long_after_every_stream_and_group_has_read_it(site):
    site.stream("partitions: 1")
    raw = site.topic("raw")
    site.send(map(event, range(4)), partition=0)
    assert start_on(site, 1) == start_on(site, 10) == 0
    site.drain(only=["gate"])
    site.send([event(4)], partition=0)
    assert start_on(site, 11) == start_on(site, 17) == 0

    site.stream(f"partitions: 1\ntopics: {{raw: {raw}}}", name="second")
    assert start_on(site, 19) == 0
    seek(site.catalog, "second", "1")
    assert start_on(site, 20) == 1

    seek(site.catalog, "second", "latest")
    reader = Consumer({"bootstrap.servers": site.env.bootstrap, "group.id": f"{site.env.prefix}theirs"})
    reader.commit(offsets=[TopicPartition(raw, 0, 2)], asynchronous=False)
    assert start_on(site, 21) == 2
    reader.commit(offsets=[TopicPartition(raw, 0, 5)], asynchronous=False)
    reader.close()
    assert start_on(site, 30) == 4


def test_a_record_that_quarantine_holds_by_reference_stays(site):
    site.stream("partitions: 1")
    manifest = site.catalog.get("events")
    site.catalog.swap(manifest, replace(manifest, limits=replace(manifest.limits, quarantine_bytes=200_000)))
    site.send([event(0, -1), event(1, -1, note="x" * 300_000), event(2)], partition=0)
    site.drain(only=["gate"])
    assert (start_on(site, 1), start_on(site, 9)) == (0, 1)
