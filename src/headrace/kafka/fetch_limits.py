"""Bounds the memory that a consumer fetches into.

librdkafka stops fetching once its queue holds enough, but it counts only values, and only after a whole
response from each broker is decompressed. A response is limited by its compressed size, so 1 MiB of it can
become hundreds. The limits therefore follow the size of the records that have been read.
"""

from dataclasses import replace

from headrace.config.settings import Environment

#: What librdkafka allocates for each queued record.
_QUEUED_BYTES = 400
#: Until records are seen, they are taken to be this large.
_ASSUMED_BYTES = 2**16
#: About the least that a record takes in a response, however well it compresses.
_COMPRESSED_BYTES = 32
#: A broker sends the first record batch of a response whole, even if it is larger than the limit.
_LEAST_FETCH, _MOST_FETCH = 2**14, 2**19


class FetchLimits:
    """A consumer's settings are fixed, so its owner connects a new one whenever they are `outdated`."""

    def __init__(self, queue_bytes: int) -> None:
        self.queue_bytes = queue_bytes
        #: How many brokers may answer at once.
        self.brokers = 1
        self._records = self._bytes = 0.0
        self._read = 0
        self._in_use = self.queued_records, self.brokers

    @property
    def record_bytes(self) -> float:
        """The mean size of recent records."""
        return self._bytes / self._records if self._records else _ASSUMED_BYTES

    @property
    def queued_records(self) -> int:
        """How many of them fit in the queue."""
        return min(10**6, max(1, int(self.queue_bytes / (self.record_bytes + _QUEUED_BYTES))))

    @property
    def outdated(self) -> bool:
        """Limits that are twice too high go at once. Those that are too low, after a queue of records."""
        (records, brokers), wanted = self._in_use, self.queued_records
        too_low = wanted > 2 * records and self._read >= records
        return too_low or 2 * wanted < records or self.brokers > 2 * brokers

    def observe(self, records: int, size: int) -> None:
        """The mean covers a few queues of records, or starts anew if these overflowed the queue."""
        if records:
            remembered = 0 if size > 1.5 * self.queue_bytes else 4 * self.queued_records
            kept = min(1, remembered / max(1, self._records))
            self._records, self._bytes = self._records * kept + records, self._bytes * kept + size
            self._read += records

    def forget(self) -> None:
        """After a silence, the next records may be of any size."""
        self._records = self._bytes = 0

    def applied_to(self, env: Environment) -> Environment:
        """The environment for the next consumer. Limits that the user set in `headrace.toml` stay."""
        records = self.queued_records
        self._in_use, self._read = (records, self.brokers), 0
        fetch = min(_MOST_FETCH, max(_LEAST_FETCH, records * _COMPRESSED_BYTES // max(1, self.brokers)))
        limits = {
            "queued.min.messages": records,
            "queued.max.messages.kbytes": min(2**20, max(1, self.queue_bytes // 1024)),
            "fetch.max.bytes": fetch,
        }
        # librdkafka refuses a fetch size below `message.max.bytes`, which limits nothing that it reads.
        consumer = {**limits, **env.kafka, **env.consumer, "message.max.bytes": _LEAST_FETCH}
        return replace(env, consumer=consumer)
