"""How big a record is, and how big it may be."""

from collections.abc import Mapping

from headrace.client.headers import Headers

#: Room for Kafka's framing and for the headers that the gate adds, the names of warnings aside.
_ALLOWANCE = 1024

#: The least max.message.bytes of a topic that we make to write to.
LARGEST_BYTES = 8 * 2**20
#: The most that librdkafka can write.
MOST_BYTES = 10**9


def limit_of(config: Mapping[str, str]) -> int:
    return min(MOST_BYTES, int(config["max.message.bytes"]))


def record_bytes(key: bytes | None, value: bytes | None, headers: Headers | None) -> int:
    size = len(key or b"") + len(value or b"")
    return (
        size + sum(len(name.encode()) + len(text or b"") + 10 for name, text in headers) if headers else size
    )


def room(limit: int) -> int:
    """The largest record that surely fits under a topic's limit. Compression can make one a little larger."""
    return limit - limit // 200 - _ALLOWANCE
