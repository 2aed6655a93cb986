"""One table's topic in each form, and how a sink would read it, with no code of the gate."""

import json
from base64 import b64decode
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cache
from typing import NamedTuple

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient

from tests.change_events import PLACEHOLDER, ChangeEvent
from tests.connect_converters import (
    AVRO,
    JSON,
    JSON_SCHEMA,
    WRAPPED_JSON,
    ConnectData,
    Converter,
    ProtobufConverter,
)

_BARE = {"key.converter.schemas.enable": "false", "value.converter.schemas.enable": "false"}
_FLATTENED = {
    "transforms": "flatten",
    "transforms.flatten.type": "io.debezium.transforms.ExtractNewRecordState",
    "transforms.flatten.delete.tombstone.handling.mode": "rewrite-with-tombstone",
    "transforms.flatten.add.fields": "op,lsn",
}
_COMPACTED = {"cleanup.policy": "compact"}


class TopicForm(NamedTuple):
    converter: Converter
    #: Of its own connector. With None, it gets the events of `wrapped`, converted.
    settings: dict | None = None
    config: dict = {}  # noqa: RUF012


FORMS = {
    "wrapped": TopicForm(WRAPPED_JSON, {}, _COMPACTED),
    "bare": TopicForm(JSON, _BARE),
    "flattened": TopicForm(WRAPPED_JSON, _FLATTENED, _COMPACTED),
    "avro": TopicForm(AVRO, config=_COMPACTED),
    "protobuf": TopicForm(ProtobufConverter("optional")),
    "jsonschema": TopicForm(JSON_SCHEMA),
}


class RowChange(NamedTuple):
    id: int
    op: str
    lsn: int
    #: None for a delete.
    row: dict | None


class TableTopics:
    def __init__(self, deployment):
        self._deployment, self._relayed = deployment, set()
        #: Connect's schemas of key and value, which `relay` learns. JSON is read without them.
        self._schemas = None, None
        self._registry = SchemaRegistryClient({"url": deployment.env.registry.url})
        self._register = cache(self._register)
        self.connectors = {}
        for name, form in FORMS.items():
            if form.settings is None:
                deployment.create_topic(f"{name}.public.accounts", 3, form.config)
            else:
                config = {f"topic.creation.default.{key}": value for key, value in form.config.items()}
                self.connectors[deployment.env.prefix + name] = form.settings | config

    def raw(self, name):
        return f"{self._deployment.env.prefix}{name}.public.accounts"

    def read(self, name):
        exists = self._deployment.cluster.topics([self.raw(name)])
        return self._deployment.read_topic(self.raw(name)) if exists else []

    def count(self, name):
        cluster = self._deployment.cluster
        return sum(cluster.ends(cluster.topic(self.raw(name)).partitions).values())

    def relay(self):
        """Stands in for Confluent's converters, and returns how many events were new.

        Each goes where Java's partitioner puts its new key.
        """
        new = [one for one in self.read("wrapped") if (one.partition(), one.offset()) not in self._relayed]
        self._relayed |= {(one.partition(), one.offset()) for one in new}
        events = [ChangeEvent(_data(one.key()), _data(one.value()), one.headers()) for one in new]
        self._schemas = next(((key.schema, value.schema) for key, value, _ in events if value), self._schemas)
        with self._deployment.producer(partitioner="murmur2_random") as producer:
            for name in (name for name, form in FORMS.items() if form.settings is None):
                for event in events:
                    key, value, headers = FORMS[name].converter.record(
                        event, lambda part, text, name=name: self._register(name, part, text)
                    )
                    producer.produce(self.raw(name), value, key, headers=headers)
        return len(new)

    def _register(self, name, part, text):
        schema = Schema(text, FORMS[name].converter.schema_type)
        return self._registry.register_schema(f"{self.raw(name)}-{part}", schema)

    def id_of(self, name, message):
        return FORMS[name].converter.decode(self._schemas[0], message.key())["id"]

    def change(self, name, message):
        """None for a tombstone."""
        if message.value() is None:
            return None
        value = FORMS[name].converter.decode(self._schemas[1], message.value())
        if "__op" in value:
            op, lsn, row = value["__op"], value["__lsn"], value
        else:
            op, lsn, row = value["op"], value["source"]["lsn"], value["after"]
        return RowChange(self.id_of(name, message), op, lsn, None if op == "d" else _row(row))

    def changes(self, name, messages):
        return [change for message in messages if (change := self.change(name, message))]

    def folded(self, name, messages):
        """The rows by id. A placeholder leaves its column as it was."""
        table = {}
        for message in messages:
            change, id = self.change(name, message), self.id_of(name, message)
            if change and change.row:
                sent = {column: value for column, value in change.row.items() if value != PLACEHOLDER}
                table[id] = table.get(id, {}) | sent
            else:
                table.pop(id, None)
        return table


def _data(wrapped):
    return wrapped and ConnectData(**json.loads(wrapped))


def _row(columns):
    """With the values as PostgreSQL's JSON has them."""
    cents = int.from_bytes(b64decode(columns["balance"]), signed=True)
    opened = datetime(1970, 1, 1) + timedelta(microseconds=columns["opened"])
    plain = {name: columns[name] for name in ("id", "email", "notes")}
    return plain | {"balance": Decimal(cents).scaleb(-2), "opened": opened.isoformat()}
