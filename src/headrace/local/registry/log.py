"""The topic that holds every change to the registry, in order."""

import time

import msgspec
from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition
from confluent_kafka.cimpl import NewTopic

from headrace import kafka
from headrace.local.registry.catalog import Catalog, Change
from headrace.local.registry.faults import Code, Fault
from headrace.settings import Environment

TOPIC = "_headrace_schemas"

_FORMAT = 1
_MAX_BYTES = 8 << 20
_WRITE_SECONDS = 5


class _Entry(msgspec.Struct):
    format: int
    change: msgspec.Raw


class Log:
    """Feeds `catalog`, which changes only by what is read back from Kafka. For one thread at a time."""

    def __init__(self, env: Environment) -> None:
        self.catalog = Catalog()
        _create_topic(env)
        eager = {"reconnect.backoff.max.ms": 200, "message.max.bytes": _MAX_BYTES}
        self._producer = kafka.producer(env, {**eager, "message.timeout.ms": _WRITE_SECONDS * 1000})
        self._consumer = kafka.consumer(env, TOPIC, {**eager, "fetch.wait.max.ms": 500})
        self._consumer.assign([TopicPartition(TOPIC, 0, 0)])
        self._position = 0
        self._read_to(self._end(), seconds=60)

    def append(self, change: Change) -> None:
        """Returns once Kafka has the change and the catalog shows it."""
        self._read_to(self._write(change) + 1, seconds=kafka.TIMEOUT)

    def _write(self, change: Change) -> int:
        reports: list[Message] = []
        entry = msgspec.json.encode({"format": _FORMAT, "change": change})
        if len(entry) > _MAX_BYTES // 2:
            raise Fault(Code.INVALID_SCHEMA, f"Invalid schema: larger than {_MAX_BYTES >> 21} MiB")
        self._producer.produce(TOPIC, entry, partition=0, on_delivery=lambda _, sent: reports.append(sent))
        self._producer.flush(_WRITE_SECONDS + 2)
        if not reports or reports[0].error():
            raise Fault(Code.STORE, "Kafka, which keeps the schemas, did not confirm the write")
        return reports[0].offset() or 0

    def _end(self) -> int:
        """A new topic has no leader for a moment."""
        for _ in range(100):
            try:
                return self._consumer.get_watermark_offsets(TopicPartition(TOPIC, 0), kafka.TIMEOUT)[1]
            except KafkaException:
                time.sleep(0.1)
        raise Fault(Code.STORE, f"Kafka does not serve {TOPIC}")

    def _read_to(self, end: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._position < end:
            if time.monotonic() > deadline:
                raise Fault(Code.STORE, "Kafka, which keeps the schemas, does not answer")
            message = self._consumer.poll(0.1)
            if message is not None and not message.error():
                self.catalog.apply(_decode(message.value() or b""))
                self._position = (message.offset() or 0) + 1


def _decode(value: bytes) -> Change:
    entry = msgspec.json.decode(value, type=_Entry)
    if entry.format != _FORMAT:
        raise Fault(Code.STORE, f"{TOPIC} was written by a newer Headrace; upgrade this one")
    change: Change = msgspec.json.decode(entry.change, type=Change)
    return change


def _create_topic(env: Environment) -> None:
    config = {"retention.ms": "-1", "max.message.bytes": str(_MAX_BYTES), "flush.messages": "1"}
    admin = kafka.admin_client(env)
    try:
        admin.create_topics([NewTopic(TOPIC, 1, 1, config=config)], request_timeout=30)[TOPIC].result()
    except KafkaException as error:
        if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
            raise
