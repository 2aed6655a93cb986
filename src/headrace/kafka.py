"""Kafka clients, with the settings that the promises rest on."""

import logging
from typing import Any

from confluent_kafka import Consumer
from confluent_kafka.admin import AdminClient

from headrace.kafka_producer import Producer
from headrace.settings import Environment

#: How long one request to a service may take before it counts as out of reach, in seconds.
TIMEOUT = 10.0
_TRANSACTION_MS = 30_000

# Errors reach users as ours, once. The client would log each attempt to reconnect, and call it critical to
# be fenced, which is how writers of the audit topic take turns.
_CLIENT_LOG = logging.getLogger("headrace.librdkafka")
_CLIENT_LOG.setLevel(logging.CRITICAL + 1)

# A topic that is missing must be noticed, not made anew with the broker's defaults.
_NO_NEW_TOPICS = {"allow.auto.create.topics": False}

# Once librdkafka has gone back to the bootstrap servers, requests to a coordinator that it had cached time
# out for good. Admin clients and producers are made anew after a failure instead.
_NO_REBOOTSTRAP = {"metadata.recovery.strategy": "none"}


def admin_client(env: Environment, **required: Any) -> AdminClient:
    return AdminClient({**_NO_REBOOTSTRAP, **_base(env), **_NO_NEW_TOPICS, **required})


def consumer(env: Environment, group: str, required: dict[str, Any] | None = None) -> Consumer:
    """Reads committed records only, and never moves or resets an offset by itself."""
    return Consumer(
        {
            "fetch.queue.backoff.ms": 10,
            "fetch.wait.max.ms": 100,
            "session.timeout.ms": 15_000,
            "heartbeat.interval.ms": 2_000,
            **_base(env),
            **env.consumer,
            **_NO_NEW_TOPICS,
            "group.id": env.prefix + group,
            "isolation.level": "read_committed",
            "enable.auto.commit": False,
            "enable.auto.offset.store": False,
            "auto.offset.reset": "error",
            **(required or {}),
        }
    )


def producer(env: Environment, required: dict[str, Any] | None = None) -> Producer:
    """Idempotent, and places keys as Java's producer does."""
    return Producer(
        {
            "compression.type": "lz4",
            "transaction.timeout.ms": _TRANSACTION_MS,
            **_NO_REBOOTSTRAP,
            **_base(env),
            **env.producer,
            **_NO_NEW_TOPICS,
            "enable.idempotence": True,
            "partitioner": "murmur2_random",
            **(required or {}),
        }
    )


def transaction_timeout(env: Environment) -> int:
    """In milliseconds."""
    return int({**env.kafka, **env.producer}.get("transaction.timeout.ms", _TRANSACTION_MS))


def _base(env: Environment) -> dict[str, Any]:
    return {
        "bootstrap.servers": env.bootstrap,
        "client.id": "headrace",
        "socket.nagle.disable": True,
        "reconnect.backoff.max.ms": 2_000,
        "logger": _CLIENT_LOG,
        **env.kafka,
    }
