"""A running worker, and the commands that an operator runs on its streams."""

import json
import ssl
import subprocess
import uuid
from contextlib import chdir, contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from confluent_kafka.schema_registry import SchemaRegistryClient

from headrace.cli.main import main
from headrace.config import documents
from headrace.config.settings import load_environment
from headrace.governance.audit_log import AuditNotes
from headrace.ops.status import status
from tests.format_streams import EMAIL
from tests.kafka_workspace import KafkaWorkspace, eventually

REVEAL = "--reveal", "--reason", "ticket 7"


class Topic:
    """One stream, with the commands that an operator runs on it."""

    def __init__(self, day, name):
        self.deployment, self.name, self.topics = (
            day.deployment,
            name,
            day.deployment.catalog.get(name).topics,
        )
        self._producer = day.producer

    def send(self, *records):
        """Each is a value, a key and headers. Returns when the gate has judged them."""
        before, _ = self._progress()
        for value, key, headers in records:
            self._producer.produce(self.topics.raw, value, key, headers=headers)
        assert not self._producer.flush(30)
        eventually(lambda: self._progress() == (before + len(records), 0), 45)

    def _progress(self):
        now = status(self.deployment.catalog, self.name, offsets={})
        return now["received"], now["in_flight"]

    def read(self, role="validated"):
        masked = role == "masked" and self.deployment.catalog.get(self.name).masked.topic
        cluster = self.deployment.cluster
        return list(cluster.read(cluster.topic_spans(masked or getattr(self.topics, role))))

    def run(self, command, *arguments, status=0):
        """What it prints, in which there is no personal value without a reveal."""
        with chdir(self.deployment.root), pytest.MonkeyPatch.context() as patch:
            patch.setattr("sys.excepthook", None)  # The command sets its own.
            arguments = [*command.split(), self.name, *map(str, arguments), "--env", "test"]
            result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "--reveal" in arguments or EMAIL not in result.output
        return result.stderr if status else result.stdout

    def json(self, command, *arguments):
        return json.loads(self.run(command, *arguments, "--json"))

    def tail(self, *arguments):
        return [json.loads(line) for line in self.run("tail", *arguments).splitlines()]

    def groups(self):
        return {(one["rule"], one["field"]): one["count"] for one in self.json("quarantine list")["groups"]}

    def replay_edited(self, edit, *selection, options=(), status=0):
        file = self.deployment.root / f"{uuid.uuid4()}.jsonl"
        self.run("quarantine export", file, *selection)
        assert "--reveal" in selection or EMAIL not in file.read_text()
        lines = [json.loads(line) for line in file.read_text().splitlines()]
        for line in lines:
            edit(line)
        file.write_text("\n".join(map(json.dumps, lines)))
        printed = self.run("quarantine replay", "--file", file, *options, "--json", status=status)
        return printed if status else json.loads(printed)


@contextmanager
def running_day(stack, root, write_streams):
    """One worker and its console, on the streams that `write_streams(root)` makes.

    The commands share parsed files and certificates, and skip audit events, which each take a transaction.
    """
    prefix = f"t{uuid.uuid4().hex[:8]}."
    deployment = KafkaWorkspace(root, replace(load_environment(stack.root, "local"), prefix=prefix))
    write_streams(root)
    with (
        pytest.MonkeyPatch.context() as patch,
        SchemaRegistryClient({"url": deployment.env.registry.url}) as client,
        (root / "log").open("w") as log,
        deployment.producer() as producer,
    ):
        patch.setenv("HEADRACE_MASK_KEY", "sixteen characters or more")
        patch.setattr(ssl, "create_default_context", cache(ssl.create_default_context))
        patch.setattr(documents, "parse_document", cache(documents.parse_document))
        patch.setattr(AuditNotes, "record", lambda *_, **__: None)
        deployment.apply()
        options = "--only", "gate,console", "--console", "0"
        deployment.spawn("-m", "headrace", "run", *options, stdout=log, stderr=subprocess.STDOUT)
        try:
            yield SimpleNamespace(deployment=deployment, client=client, producer=producer)
        finally:
            deployment.close()
    assert EMAIL not in (root / "log").read_text()
