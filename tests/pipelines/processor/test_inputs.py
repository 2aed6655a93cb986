"""What a stream processor reads, and from where."""

import json
from contextlib import closing

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition, murmur2
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient

from headrace.core.clock import now_ms, show_time
from headrace.core.errors import ConfigError, Refused
from headrace.kafka.clients import Sender
from headrace.kafka.records import Partition
from headrace.ops.seek import seek
from headrace.pipelines.processor.batch import CHUNK_RECORDS
from headrace.pipelines.processor.consumer import BatchConsumer
from tests.events import SCHEMA, avro, event, unframed
from tests.kafka_workspace import eventually


def existing_topic(deployment, stamps):
    """Two partitions with producers' timestamps, filled before the stream is applied."""
    raw = deployment.create_topic("theirs", 2)
    schema_id = SchemaRegistryClient({"url": deployment.env.registry.url}).register_schema(
        f"{raw}-value", Schema(json.dumps(SCHEMA))
    )
    with deployment.producer() as producer:
        for number, stamp in enumerate(stamps):
            producer.produce(raw, avro(event(number), schema_id), partition=number % 2, timestamp=stamp)
    return raw


def test_order_by_kafka_key_holds_when_it_is_not_the_primary_key(deployment):
    deployment.stream()
    records = [event(n, n, account=f"account-{n % 7}") for n in range(700)]
    deployment.send(records, partition=-1, key=lambda record: record["account"])  # Not Java's partitioner.
    deployment.drain(most_records=50)
    assert deployment.used("inbox")
    by_key = {}
    for message in deployment.read("validated"):
        assert message.partition() == murmur2(message.key(), 4)
        by_key.setdefault(message.key().decode(), []).append(unframed(message.value())["amount"])
    assert by_key == {f"account-{k}": list(range(k, 700, 7)) for k in range(7)}


def test_an_existing_filled_topic_works_also_after_it_gains_partitions(deployment):
    stamp = now_ms() - 60_000
    raw = existing_topic(deployment, [stamp] * 40)
    deployment.stream(f"topics: {{raw: {raw}}}")
    with deployment.running(name="a"), deployment.running(name="b"):
        eventually(lambda: deployment.status()["accepted"] == 40)
        deployment.grow(raw, 5)
        deployment.send([event(n) for n in range(60)], partition=lambda n: n % 5, timestamp=stamp)
        eventually(lambda: (deployment.status()["accepted"], deployment.status()["duplicates"]) == (60, 40))
    assert deployment.outcome_counts() == (100, 60, 0, 40)
    placed = {
        (m.partition() == murmur2(unframed(m.value())["id"].encode(), 2), m.timestamp()[1])
        for m in deployment.read("validated")
    }
    assert placed == {(True, stamp)}


@pytest.mark.parametrize(("start", "first"), [("earliest", 0), ("latest", 10), ("time", 6)])
def test_a_stream_begins_where_its_pipeline_says(deployment, start, first):
    stamps = [now_ms() - 100_000 + 1_000 * n for n in range(10)]
    raw = existing_topic(deployment, stamps)
    deployment.stream(f"topics: {{raw: {raw}}}\nstart: {show_time(stamps[6]) if start == 'time' else start}")
    deployment.send([event(10)], partition=0)
    deployment.apply()
    deployment.drain()
    assert deployment.accepted_ids() == sorted(map(str, range(first, 11)))


def test_aborted_records_are_never_processed_and_a_drain_waits_for_an_open_transaction(deployment):
    deployment.stream()
    raw, schema_id = deployment.topic("raw"), deployment.catalog.get("events").schema_id
    with deployment.producer(**{"transactional.id": deployment.env.prefix + "shop"}) as shop:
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
        deployment.send([event("behind")], partition=0)
        drain = deployment.spawn("-m", "headrace", "run", "--drain")
        eventually(lambda: deployment.status()["accepted"] == 1)
        assert drain.poll() is None
        shop.commit_transaction()
    assert drain.wait() == 0
    assert deployment.accepted_ids() == ["behind", "kept", "open"]


def test_records_deleted_before_they_were_read_are_a_loud_gap_and_a_recorded_seek_goes_on(deployment):
    deployment.stream(id="")
    deployment.send([event(0)], partition=1)
    deployment.send([event(1)], partition=2)
    deployment.drain()
    deployment.send([event(n) for n in range(2, 7)], partition=2)
    deployment.cluster.trim({Partition(deployment.topic("raw"), 2): 4})
    gap = f"offsets 1 to 3 of {deployment.topic('raw')}:2 were deleted"
    assert gap in deployment.command("run", "--drain", status=1).stderr
    assert gap in deployment.status()["waiting"][0]
    deployment.command("seek", "events", "past-gap", "--reason", "gone for good")
    deployment.drain()
    assert deployment.accepted_ids() == ["0", "1", "5", "6"]
    assert deployment.status()["moves"][-1]["reason"] == "seek to past-gap: gone for good"
    assert deployment.status()["gate"] == "ok"
    with pytest.raises(Refused, match="no gap"):
        seek(deployment.catalog, "events", "past-gap")


@pytest.mark.parametrize("harm", ["expired", "reset"])
def test_the_groups_offsets_expiring_or_being_reset_neither_skips_nor_repeats(deployment, harm):
    deployment.stream(id="")
    deployment.send([event(n) for n in range(8)])
    deployment.drain()
    group = deployment.env.prefix + "headrace.events"
    if harm == "expired":
        deployment.admin.delete_consumer_groups([group])[group].result()
    else:
        offsets = [TopicPartition(deployment.topic("raw"), number, 0) for number in range(4)]
        deployment.admin.alter_consumer_group_offsets([ConsumerGroupTopicPartitions(group, offsets)])[
            group
        ].result()
    deployment.send([event(8)])
    deployment.drain()
    assert deployment.accepted_ids() == sorted(map(str, range(9)))
    committed = deployment.cluster.committed(
        "headrace.events", deployment.cluster.topic(deployment.topic("raw")).partitions
    )
    assert sum(one.offset for one in committed.values()) == 9


def test_a_running_worker_follows_a_seek(deployment):
    deployment.stream()
    deployment.send([event(n) for n in range(8)])
    with deployment.running():
        eventually(lambda: deployment.status()["accepted"] == 8)
        seek(deployment.catalog, "events", "1", partition=0)
        eventually(lambda: deployment.status()["duplicates"] == 1)
        seek(deployment.catalog, "events", "earliest")
        eventually(lambda: deployment.status()["duplicates"] == 9)
    assert deployment.outcome_counts() == (17, 8, 0, 9)


@pytest.mark.parametrize(
    ("to", "partition", "complaint"),
    [
        ("5", None, "--partition"),
        ("5", 0, "offsets 0 to 0"),
        ("latest", 9, "0 to 3"),
        ("yesterday", None, "not earliest"),
    ],
)
def test_a_seek_to_nowhere_is_refused(deployment, to, partition, complaint):
    deployment.stream()
    with pytest.raises(ConfigError, match=complaint):
        seek(deployment.catalog, "events", to, partition=partition)


def test_a_stream_whose_topics_were_all_deleted_starts_afresh_whatever_is_on_disk(deployment):
    deployment.stream()
    deployment.send([event(n) for n in range(20)])
    deployment.drain()
    for name in deployment.catalog.get("events").topics.by_role().values():
        deployment.delete_topic(name)
    assert all("deleted" in change for change in deployment.apply()["events"].changes)
    deployment.send([event(n) for n in range(30)])
    deployment.drain()
    assert deployment.outcome_counts() == (30, 30, 0, 0)


def test_a_raw_topic_that_was_made_again_is_not_read_at_the_old_offsets(deployment, caplog):
    deployment.stream()
    deployment.send([event(n) for n in range(8)])
    deployment.drain()
    deployment.delete_topic(deployment.topic("raw"))
    deployment.create_topic("events.raw", 4)
    deployment.send([event(n) for n in range(8, 20)])
    with deployment.running():
        eventually(lambda: "deleted and made again" in caplog.text)
        deployment.apply()
        eventually(lambda: deployment.status()["accepted"] == 20)


def test_a_poll_ends_at_a_queues_worth_of_bytes_and_loses_no_record(deployment):
    topic, values = deployment.create_topic("large", 1), [b"%0500d" % n for n in range(3_500)]
    with Sender(deployment.env) as sender:
        sender.send_all(topic, [(0, None, value, None) for value in values])
    with closing(BatchConsumer(deployment.env, "large", 100_000)) as consumer:
        consumer.rewind({Partition(topic, 0): 0})
        read = []
        while len(read) < len(values):
            batch, reached = consumer.poll(10_000)
            read += batch.values
            assert len(batch) <= CHUNK_RECORDS + 200
            assert not batch or reached[Partition(topic, 0)] == len(read)
    assert read == values
