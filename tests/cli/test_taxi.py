"""The taxi example on real data, as its users would type it."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from confluent_kafka import Consumer
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

pytestmark = pytest.mark.broker


def test_the_taxi_file_gives_4902_accepted_and_98_quarantined_and_then_4902_duplicates(tmp_path, shared):
    root = shutil.copytree(shared / "examples/taxi", tmp_path / "taxi", copy_function=shutil.copyfile)
    os.chmod(root, 0o700)

    def headrace(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", "headrace", *arguments, "--json"],
            cwd=root,
            capture_output=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)

    def publish_and_drain():
        headrace("publish", "trips", shared / "data/nyc_yellow_taxi_2016_01.csv")
        headrace("run", "--drain")
        trips = headrace("status")["streams"]["trips"]
        return [trips[count] for count in ("received", "replayed", "accepted", "quarantined", "duplicates")]

    try:
        headrace("up")
        headrace("apply")
        assert publish_and_drain() == [5_000, 0, 4_902, 98, 0]
        listing = headrace("quarantine", "list", "trips")
        groups = Counter({(group["rule"], group["field"]): group["count"] for group in listing["groups"]})
        assert (listing["open"], groups["minimum", "totalAmount"], groups["ends_after_it_starts", ""]) == (
            98,
            2,
            11,
        )
        headrace("down")
        headrace("up")
        assert publish_and_drain() == [10_000, 0, 4_902, 196, 4_902]
        trips = read_with_stock_clients(headrace("env"))
    finally:
        headrace("down")
    assert len(trips) == 4_902
    first = next(
        trip
        for trip in trips
        if (trip["startLon"], trip["startLat"]) == (-73.98207092285156, 40.74605941772461)
    )
    assert (first["tpepPickupDateTime"].isoformat(), str(first["totalAmount"])) == (
        "2016-01-06T17:09:13+00:00",
        "13.56",
    )


def read_with_stock_clients(env):
    deserialize = AvroDeserializer(SchemaRegistryClient({"url": env["registry"]}))
    settings = {
        "auto.offset.reset": "earliest",
        "isolation.level": "read_committed",
        "enable.partition.eof": True,
    }
    consumer = Consumer({"bootstrap.servers": env["bootstrap"], "group.id": "riders", **settings})
    consumer.subscribe(["trips.validated"])
    trips, ended = [], set()
    while len(ended) < 4:
        if (message := consumer.poll(30)).error():
            ended.add(message.partition())
        else:
            assert dict(message.headers())["headrace.geohash"].startswith(b"dr")
            trips.append(
                deserialize(message.value(), SerializationContext(message.topic(), MessageField.VALUE))
            )
    consumer.close()
    return trips
