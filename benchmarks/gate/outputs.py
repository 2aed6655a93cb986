"""Checking what a contender wrote against what the generator knows, in constant memory."""

import json
from dataclasses import dataclass

from click import ClickException
from confluent_kafka import Message
from xxhash import xxh3_128_intdigest

from headrace.client.headers import GEOHASH, VIOLATIONS
from headrace.cluster import Cluster

ONE_REASON = b"1"


@dataclass
class Tally:
    """Equal for the same records in any order. One lost, doubled, altered or misplaced changes it."""

    count: int = 0
    digest: int = 0

    def add(self, partition: int, key: bytes, value: bytes, note: bytes) -> None:
        self.count += 1
        self.digest += xxh3_128_intdigest(b"%b|%b|%b" % (key, note, value), partition)


def require_output(cluster: Cluster, contender: str, topic: str, expected: Tally) -> None:
    found = Tally()
    for message in cluster.read(cluster.spans(cluster.topic(topic).partitions)):
        found.add(message.partition(), message.key() or b"", message.value() or b"", _note(message))
    if found.count != expected.count:
        raise ClickException(f"{contender} wrote {found.count:,} records to {topic}, not {expected.count:,}")
    if found != expected:
        raise ClickException(f"{contender} wrote wrong keys, values, headers or partitions to {topic}")


def _note(message: Message) -> bytes:
    """What the headers say: how many rules the record broke, or else its geohash."""
    headers = dict(message.headers() or ())
    if VIOLATIONS in headers:
        return b"%d" % len(json.loads(headers[VIOLATIONS]))
    return headers.get(GEOHASH, b"")
