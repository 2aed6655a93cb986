"""Environments: where a workspace's Kafka, registry and Redis are."""

from collections.abc import Mapping
from dataclasses import dataclass, field

KafkaSettings = Mapping[str, str | int | float | bool]


@dataclass(frozen=True)
class RegistrySettings:
    url: str
    #: Further settings of Confluent's SchemaRegistryClient, under its own names.
    options: Mapping[str, str | int | float | bool] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Environment:
    name: str
    bootstrap: str
    registry: RegistrySettings
    redis: str | None = field(default=None, repr=False)
    #: Goes before every topic, group, transactional id and Redis key of ours.
    prefix: str = ""
    #: librdkafka settings for every client, then for consumers and producers alone.
    kafka: KafkaSettings = field(default_factory=dict, repr=False)
    consumer: KafkaSettings = field(default_factory=dict, repr=False)
    producer: KafkaSettings = field(default_factory=dict, repr=False)
