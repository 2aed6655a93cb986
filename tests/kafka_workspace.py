"""A workspace on the shared stack, with what tests do to it."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions

from headrace.catalog.catalog import Catalog
from headrace.config.settings import load_environment
from headrace.contracts.workspace import Workspace
from headrace.kafka.cluster import Cluster
from headrace.ops.apply.workspace import apply
from headrace.ops.status import status
from headrace.ops.worker.run import run
from headrace.pipelines.processor.stream_processor import ProcessorTuning
from tests.events import avro, unframed, write_stream

REPOSITORY = Path(__file__).parents[1]
QUICK = ProcessorTuning(refresh_seconds=0.2)

TOML = """\
[env.test]
bootstrap = "{env.bootstrap}"
registry = "{env.registry.url}"
redis = "{env.redis}"
prefix = "{env.prefix}"
consumer = {{"session.timeout.ms" = 4000, "heartbeat.interval.ms" = 200}}
producer = {{"transaction.timeout.ms" = 8000}}
"""


def eventually(probe, seconds=90):
    """The probe's first true result. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return result


class KafkaWorkspace:
    def __init__(self, root, env):
        self.root, self.workspace = root, Workspace(root)
        (root / "headrace.toml").write_text(TOML.format(env=env))
        self.env = load_environment(root, "test")
        self.cluster = Cluster(self.env)
        self.catalog = Catalog(self.cluster)
        self.admin = AdminClient({"bootstrap.servers": env.bootstrap})
        self.processes = []

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()

    def stream(self, pipeline="", name="events", **contract):
        write_stream(self.root, name, pipeline, **contract)
        return self.apply()

    def apply(self, **options):
        return apply(self.workspace, self.env, **options)

    def topic(self, role, name="events"):
        return getattr(self.catalog.get(name).topics, role)

    def create_topic(self, name, partitions, config=None):
        name = self.env.prefix + name
        self.cluster.create([(name, partitions, config or {})])
        eventually(lambda: self.cluster.topics([name]))
        return name

    def delete_topic(self, name):
        self.admin.delete_topics([name])[name].result()
        eventually(lambda: not self.cluster.topics([name]))

    def grow(self, name, partitions):
        self.admin.create_partitions([NewPartitions(name, partitions)])[name].result()
        eventually(lambda: self.cluster.topic(name).size == partitions)

    @contextmanager
    def producer(self, **settings):
        failures = []
        defaults = {
            "bootstrap.servers": self.env.bootstrap,
            "enable.idempotence": True,
            "retry.backoff.ms": 20,
        }
        producer = Producer({**defaults, "on_delivery": lambda error, _: failures.append(error), **settings})
        yield producer
        assert producer.flush(30) == 0
        assert not any(failures)

    def send(self, records, name="events", *, partition=lambda n: n % 4, key=lambda record: None, **options):
        """With no key and spread over the partitions, unless told otherwise."""
        manifest = self.catalog.get(name)
        with self.producer() as producer:
            for number, record in enumerate(records):
                value = avro(record, manifest.schema_id) if isinstance(record, dict) else record
                place = partition if isinstance(partition, int) else partition(number)
                producer.produce(manifest.topics.raw, value, key(record), place, **options)

    def read(self, role, name="events"):
        return self.read_topic(self.topic(role, name))

    def read_topic(self, name):
        """Every committed record, by a plain consumer."""
        topic = self.cluster.topic(name)
        settings = {
            "isolation.level": "read_committed",
            "enable.partition.eof": True,
            "fetch.wait.max.ms": 10,
        }
        consumer = Consumer({"bootstrap.servers": self.env.bootstrap, "group.id": "test", **settings})
        ends = {p.number: span.stop for p, span in self.cluster.spans(topic.partitions).items() if span}
        consumer.assign([TopicPartition(topic.name, number, -2) for number in ends])
        records = []
        while ends:
            for message in consumer.consume(5_000, 0.02):
                if not message.error():
                    records.append(message)
                    continue
                assert message.error().code() == KafkaError._PARTITION_EOF
                if message.offset() >= ends.get(message.partition(), 0):
                    ends.pop(message.partition(), None)
        consumer.close()
        return records

    def used(self, role, name="events"):
        """Whether anything was ever written to the topic."""
        return any(self.cluster.ends(self.cluster.topic(self.topic(role, name)).partitions).values())

    def accepted(self, name="events"):
        return [unframed(message.value()) for message in self.read("validated", name) if message.value()]

    def accepted_ids(self, name="events"):
        return sorted(record["id"] for record in self.accepted(name))

    def status(self, name="events"):
        return status(self.catalog, name)

    def outcome_counts(self, name="events"):
        """Received, accepted, quarantined, duplicates."""
        self.read("ledger", name)  # Waits for the last transaction's markers.
        now = status(self.catalog, name, offsets={})
        return now["received"], now["accepted"], now["quarantined"], now["duplicates"]

    def drain(self, only=None, **tuning):
        run(
            self.workspace,
            self.env,
            threading.Event(),
            drain=True,
            only=only,
            tuning=replace(QUICK, **tuning),
        )

    @contextmanager
    def running(self, env=None, name=None, only=("gate", "connectors", "joins"), **tuning):
        stop, options = threading.Event(), {"name": name, "only": only, "tuning": replace(QUICK, **tuning)}
        worker = threading.Thread(target=run, args=(self.workspace, env or self.env, stop), kwargs=options)
        worker.start()
        try:
            yield worker
        finally:
            stop.set()
            worker.join()

    def spawn(self, *arguments, **options):
        """Python, in the workspace."""
        variables = {**os.environ, "HEADRACE_ENV": "test", "PYTHONPATH": f"{REPOSITORY / 'src'}:{REPOSITORY}"}
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)], cwd=self.root, env=variables, **options
        )
        self.processes.append(process)
        return process

    def command(self, *arguments, status=0):
        process = self.spawn(
            "-m", "headrace", *arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        out, err = process.communicate(timeout=200)
        assert process.returncode == status, err
        return subprocess.CompletedProcess(arguments, status, out, err)

    def json(self, *arguments):
        return json.loads(self.command(*arguments, "--json").stdout)
