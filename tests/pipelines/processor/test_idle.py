"""What an idle processor spares itself, and what it must still hear."""

import time

from headrace.catalog.catalog import Catalog, allow_stale_reads
from headrace.catalog.pause import pause_stream, read_pause, resume_stream
from headrace.pipelines.processor import consumer
from headrace.pipelines.processor.consumer import BatchConsumer
from tests.events import event
from tests.kafka_workspace import eventually


def test_a_consumer_reads_each_record_once_as_it_goes_dormant_and_wakes(deployment, monkeypatch):
    monkeypatch.setattr(consumer, "_DORMANT_AFTER_SECONDS", 0.3)
    deployment.stream()
    reader = BatchConsumer(deployment.env, "idle", 2**20)
    offsets, read = dict.fromkeys(deployment.cluster.topic(deployment.topic("raw")).partitions, 0), []

    def step():
        reader.assign(offsets)
        batch, reached = reader.poll(2)
        offsets.update(reached)
        read.extend(zip(batch.partitions, batch.offsets, strict=True))
        return True

    reader.rewind(offsets)
    for total in 8, 16:
        eventually(lambda: step() and reader.dormant)
        deployment.send([event(n) for n in range(8)])
        eventually(lambda: step() and not reader.dormant)
        eventually(lambda: step() and len(read) >= total)  # noqa: B023
    reader.close()
    assert sorted(read) == [(partition, offset) for partition in range(4) for offset in range(4)]


def test_a_dormant_stream_notices_records_new_partitions_and_a_pause(deployment, monkeypatch):
    monkeypatch.setattr(consumer, "_DORMANT_AFTER_SECONDS", 0.3)
    deployment.stream()
    with deployment.running():
        deployment.send([event(0)])
        eventually(lambda: deployment.status()["accepted"] == 1)
        time.sleep(1)
        deployment.grow(deployment.topic("raw"), 5)
        deployment.send([event(1)], partition=4)
        eventually(lambda: deployment.status()["accepted"] == 2)
        pause_stream(deployment.catalog, "events", "an incident")
        time.sleep(2)
        deployment.send([event(2)])
        time.sleep(1)
        assert deployment.status()["accepted"] == 2
        resume_stream(deployment.catalog, "events", "it is over")
        eventually(lambda: deployment.status()["accepted"] == 3)
    assert deployment.outcome_counts() == (3, 3, 0, 0)


def test_only_a_look_up_that_allows_it_goes_by_an_earlier_answer(deployment):
    deployment.stream()
    catalog = Catalog(deployment.cluster)
    assert read_pause(catalog, "events") is None
    pause_stream(deployment.catalog, "events", "an incident")
    with allow_stale_reads(600):
        assert read_pause(catalog, "events") is None
    assert read_pause(catalog, "events").reason == "an incident"
