"""How the inbox holds forwarded records: many in one Kafka record, a *pack*.

Format 1 had a Kafka record for each, with its first arrival in headers. That is still read.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from headrace.catalog.ledger import LedgerEntry
from headrace.catalog.quarantine import InboxCommand, command_among
from headrace.kafka import headers as h
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import OFFSET_BITS, Partition, message_batches, offset_of, partition_of

PACK_VERSION = 2
PACK_HEADERS: h.Headers = [(h.FORMAT, b"%d" % PACK_VERSION)]
PACK_RECORDS = 1024
#: A source is `topic:partition:offset`, so its topic has no colon.
TOPIC_PATTERN = "[ -9;-~]{1,249}"
#: Set in an origin that is in the inbox, whose partitions are not those of the raw topic.
INBOX_ORIGIN = 1 << 62
#: What each record has in `numbers`: its own timestamp, when and where it first arrived, and whether it has
#: yet to be charged to the rate limits.
TIMESTAMP, ARRIVED, ORIGIN, UNCOUNTED = _NUMBERS = range(4)

_Column = Annotated[list[bytes | None], msgspec.Meta(min_length=1, max_length=PACK_RECORDS)]


class InboxPack(msgspec.Struct, array_like=True):
    """The value of an inbox record that has just `PACK_HEADERS`, as MessagePack."""

    #: Where its records first arrived.
    topic: Annotated[str, msgspec.Meta(pattern=rf"\A{TOPIC_PATTERN}\Z")]
    keys: _Column
    values: _Column
    headers: Annotated[list[h.Headers | None], msgspec.Meta(max_length=PACK_RECORDS)]
    #: Little-endian, of 64 bits: all timestamps, then all times of arrival, and so on.
    numbers: bytes

    @classmethod
    def load(cls, value: bytes | None, headers: h.Headers | None) -> Self | None:
        """None unless the record is a valid pack. Use this on the inbox only."""
        if headers != PACK_HEADERS:
            return None
        try:
            pack = msgspec.msgpack.decode(value or b"", type=cls)
        except (ValueError, RecursionError):
            return None
        counts = {len(pack.keys), len(pack.values), len(pack.headers), len(pack.numbers) / 8 / len(_NUMBERS)}
        return pack if len(counts) == 1 and pack.table[ORIGIN].min() >= 0 else None

    @property
    def table(self) -> NDArray[np.int64]:
        """`numbers`, with a column for each record."""
        return np.frombuffer(self.numbers, "<i8").reshape(len(_NUMBERS), -1)

    def id_at(self, offset: int) -> int:
        """The offset alone would not do: after a partition is truncated, another pack may have it."""
        return xxhash.xxh3_64_intdigest(self.numbers, seed=offset) >> 1


def place_of(origin: Any) -> tuple[Any, Any]:
    """The partition and offset of an origin, or of each in an array."""
    return (origin & ~INBOX_ORIGIN) >> OFFSET_BITS, origin % (1 << OFFSET_BITS)


def unread_inbox(
    cluster: Cluster, spans: Mapping[Partition, range], entries: Mapping[int, LedgerEntry], slots: int
) -> Iterator[tuple[str, str, InboxCommand | None]]:
    """For each record in the spans: its source, its time of first arrival, and its command if it has one.

    It leaves out the records of a pack that have an outcome by the ledger's `entries`.
    """
    for batch in message_batches(cluster.read(spans)):
        for message, headers in zip(batch, h.read_headers(batch)[0], strict=True):
            if pack := InboxPack.load(message.value(), headers):
                partial, done = entries.get(partition_of(message).number, LedgerEntry()).totals.partial_pack
                places = np.transpose([*place_of(pack.table[ORIGIN]), pack.table[ARRIVED]]).tolist()
                for at in range(done if partial == pack.id_at(offset_of(message)) else 0, len(places)):
                    source = f"{pack.topic}:{places[at][0]}:{places[at][1]}"
                    yield source, str(places[at][2]), command_among(pack.headers[at], slots)
            elif command := command_among(headers, slots):
                yield ":".join(map(str, command.source)), str(command.arrived), command
            else:
                yield h.text_of(headers, h.SOURCE) or "", h.text_of(headers, h.ARRIVED) or "", None
