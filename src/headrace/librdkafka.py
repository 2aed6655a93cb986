"""Users' client settings, judged by librdkafka itself before any command relies on them."""

import logging
from collections.abc import Mapping
from typing import Any

from confluent_kafka import Consumer, KafkaException, Producer

#: What the promises rest on, and what Headrace names by itself.
_RESERVED = frozenset(
    {
        "allow.auto.create.topics",
        "auto.offset.reset",
        "enable.auto.commit",
        "enable.auto.offset.store",
        "enable.idempotence",
        "group.id",
        "group.instance.id",
        "group.protocol",
        "isolation.level",
        "partition.assignment.strategy",
        "partitioner",
        "transactional.id",
    }
)
_LAST = "headrace.end.of.settings"
_SILENT = logging.Logger("librdkafka", logging.CRITICAL + 1)


def setting_fault(name: str, value: object) -> str | None:
    """Why librdkafka cannot be given this setting, if so."""
    if name in ("bootstrap.servers", "metadata.broker.list"):
        return "name the brokers in the environment's `bootstrap` instead"
    if name in _RESERVED:
        return "Headrace sets this itself, since its guarantees rest on it; remove it"
    # Settings are taken in order, so an unknown one at the end keeps a client from being made.
    fault = _refusal(Producer, {name: value, _LAST: ""}) or ""
    if _LAST in fault:
        return None
    if fault.startswith("No such configuration property"):
        return "librdkafka has no such setting; check its spelling in librdkafka's CONFIGURATION.md"
    return fault


def client_fault(role: str, settings: Mapping[str, Any]) -> str | None:
    """Why a `consumer` or `producer` cannot have these settings together, if so. Contacts no broker."""
    if role == "consumer":
        return _refusal(Consumer, {**settings, "group.id": "headrace", "logger": _SILENT})
    return _refusal(Producer, {**settings, "enable.idempotence": True, "logger": _SILENT})


def _refusal(kind: type[Consumer] | type[Producer], settings: dict[str, Any]) -> str | None:
    try:
        kind(settings).close()
    except KafkaException as error:
        return str(error.args[0].str())
    except (TypeError, ValueError, AttributeError) as error:
        return str(error)
    return None
