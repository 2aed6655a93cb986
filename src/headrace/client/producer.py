"""A producer that judges each record by the stream's contract before it sends it."""

import secrets
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from uuid import UUID

from headrace.catalog.partitioner import JSON_HEADER, KeyAndPartition, assign_partitions, no_schema_lookup
from headrace.catalog.rejections import RECORDS
from headrace.client.delivery import DeliveryQueue, RejectionReporter
from headrace.client.streams import open_stream
from headrace.contracts.home_key import HomeKeyExtractor
from headrace.contracts.stream import Stream
from headrace.contracts.validation import (
    KafkaKeys,
    ViolationsByPosition,
    check_keys,
    check_position,
    check_rules,
)
from headrace.core.clock import now_ms
from headrace.core.errors import ConfigError, Refused
from headrace.kafka import headers as h
from headrace.kafka.records import max_message_bytes, record_bytes, usable_bytes
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.json.python_values import as_json
from headrace.schemas.model.violations import Violation

_MOST_TOLD = 10


class Rejected(Refused):
    """Nothing of the call was sent. `by_record` has the violations under each record's index in it."""

    def __init__(self, label: str, by_record: ViolationsByPosition) -> None:
        self.by_record = dict(sorted(by_record.items()))
        self.violations = [one for broken in self.by_record.values() for one in broken]
        lines = [
            f"record {index}: {one.field or 'the record'}: {one.message} [{one.rule}]"
            for index, broken in list(self.by_record.items())[:_MOST_TOLD]
            for one in broken
        ]
        super().__init__("\n  ".join([f"{label} refuses {len(by_record):,}, so nothing was sent:", *lines]))


class Producer:
    """Safe to share between threads. Sending is asynchronous: close it, or use it as a context."""

    def __init__(
        self,
        stream: str,
        *,
        name: str,
        build: str = "",
        version: int | None = None,
        workspace: str | Path = ".",
        env: str | None = None,
    ) -> None:
        self._stream, catalog = open_stream(stream, workspace, env, version)
        manifest, cluster = catalog.applied_manifest(self._stream), catalog.cluster
        raw, limit = (
            cluster.topic(manifest.topics.raw),
            max_message_bytes(cluster.config(manifest.topics.raw)),
        )
        self._sizes, self._most = (manifest.partitions, raw.size), usable_bytes(limit)
        self._decoder = self._stream.decoder(manifest.schema_id, no_schema_lookup)
        self._home = HomeKeyExtractor.of(manifest.keys)
        self._id, self._sends_json = (
            _event_id(self._stream, self._home),
            self._stream.pipeline.input == "json",
        )
        self._headers: h.Headers = [(h.PRODUCER, name.encode()), h.version_header(self._stream.major)]
        self._headers += [(h.BUILD, build.encode())] if build else []
        self._headers += [JSON_HEADER] if self._sends_json else []
        self._outbox, self._reporter = (
            DeliveryQueue(cluster, raw.name, limit),
            RejectionReporter(cluster, stream, name),
        )
        # Also when the producer is dropped or the program ends, so that a forgotten close loses nothing.
        self._finish = weakref.finalize(self, _hand_over, self._outbox, self._reporter)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, record: Mapping[str, Any], *, key: str | bytes | None = None) -> dict[str, Any]:
        """Gives the record with its id. Raises Rejected, or Undelivered for earlier records."""
        return self.send_all([record], keys=[key])[0]

    def send_all(
        self, records: Iterable[Mapping[str, Any]], *, keys: Iterable[str | bytes | None] | None = None
    ) -> list[dict[str, Any]]:
        """Judges them in one go. If it raises, it has sent none of them."""
        if not self._finish.alive:
            raise ConfigError(f"this producer of {self._stream.name} is closed; open another")
        filled = list(map(self._filled, records))
        given = [None] * len(filled) if keys is None else list(map(_key_bytes, keys))
        if len(given) != len(filled):
            raise ConfigError(f"there are {len(filled):,} records and {len(given):,} keys; give one for each")
        self._outbox.raise_failures()
        for record, (address, value) in zip(filled, self._judged(filled, given), strict=True):
            self._outbox.put(record, address, value, self._headers)
        return filled

    def flush(self) -> None:
        """Returns once Kafka has stored all that was sent. Raises Undelivered otherwise."""
        self._outbox.flush()

    def close(self) -> None:
        """Flushes, and reports the last rejections."""
        self._finish()

    def _filled(self, record: Mapping[str, Any]) -> dict[str, Any]:
        missing = self._id and record.get(self._id) is None
        return {**record, self._id: str(_uuid7())} if missing else dict(record)

    def _judged(self, records: list[dict[str, Any]], keys: KafkaKeys) -> list[tuple[KeyAndPartition, bytes]]:
        texts = [as_json(self._stream.schema.root, record) for record in records]
        decoded = self._decoder.decode([text for text, _ in texts], [[JSON_HEADER]] * len(texts))
        homes = self._home.keys(decoded, keys)
        places = assign_partitions(keys, homes, *self._sizes)
        values = [
            text if self._sends_json else decoded.encoded.get(at, b"") for at, (text, _) in enumerate(texts)
        ]
        faults: ViolationsByPosition = defaultdict(
            list, {at: hidden for at, (_, hidden) in enumerate(texts) if hidden}
        )
        for found in (*self._faults(decoded, keys, homes), dict(self._too_big(places, values))):
            for at, broken in found.items():
                told = {one.field for one in texts[at][1]}
                faults[at] += [one for one in broken if one.field not in told and one not in faults[at]]
        if faults:
            rules = Counter(rule for broken in faults.values() for rule in {one.rule for one in broken})
            self._reporter.add(Counter({**rules, RECORDS: len(faults)}))
            raise Rejected(self._stream.contract.label, faults)
        return list(zip(places, values, strict=True))

    def _faults(
        self, decoded: DecodedBatch, keys: KafkaKeys, homes: KafkaKeys
    ) -> Iterator[ViolationsByPosition]:
        stream = self._stream
        yield decoded.violations
        if not stream.observes:
            yield check_rules(stream, decoded)[0]
            yield check_position(stream.pipeline.geohash, decoded)
            yield check_keys(stream, self._home, decoded, keys, homes)[0]
        if stream.observes or not stream.contract.forbids_unknown:
            yield {
                at: [Violation("unknownFields", "", f"the schema has no place for {', '.join(paths)}")]
                for at, paths in decoded.unknown.items()
            }

    def _too_big(
        self, places: list[KeyAndPartition], values: list[bytes]
    ) -> Iterator[tuple[int, list[Violation]]]:
        for at, (place, value) in enumerate(zip(places, values, strict=True)):
            if (size := record_bytes(place.key, value, self._headers)) > self._most:
                yield at, [Violation("size", "", f"{size:,} bytes is more than the topic's {self._most:,}")]


def _hand_over(outbox: DeliveryQueue, reporter: RejectionReporter) -> None:
    try:
        outbox.flush()
    finally:
        reporter.report()


def _key_bytes(key: str | bytes | None) -> bytes | None:
    return key if key is None or isinstance(key, bytes) else str(key).encode()


def _event_id(stream: Stream, home: HomeKeyExtractor) -> str:
    """The field that may be made up, if any. A key that places or deletes a record names a real thing."""
    contract = stream.contract
    if contract.primary_key and contract.primary_key[0] in home.fields:
        return ""
    for field in stream.schema.root.fields:
        node = field.type.inner if field.type.kind == "optional" else field.type
        if contract.primary_key == (field.name,) and (node.kind == "string" or node.logical == "uuid"):
            return "" if stream.pipeline.tombstones == "pass" else field.name
    return ""


def _uuid7() -> UUID:
    """RFC 9562: the time in milliseconds, the version, 12 random bits, the variant, and 62 more."""
    return UUID(int=now_ms() << 80 | 7 << 76 | secrets.randbits(12) << 64 | 2 << 62 | secrets.randbits(62))
