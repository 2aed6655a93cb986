"""A governed deployment, with people who act on it."""

import itertools
import json
import threading
from contextlib import contextmanager
from dataclasses import replace

from click.testing import CliRunner

from headrace.cli.main import main
from headrace.governance.actions import approve, init, propose
from headrace.governance.audit_log import AuditLog
from headrace.governance.events import ExpectedDifference
from headrace.governance.executor import execute
from headrace.kafka.cluster import Cluster
from headrace.ops.risk import assess_risk
from headrace.ops.rollout import BACKEND
from tests.governance.driver import ONE, key, policy
from tests.kafka_workspace import eventually

CONTRACT = "contracts/events.odcs.yaml"


def settled(deployment, received, name="events"):
    def status():
        now = deployment.status(name)
        return now if now["received"] == received and not now["in_flight"] else None

    return eventually(status)


def cli(deployment, monkeypatch):
    """Runs commands in the deployment's folder, signed with the key of `by`."""
    monkeypatch.chdir(deployment.root)

    def invoke(*arguments, by=None, status=0):
        options = ["--env", "test", *(["--key", str(key(by).file)] if by else [])]
        result = CliRunner().invoke(main, [*arguments, *options], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return invoke


class GovernedDeployment:
    def __init__(self, deployment, rollout="minRecords: 20", rules=ONE):
        self.deployment, self.log, self.numbers = deployment, AuditLog(deployment.cluster), itertools.count()
        (deployment.root / "ops").mkdir(exist_ok=True)
        (deployment.root / "ops/policy.yaml").write_text(policy(f"{rules}\nrollout: {{{rollout}}}"))
        pin = init(deployment.workspace, self.log, key("ann"), backend=BACKEND)
        with (deployment.root / "headrace.toml").open("a") as toml:
            toml.write(f'pin = "{pin}"\n')
        deployment.env = replace(deployment.env, pin=pin)

    def edit(self, old, new, file=CONTRACT):
        text = (self.deployment.root / file).read_text()
        assert old in text
        (self.deployment.root / file).write_text(text.replace(old, new))

    def approved(self, **expect):
        workspace, expected = self.deployment.workspace, ExpectedDifference(**expect)
        id = propose(workspace, self.log, key("ann"), backend=BACKEND, expect=expected)
        return approve(self.log, id, key("bob"), assess=assess_risk)

    def execute(self, id, log=None):
        return execute(log or AuditLog(Cluster(self.deployment.env)), id, key("cat"), backend=BACKEND)

    def proposal(self, id):
        return self.log.read().proposals[id]

    @contextmanager
    def traffic(self, records_of, name="events", **options):
        """Sends `records_of(number)` for one number after another, and collects them."""
        stop, sent = threading.Event(), []

        def send():
            while not stop.wait(0.2):
                records = [one for _ in range(24) for one in records_of(next(self.numbers))]
                size = len(records) // 24
                self.deployment.send(
                    records, name, partition=lambda index, size=size: index // size % 4, **options
                )
                sent.extend(records)

        (thread := threading.Thread(target=send)).start()
        try:
            yield sent
        finally:
            stop.set()
            thread.join()
