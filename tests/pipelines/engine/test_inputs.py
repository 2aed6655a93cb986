"""What the loop reads, and from where."""

import json

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition, murmur2
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient

from headrace.clock import now_ms, show_time
from headrace.errors import ConfigError, Refused
from headrace.ops.seek import seek
from headrace.scans import Partition
from tests.events import SCHEMA, avro, event, unframed
from tests.site import eventually


def existing_topic(site, stamps):
    """Two partitions with producers' timestamps, filled before the stream is applied."""
    raw = site.create_topic("theirs", 2)
    schema_id = SchemaRegistryClient({"url": site.env.registry.url}).register_schema(
        f"{raw}-value", Schema(json.dumps(SCHEMA))
    )
    with site.producer() as producer:
        for number, stamp in enumerate(stamps):
            producer.produce(raw, avro(event(number), schema_id), partition=number % 2, timestamp=stamp)
    return raw


def test_order_by_kafka_key_holds_when_it_is_not_the_primary_key(site):
    site.stream()
    records = [event(n, n, account=f"account-{n % 7}") for n in range(700)]
    site.send(records, partition=-1, key=lambda record: record["account"])  # Not Java's partitioner.
    site.drain(most_records=50)
    assert site.used("inbox")
    by_key = {}
    for message in site.read("validated"):
        assert message.partition() == murmur2(message.key(), 4)
        by_key.setdefault(message.key().decode(), []).append(unframed(message.value())["amount"])
    assert by_key == {f"account-{k}": list(range(k, 700, 7)) for k in range(7)}


def test_an_existing_filled_topic_works_also_after_it_gains_partitions(site):
    stamp = now_ms() - 60_000
    raw = existing_topic(site, [stamp] * 40)
    site.stream(f"topics: {{raw: {raw}}}")
    with site.running(name="a"), site.running(name="b"):
        eventually(lambda: site.status()["accepted"] == 40)
        site.grow(raw, 5)
        site.send([event(n) for n in range(60)], partition=lambda n: n % 5, timestamp=stamp)
        eventually(lambda: (site.status()["accepted"], site.status()["duplicates"]) == (60, 40))
    assert site.books() == (100, 60, 0, 40)
    placed = {
        (m.partition() == murmur2(unframed(m.value())["id"].encode(), 2), m.timestamp()[1])
        for m in site.read("validated")
    }
    assert placed == {(True, stamp)}


@pytest.mark.parametrize(("start", "first"), [("earliest", 0), ("latest", 10), ("time", 6)])
def test_a_stream_begins_where_its_pipeline_says(site, start, first):
    stamps = [now_ms() - 100_000 + 1_000 * n for n in range(10)]
    raw = existing_topic(site, stamps)
    site.stream(f"topics: {{raw: {raw}}}\nstart: {show_time(stamps[6]) if start == 'time' else start}")
    site.send([event(10)], partition=0)
    site.apply()
    site.drain()
    assert site.accepted_ids() == sorted(map(str, range(first, 11)))


def test_aborted_records_are_never_judged_and_a_drain_waits_for_an_open_transaction(site):
    site.stream()
    raw, schema_id = site.topic("raw"), site.catalog.get("events").schema_id
    with site.producer(**{"transactional.id": site.env.prefix + "shop"}) as shop:
        shop.init_transactions()
        for id, end in (
            ("kept", shop.commit_transaction),
            ("aborted", shop.abort_transaction),
            ("open", shop.flush),
        ):
            shop.begin_transaction()
            shop.produce(raw, avro(event(id), schema_id), partition=0)
            shop.flush()
            end()
        site.send([event("behind")], partition=0)
        drain = site.spawn("-m", "headrace", "run", "--drain")
        eventually(lambda: site.status()["accepted"] == 1)
        assert drain.poll() is None
        shop.commit_transaction()
    assert drain.wait() == 0
    assert site.accepted_ids() == ["behind", "kept", "open"]


def test_records_deleted_before_they_were_read_are_a_loud_gap_and_a_recorded_seek_goes_on(site):
    site.stream(id="")
    site.send([event(0)], partition=1)
    site.send([event(1)], partition=2)
    site.drain()
    site.send([event(n) for n in range(2, 7)], partition=2)
    site.cluster.trim({Partition(site.topic("raw"), 2): 4})
    gap = f"offsets 1 to 3 of {site.topic('raw')}:2 were deleted"
    assert gap in site.command("run", "--drain", status=1).stderr
    assert gap in site.status()["waiting"][0]
    site.command("seek", "events", "past-gap", "--reason", "gone for good")
    site.drain()
    assert site.accepted_ids() == ["0", "1", "5", "6"]
    assert site.status()["moves"][-1]["reason"] == "seek to past-gap: gone for good"
    assert site.status()["gate"] == "ok"
    with pytest.raises(Refused, match="no gap"):
        seek(site.catalog, "events", "past-gap")


@pytest.mark.parametrize("harm", ["expired", "reset"])
def test_the_groups_offsets_expiring_or_being_reset_neither_skips_nor_repeats(site, harm):
    site.stream(id="")
    site.send([event(n) for n in range(8)])
    site.drain()
    group = site.env.prefix + "headrace.events"
    if harm == "expired":
        site.admin.delete_consumer_groups([group])[group].result()
    else:
        offsets = [TopicPartition(site.topic("raw"), number, 0) for number in range(4)]
        site.admin.alter_consumer_group_offsets([ConsumerGroupTopicPartitions(group, offsets)])[
            group
        ].result()
    site.send([event(8)])
    site.drain()
    assert site.accepted_ids() == sorted(map(str, range(9)))
    committed = site.cluster.committed("headrace.events", site.cluster.topic(site.topic("raw")).partitions)
    assert sum(one.offset for one in committed.values()) == 9


def test_a_running_worker_follows_a_seek(site):
    site.stream()
    site.send([event(n) for n in range(8)])
    with site.running():
        eventually(lambda: site.status()["accepted"] == 8)
        seek(site.catalog, "events", "1", partition=0)
        eventually(lambda: site.status()["duplicates"] == 1)
        seek(site.catalog, "events", "earliest")
        eventually(lambda: site.status()["duplicates"] == 9)
    assert site.books() == (17, 8, 0, 9)


@pytest.mark.parametrize(
    ("to", "partition", "complaint"),
    [
        ("5", None, "--partition"),
        ("5", 0, "offsets 0 to 0"),
        ("latest", 9, "0 to 3"),
        ("yesterday", None, "not earliest"),
    ],
)
def test_a_seek_to_nowhere_is_refused(site, to, partition, complaint):
    site.stream()
    with pytest.raises(ConfigError, match=complaint):
        seek(site.catalog, "events", to, partition=partition)


def test_a_stream_whose_topics_were_all_deleted_starts_afresh_whatever_is_on_disk(site):
    site.stream()
    site.send([event(n) for n in range(20)])
    site.drain()
    for name in site.catalog.get("events").topics.by_role().values():
        site.delete_topic(name)
    assert all("deleted" in change for change in site.apply()["events"].changes)
    site.send([event(n) for n in range(30)])
    site.drain()
    assert site.books() == (30, 30, 0, 0)


def test_a_raw_topic_that_was_made_again_is_not_read_at_the_old_offsets(site, caplog):
    site.stream()
    site.send([event(n) for n in range(8)])
    site.drain()
    site.delete_topic(site.topic("raw"))
    site.create_topic("events.raw", 4)
    site.send([event(n) for n in range(8, 20)])
    with site.running():
        eventually(lambda: "deleted and made again" in caplog.text)
        site.apply()
        eventually(lambda: site.status()["accepted"] == 20)
