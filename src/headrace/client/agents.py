"""Validated streams for Faust agents. Agents are at least once, so make their effects idempotent."""

import logging
import time
from pathlib import Path
from typing import Any

import faust

from headrace.client.catalog import Catalog
from headrace.client.logins import credentials
from headrace.client.reading import Reader
from headrace.client.workspace import Workspace
from headrace.cluster import Cluster
from headrace.errors import ConfigError, Unreachable
from headrace.schemas.registry import Registry
from headrace.settings import Environment, load_environment

log = logging.getLogger(__name__)


def faust_app(name: str, env: Environment, **settings: Any) -> faust.App:
    """An app on the environment's brokers and login, with no web server. `settings` are Faust's."""
    login = credentials(env)
    if "datadir" in settings:  # Faust makes only the last folder of the path.
        Path(settings["datadir"]).mkdir(parents=True, exist_ok=True)
    defaults = {
        "broker": [f"kafka://{_address(broker)}" for broker in env.bootstrap.split(",")],
        # Only under this does Faust leave out the records of aborted transactions.
        "processing_guarantee": "exactly_once",
        "web_enabled": False,
        "web_bind": "127.0.0.1",
        "topic_disable_leader": True,
        "broker_session_timeout": int(env.consumer.get("session.timeout.ms", 15_000)) / 1_000,
        "broker_heartbeat_interval": 1.0,
        **({"broker_credentials": login} if login else {}),
    }
    return faust.App(name, **{**defaults, **settings})


def validated_topic(
    app: faust.App,
    stream: str,
    env: Environment | str = "local",
    root: Path = Path(),
    version: int | None = None,
) -> Any:
    """The stream's validated topic. A value is a dict, or None for a tombstone; a key is its bytes."""
    if app.conf.processing_guarantee.value != "exactly_once":
        raise ConfigError(
            f"{app.conf.id} would read records that the gate took back; "
            'give the app processing_guarantee="exactly_once"'
        )
    env = load_environment(root, env) if isinstance(env, str) else env
    read = Workspace(root).stream(stream).at(version)
    manifest = Catalog(Cluster(env)).reading(read)
    reader = Reader(read, manifest, Registry(env.registry), ())
    return app.topic(manifest.topics.validated, schema=_Records(reader))


class _Records(faust.Schema):  # type: ignore[misc]
    def __init__(self, reader: Reader) -> None:
        super().__init__(key_serializer="raw", value_serializer="raw", allow_empty=True)
        self._reader = reader

    def loads_value(self, app: Any, message: Any, **_: Any) -> Any:
        """Waits out an outage of the registry, since Faust would pass over a record that raised."""
        place = f"{message.topic}:{message.partition}:{message.offset}"
        while message.value is not None:
            try:
                return self._reader.value(message.value, list(message.headers or ()), place)
            except Unreachable as error:
                log.warning("waiting: %s", error)
                time.sleep(1)
        return None


def _address(broker: str) -> str:
    return broker.rpartition("://")[2]
