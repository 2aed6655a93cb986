"""A producer that validates each record against the stream's contract before it sends it."""

import logging
import os
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, Message

from headrace.catalog.partitioner import KeyAndPartition, assign_partition
from headrace.catalog.rejections import RECORDS, report_rejections
from headrace.client.streams import open_stream
from headrace.contracts.home_key import HomeKeyExtractor
from headrace.contracts.precheck import Precheck
from headrace.contracts.rules.interpreter import NeedsPolars
from headrace.contracts.stream import Stream
from headrace.contracts.validation import JSON_HEADER, KafkaKeys, Validator, ViolationsByPosition, as_json
from headrace.core.clock import now_ms
from headrace.core.errors import ConfigError, HeadraceError, Refused, Unreachable
from headrace.kafka import clients
from headrace.kafka import headers as h
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import max_message_bytes, record_bytes, usable_bytes
from headrace.schemas.model.violations import Violation

log = logging.getLogger(__name__)

_REPORT_SECONDS = 5.0
_RECORDS_IN_MESSAGE = 10

#: Where each record goes, and its serialized value.
_Outgoing = list[tuple[KeyAndPartition, bytes]]


class Rejected(Refused):
    """Nothing of the call was sent. `by_record` has the violations under each record's index in it."""

    def __init__(self, label: str, by_record: ViolationsByPosition) -> None:
        self.by_record = dict(sorted(by_record.items()))
        self.violations = [one for broken in self.by_record.values() for one in broken]
        lines = [
            f"record {index}: {one.field or 'the record'}: {one.message} [{one.rule}]"
            for index, broken in list(self.by_record.items())[:_RECORDS_IN_MESSAGE]
            for one in broken
        ]
        super().__init__("\n  ".join([f"{label} refuses {len(by_record):,}, so nothing was sent:", *lines]))


class Undelivered(Unreachable):
    """Kafka did not confirm `records`. Send them again: with a primary key, a repeat does no harm."""

    def __init__(self, message: str, records: list[Mapping[str, Any]]) -> None:
        super().__init__(message)
        self.records = records


class Producer:
    """Safe to share between threads. Sending is asynchronous: close it, or use it in a `with`."""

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
        raw = cluster.topic(manifest.topics.raw)
        limit, home = max_message_bytes(cluster.config(raw.name)), HomeKeyExtractor.of(manifest.keys)
        self._place = partial(assign_partition, manifest.partitions, raw.size)
        self._max_bytes = usable_bytes(limit)
        self._validator = Validator(self._stream, manifest.schema_id, home)
        self._precheck: Precheck | None = None
        with suppress(NeedsPolars):
            self._precheck = Precheck(self._stream, manifest.schema_id, home)
        self._id = _generated_id_field(self._stream, home)
        self._sends_json = self._stream.pipeline.input == "json"
        self._headers: h.Headers = [(h.PRODUCER, name.encode()), h.version_header(self._stream.major)]
        self._headers += [(h.BUILD, build.encode())] if build else []
        self._headers += [JSON_HEADER] if self._sends_json else []
        self._room = self._max_bytes - record_bytes(None, None, self._headers)
        self._queue = DeliveryQueue(cluster, raw.name, limit)
        self._reporter = RejectionReporter(cluster, stream, name)
        # Also when the producer is dropped or the program ends, so that a forgotten close loses nothing.
        self._finish = weakref.finalize(self, _flush_and_report, self._queue, self._reporter)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, record: Mapping[str, Any], *, key: str | bytes | None = None) -> dict[str, Any]:
        """Returns the record with its id. Raises Rejected, or Undelivered for earlier records."""
        self._send([filled := self._filled(record)], [_key_bytes(key)])
        return filled

    def send_all(
        self, records: Iterable[Mapping[str, Any]], *, keys: Iterable[str | bytes | None] | None = None
    ) -> list[dict[str, Any]]:
        """If it raises, it has sent none of them."""
        filled = list(map(self._filled, records))
        given = [None] * len(filled) if keys is None else list(map(_key_bytes, keys))
        if len(given) != len(filled):
            raise ConfigError(f"there are {len(filled):,} records and {len(given):,} keys; give one for each")
        self._send(filled, given)
        return filled

    def flush(self) -> None:
        """Returns once Kafka has stored all that was sent. Raises Undelivered otherwise."""
        self._queue.flush()

    def close(self) -> None:
        """Flushes, and reports the last rejections."""
        self._finish()

    def _filled(self, record: Mapping[str, Any]) -> dict[str, Any]:
        missing = self._id and record.get(self._id) is None
        return {**record, self._id: _uuid7()} if missing else dict(record)

    def _send(self, records: list[dict[str, Any]], keys: KafkaKeys) -> None:
        if not self._finish.alive:
            raise ConfigError(f"this producer of {self._stream.name} is closed; open another")
        self._queue.raise_failures()
        outgoing = self._prechecked(records, keys) or self._validated(records, keys)
        for record, (place, value) in zip(records, outgoing, strict=True):
            self._queue.put(record, place, value, self._headers)

    def _prechecked(self, records: list[dict[str, Any]], keys: KafkaKeys) -> _Outgoing | None:
        """What `_validated` would return, at a fraction of its cost for a call. None if in any doubt."""
        outgoing = []
        for record, key in zip(records, keys, strict=True):
            if not (passed := self._precheck and self._precheck.passed(record, key)):
                return None
            value, place = passed[0], self._place(key, passed[1])
            if record_bytes(place[0], value, None) > self._room:
                return None
            outgoing.append((place, value))
        return outgoing

    def _validated(self, records: list[dict[str, Any]], keys: KafkaKeys) -> _Outgoing:
        """Validates them as one batch. Raises Rejected."""
        stream, texts = self._stream, [as_json(self._stream.schema.root, record) for record in records]
        values = [text for text, _ in texts]
        decoded, errors, _, homes = self._validator.validate(values, keys, schema_only=stream.observes)
        if not self._sends_json:
            values = [decoded.encoded.get(at, b"") for at in range(len(values))]
        outgoing = list(zip(map(self._place, keys, homes), values, strict=True))
        if stream.observes or not stream.contract.forbids_unknown:  # Else the rules have reported them.
            for at, paths in decoded.unknown.items():
                message = f"the schema has no place for {', '.join(paths)}"
                errors.setdefault(at, []).append(Violation("unknownFields", "", message))
        for at, ((key, _), value) in enumerate(outgoing):
            if (size := record_bytes(key, value, self._headers)) > self._max_bytes:
                message = f"{size:,} bytes is more than the topic's {self._max_bytes:,}"
                errors.setdefault(at, []).append(Violation("size", "", message))
        for at, (_, unwritable) in enumerate(texts):
            if unwritable:  # What the validator says of these fields is about what JSON made of them.
                fields = {one.field for one in unwritable}
                errors[at] = unwritable + [one for one in errors.get(at, ()) if one.field not in fields]
        if errors:
            rules = Counter(rule for broken in errors.values() for rule in {one.rule for one in broken})
            self._reporter.add(Counter({**rules, RECORDS: len(errors)}))
            raise Rejected(stream.contract.label, errors)
        return outgoing


class DeliveryQueue:
    """A Kafka producer that hands back the application's records whose delivery failed."""

    def __init__(self, cluster: Cluster, topic: str, limit: int) -> None:
        self._topic = topic
        self._failures: deque[tuple[Mapping[str, Any], str]] = deque()
        sizes = {"message.max.bytes": limit, "batch.size": min(1_000_000, limit // 2)}
        self._connect = partial(clients.producer, cluster.env, sizes)
        self._producer = self._connect()
        #: Why the last producer was replaced. Its records' own reports say only that they were purged.
        self._fatal = ""

    def put(self, record: Mapping[str, Any], place: KeyAndPartition, value: bytes, headers: Any) -> None:
        """Blocks while the queue is full. A failure is kept for `raise_failures`."""
        on_delivery = partial(self._on_delivery, record)
        while True:
            try:
                self._producer.produce(self._topic, value, *place, on_delivery=on_delivery, headers=headers)
                return
            except BufferError:
                self._serve(lambda producer: producer.poll(0.1))
            except KafkaException as error:
                return on_delivery(error.args[0], None)

    def raise_failures(self) -> None:
        """Each failure is raised once."""
        self._serve(lambda producer: producer.poll(0))
        if self._failures and (failures := [self._failures.popleft() for _ in range(len(self._failures))]):
            reason, self._fatal = self._fatal or failures[0][1], ""
            message = f"{self._topic} did not confirm {len(failures):,} records: {reason}"
            raise Undelivered(message, [record for record, _ in failures])

    def flush(self) -> None:
        self._serve(lambda producer: producer.flush())
        self.raise_failures()

    def _serve(self, call: Callable[[confluent_kafka.Producer], int]) -> None:
        """Serves delivery reports. A fatal error fails all that is queued, and replaces the producer."""
        producer = self._producer
        try:
            call(producer)
        except KafkaException as failure:
            self._fatal = failure.args[0].str()
            producer.flush()
            self._producer = self._connect()

    def _on_delivery(self, record: Mapping[str, Any], error: KafkaError | None, _: Message | None) -> None:
        if error:
            self._failures.append((record, error.str()))


class RejectionReporter:
    """Reports from a thread of its own, so that a rejection waits for no service."""

    def __init__(self, cluster: Cluster, stream: str, producer: str) -> None:
        self._send = partial(report_rejections, cluster, stream, producer)
        self._counts: Counter[str] = Counter()
        self._counting, self._reporting = threading.Lock(), threading.Lock()
        self._timer: threading.Timer | None = None

    def add(self, counts: Counter[str]) -> None:
        with self._counting:
            self._counts += counts
            if self._timer is None:
                self._timer = threading.Timer(_REPORT_SECONDS, self.report)
                self._timer.daemon = True
                self._timer.start()

    def report(self) -> None:
        """Counts that cannot be reported are kept for the next time."""
        with self._reporting:
            with self._counting:
                counts, timer, self._counts, self._timer = self._counts, self._timer, Counter(), None
            if timer:
                timer.cancel()
            try:
                if counts:
                    self._send(counts)
            except HeadraceError as error:
                log.warning("cannot report rejected records now: %s", error)
                with self._counting:
                    self._counts += counts


def _flush_and_report(queue: DeliveryQueue, reporter: RejectionReporter) -> None:
    try:
        queue.flush()
    finally:
        reporter.report()


def _key_bytes(key: str | bytes | None) -> bytes | None:
    return key if key is None or isinstance(key, bytes) else str(key).encode()


def _generated_id_field(stream: Stream, home: HomeKeyExtractor) -> str:
    """The primary key field that gets a UUID when missing, or "". Never one that routes or deletes rows."""
    contract = stream.contract
    if contract.primary_key and contract.primary_key[0] in home.fields:
        return ""
    for field in stream.schema.root.fields:
        node = field.type.inner if field.type.kind == "optional" else field.type
        if contract.primary_key == (field.name,) and (node.kind == "string" or node.logical == "uuid"):
            return "" if stream.pipeline.tombstones == "pass" else field.name
    return ""


def _uuid7() -> str:
    """RFC 9562: the time in milliseconds, the version, 12 random bits, the variant, and 62 more."""
    time, random = now_ms().to_bytes(6).hex(), os.urandom(10).hex()
    return f"{time[:8]}-{time[8:]}-7{random[:3]}-{'89ab'[int(random[3], 16) & 3]}{random[4:7]}-{random[8:]}"
