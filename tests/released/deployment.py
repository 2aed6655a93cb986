"""A broker and two workspaces, which `write.py` and the test drive by the command line and stock clients."""

import hashlib
import io
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import chdir, contextmanager
from pathlib import Path

import fastavro
import httpx
from click.testing import CliRunner
from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

import headrace
from headrace.cli.main import main
from headrace.local.stack import Stack
from tests.connectors.loopback import Answer, Loopback

ARCHIVE = Path(__file__).with_name("f5888f3.tar.xz")
#: The broker's log directory, within the archive.
LOGS = "stack/.headrace/stack/kafka/data"
WORKER = "first"

#: The broker deletes, compacts and expires nothing, however old the archive is.
_BROKER = {
    "log.initial.task.delay.ms": str(2**40),
    "log.cleaner.backoff.ms": str(2**40),
    "log.cleaner.min.cleanable.ratio": "1",
    "offsets.retention.minutes": str(2**31 - 1),
    "log.index.size.max.bytes": "4096",
}


def eventually(probe, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)
    return result


class Api:
    """Two lists in pages of three. While `pages` is set, later pages answer 503."""

    def __init__(self):
        self.rows, self.pages = {"/walk": [], "/poll": []}, None

    def __call__(self, asked):
        since, start = int(asked.query.get("since", 0)), int(asked.query.get("after", 0))
        if self.pages is not None and start >= 3 * self.pages:
            return Answer(status=503)
        rows = [row for row in self.rows[asked.target.partition("?")[0]] if row["revision"] >= since]
        return {"rows": rows[start : start + 3], "next": str(start + 3) if start + 3 < len(rows) else None}


class Deployment:
    """`plain` and `governed` are the workspaces. Their headrace.toml takes every address from a variable."""

    def __init__(self, root, env, server, registry, producer):
        self.root, self.env, self.server, self.api = root, env, server, server.answer
        self._registry, self._producer = registry, producer
        self.variables = {
            "HEADRACE_ENV": "prod",
            "HEADRACE_MASK_KEY": "the mask key of a test",
            "LOGNAME": "operator",
            "BOOTSTRAP": env.bootstrap,
            "REGISTRY": env.registry.url,
            "REDIS": env.redis,
            "API_PORT": str(server.server_port),
        }

    def command(self, *arguments, within="plain", status=0):
        """What it prints with --json."""
        with chdir(self.root / within):
            result = CliRunner(env=self.variables).invoke(
                main, [*arguments, "--json"], catch_exceptions=False
            )
        assert result.exit_code == status, result.output
        return json.loads(result.stdout)

    @contextmanager
    def process(self, *arguments, within="plain"):
        variables = {**os.environ, **self.variables, "PYTHONPATH": str(Path(headrace.__file__).parents[1])}
        command = [sys.executable, "-m", "headrace", *arguments]
        with subprocess.Popen(command, cwd=self.root / within, env=variables) as process:
            try:
                yield process
            finally:
                process.kill()

    def drain(self, parts="gate,joins", *, within="plain", status=0):
        with self.process("run", "--drain", "--only", parts, "--name", WORKER, within=within) as worker:
            assert worker.wait(240) == status

    @contextmanager
    def running(self, within="plain"):
        with self.process("run", "--only", "gate,joins", "--name", WORKER, within=within) as worker:
            yield
            worker.terminate()
            assert worker.wait(90) == 0

    def key(self, person):
        """An SSH key that follows from the name, so that the archive need not hold one."""
        key = Ed25519PrivateKey.from_private_bytes(hashlib.sha256(person.encode()).digest())
        file = self.root / f"{person}.key"
        file.touch(0o600)
        file.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
        Path(f"{file}.pub").write_bytes(key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))
        return str(file)

    def avro(self, record, schema):
        """Framed, with the schema registered under a subject of the producers' own."""
        text = json.dumps(schema)
        subject = f"writer-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
        reply = self._registry.post(f"/subjects/{subject}/versions", json={"schema": text})
        fastavro.schemaless_writer(payload := io.BytesIO(), schema, record)
        return b"\0" + reply.raise_for_status().json()["id"].to_bytes(4) + payload.getvalue()

    def decoded(self, value):
        schema = self._registry.get(f"/schemas/ids/{int.from_bytes(value[1:5])}").json()["schema"]
        return fastavro.schemaless_reader(io.BytesIO(value[5:]), json.loads(schema))

    def send(self, topic, value, key=None, partition=0, headers=()):
        reports = []
        self._producer.produce(
            topic, value, key, partition, headers=list(headers), on_delivery=lambda e, _: reports.append(e)
        )
        self._producer.flush(30)
        assert reports == [None]

    @contextmanager
    def traffic(self, topic, value_of):
        """Sends `value_of(number)`, keyed by the number, to both partitions in turn until the block ends."""
        stop = threading.Event()

        def send():
            for number in range(10**6):
                if stop.wait(0.1):
                    return
                self.send(topic, value_of(number), str(number), number % 2)

        (thread := threading.Thread(target=send)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def read(self, topic):
        """Every committed record, by partition and offset."""
        settings = {"group.id": "test", "enable.partition.eof": True, "fetch.wait.max.ms": 10}
        with Consumer({"bootstrap.servers": self.env.bootstrap, **settings}) as consumer:
            left = set(consumer.list_topics(topic, 30).topics[topic].partitions)
            consumer.assign([TopicPartition(topic, number, -2) for number in left])
            records = []
            while left:
                message = consumer.poll(60)
                if message.error():
                    assert message.error().code() == KafkaError._PARTITION_EOF
                    left.discard(message.partition())
                else:
                    records.append(message)
        return sorted(records, key=lambda message: (message.partition(), message.offset()))


@contextmanager
def deployed(root, *, clean_stop=False):
    """Starts a stack on the log directory under `root`, or on a new one."""
    (root / "stack").mkdir(exist_ok=True)
    stack, server = Stack(root / "stack", broker=_BROKER), Loopback(Api())
    try:
        env = stack.up()
        with (
            httpx.Client(base_url=env.registry.url, timeout=30) as registry,
            Producer({"bootstrap.servers": env.bootstrap, "enable.idempotence": True}) as producer,
        ):
            yield Deployment(root, env, server, registry, producer)
    finally:
        server.stop()
        for service in ("registry", "redis", "kafka"):
            stack.stop(service, kill=not clean_stop)
