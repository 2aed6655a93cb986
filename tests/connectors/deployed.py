"""Connectors in a test deployment's workspace, and workers that run them."""

import json
import threading
from contextlib import contextmanager

from confluent_kafka import KafkaException

from headrace.connectors.runtime.handle import connector_status, open_connector
from headrace.kafka import clients
from headrace.ops.worker.run import run
from tests.events import event, write_stream
from tests.kafka_workspace import eventually

BY_TOKEN = (
    "items: rows\npaging: {style: token, path: next, param: after}\nretry: {attempts: 2, backoff: 1ms}\n"
)


def events(count):
    return [event(f"{number:03}") for number in range(count)]


def pages(table, size=3):
    """A token is a position in `table`."""

    def answer(asked):
        end = (start := int(asked.query.get("after", 0))) + size
        return {"rows": table[start:end], "next": str(end) if end < len(table) else None}

    return answer


def write_connector(root, server, more="", name="api"):
    write_file(root, name, f"stream: events\nurl: {server.url}/rows\n{BY_TOKEN}{more}\n")


def write_file(root, name, text):
    (root / "connectors").mkdir(exist_ok=True)
    (root / "connectors" / f"{name}.yaml").write_text(text)


def connect(deployment, server, more="", pipeline=""):
    """The connector `api`, which feeds `events`, applied."""
    write_stream(deployment.root, pipeline=f"partitions: 2\n{pipeline}")
    write_connector(deployment.root, server, more)
    apply(deployment)
    return open_connector(deployment.workspace, deployment.catalog, "api")


def apply(deployment, **options):
    return deployment.apply(**options)


def fetch(deployment, name=None):
    run(deployment.workspace, deployment.env, threading.Event(), drain=True, only=["connectors"], name=name)


@contextmanager
def fetching(deployment, name=None):
    stop, options = threading.Event(), {"only": ["connectors"], "name": name}
    worker = threading.Thread(target=run, args=(deployment.workspace, deployment.env, stop), kwargs=options)
    worker.start()
    try:
        yield
    finally:
        stop.set()
        worker.join()


def raw_ids(deployment, name="events"):
    return sorted(json.loads(message.value())["id"] for message in deployment.read("raw", name))


def ids_of(table):
    return sorted(row["id"] for row in table)


def until(handle, **wanted):
    return eventually(lambda: wanted.items() <= (now := connector_status(handle)).items() and now, 30)


def delete_group(deployment, handle):
    """Kafka allows it only once a killed member's session has run out."""

    def deleted():
        (answer,) = deployment.admin.delete_consumer_groups(
            [deployment.env.prefix + handle.store.group]
        ).values()
        return not isinstance(answer.exception(), KafkaException)

    eventually(deleted)
    assert handle.store.committed() is None


def tapped(tap):
    """A stand-in for `kafka.producer` whose real producers have each call made by `tap(name, call)`."""
    make = clients.producer

    class Tapped:
        def __init__(self, *arguments):
            self._real = make(*arguments)

        def __getattr__(self, name):
            return lambda *given, **named: tap(name, lambda: getattr(self._real, name)(*given, **named))

    return Tapped
