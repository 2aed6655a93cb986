"""A real Debezium on a real PostgreSQL, with a stream for each form of topic. SEED picks the changes."""

import os
import subprocess
from collections import Counter, defaultdict
from contextlib import closing

import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from headrace.cli.main import main
from tests.change_events import PLACEHOLDER
from tests.debezium.servers import Debezium, postgres
from tests.debezium.table_topics import FORMS, TableTopics
from tests.debezium.workload import TABLE, Workload

SEED = int(os.environ.get("SEED", "1"))
NEVER, OFTEN = 10**9, 300


class TableDeployment:
    def __init__(self, deployment, database):
        self.deployment, self.database = deployment, database
        self.topics, self.workload = TableTopics(deployment), Workload(SEED)
        folder, bootstrap = deployment.root / ".debezium", deployment.env.bootstrap
        self.debezium = Debezium(folder, database, bootstrap, self.topics.connectors)
        self._worker, self._marks = None, 0

    def close(self):
        self.debezium.kill()

    def headrace(self, *arguments):
        result = CliRunner().invoke(main, [*arguments, "--env", "test"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def restart_debezium(self, flush_interval_ms):
        self.debezium.kill()
        self.debezium.start(flush_interval_ms)

    def restart_worker(self):
        if self._worker:
            assert self._worker.poll() is None
            self._worker.kill()
            self._worker.wait()
        arguments = "run", "--only", "gate", "--name", "only", "--batch", "100"
        self._worker = self.deployment.spawn("-m", "headrace", *arguments, stdout=subprocess.DEVNULL)

    def change(self, count):
        self.database.sql(self.workload.changes(count))

    def wait_for_debezium(self):
        """Until every raw topic has every change so far. Row 0 is changed only here."""
        self._marks += 1
        self.database.sql(f"UPDATE accounts SET email = 'mark{self._marks}@example.com' WHERE id = 0")
        table = self.table()
        for name in ("wrapped", "bare", "flattened"):
            self.debezium.wait_for(lambda name=name: self._has_sent(name, table))
        self.topics.relay()

    def _has_sent(self, name, table):
        return self.topics.folded(name, self.topics.read(name)) == table

    def wait_for_status(self, name, condition):
        def probe():
            status = self.deployment.status(name)
            return condition(status) and status

        return self.debezium.wait_for(probe)

    def judged(self, name):
        """The stream's status, once every record so far has an outcome."""
        sent = self.topics.count(name)
        return self.wait_for_status(name, lambda now: (now["received"], now["in_flight"]) == (sent, 0))

    def table(self):
        return {row["id"]: row for row in self.database.rows("SELECT * FROM accounts")}

    def enforce(self, name, version, least):
        """Edits the drafted files as a user would."""
        yaml, root = YAML(), self.deployment.root
        contract, pipeline = root / f"contracts/{name}.odcs.yaml", root / f"pipelines/{name}.yaml"
        document = yaml.load(contract)
        columns = {one["name"]: one for one in document["schema"][0]["properties"]}
        assert [column for column, one in columns.items() if one.get("primaryKey")] == ["id"], name
        if name == "bare":
            columns["balance"] |= {"logicalType": "number", "physicalType": "numeric(12,2)"}
        columns["balance"]["logicalTypeOptions"] = {"minimum": least}
        columns["notes"]["logicalTypeOptions"] = {"pattern": "^[0-9a-f]*$"}
        document["version"] = version
        yaml.dump(document, contract)
        settings = yaml.load(pipeline)
        settings.pop("mode", None)
        yaml.dump(settings, pipeline)


@pytest.fixture
def accounts(deployment, monkeypatch):
    monkeypatch.chdir(deployment.root)
    with postgres() as database, closing(TableDeployment(deployment, database)) as accounts:
        yield accounts


def test_the_table_folded_from_the_validated_topic_is_the_databases_after_kills_and_a_replay(
    accounts, deployment
):
    database, debezium, topics = accounts.database, accounts.debezium, accounts.topics
    database.sql(
        f"{TABLE} INSERT INTO accounts VALUES (0, 'a@example.com', 0); {accounts.workload.first_rows()}"
    )

    # The first snapshot is never recorded as done, so a second follows. Debezium would miss a delete between.
    debezium.start(NEVER)
    accounts.wait_for_debezium()
    accounts.restart_debezium(OFTEN)
    for name in FORMS:
        accounts.headrace("contract", "draft", name, "--topic", topics.raw(name), "--owner", "bank")
        accounts.enforce(name, "1.0.0", least=0)
    accounts.headrace("apply")
    accounts.restart_worker()
    debezium.wait_for(lambda: accounts.wait_for_debezium() or debezium.is_past_snapshot())

    # Both die as soon as the worker has begun on a backlog. What Debezium sends with NEVER, it sends again.
    for flush_interval_ms in NEVER, OFTEN:
        before = accounts.judged("avro")["received"]
        accounts.change(200)
        debezium.wait_for(topics.relay)
        accounts.wait_for_status("avro", lambda now, before=before: now["received"] > before)
        accounts.restart_worker()
        accounts.restart_debezium(flush_interval_ms)
        accounts.change(40)
        accounts.wait_for_debezium()

    table, refused = accounts.table(), {}
    for name in FORMS:
        status = accounts.judged(name)
        refused[name] = status["quarantine"]["open"]
        changes = (topics.changes(name, deployment.read(role, name)) for role in ("validated", "quarantine"))
        assert_the_refused_rows_are_stale(name, status, *changes)
        accounts.enforce(name, "1.1.0", least=-100)

    accounts.headrace("apply")
    accounts.restart_worker()
    for name in FORMS:
        accounts.headrace("quarantine", "replay", name, "--all")
    for name in FORMS:
        accounts.wait_for_status(name, lambda now, name=name: now["replayed"] == refused[name])
        accounts.headrace("quarantine", "discard", name, "--state", "superseded", "--reason", "Changed since")

    for name in FORMS:
        status = accounts.wait_for_status(
            name, lambda now: now["discarded"] and not now["quarantine"]["open"]
        )
        raw, validated, quarantined = (
            deployment.read(role, name) for role in ("raw", "validated", "quarantine")
        )
        assert topics.folded(name, validated) == table, name
        assert_unchanged_and_each_key_in_one_partition(name, raw, validated)
        changes = (topics.changes(name, records) for records in (raw, validated, quarantined))
        assert_each_change_once_and_in_order(name, *changes)
        assert_the_books_balance(name, status, raw, validated)


def assert_the_refused_rows_are_stale(name, status, validated, quarantined):
    assert all(one.row["balance"] >= 0 for one in validated if one.row), name
    newest = {one.id: one.lsn for one in validated}
    stale = {one.id for one in quarantined if one.lsn > newest.get(one.id, 0)}
    assert status["stale_rows"] == len(stale) > 0, name


def assert_unchanged_and_each_key_in_one_partition(name, raw, validated):
    assert {(one.key(), one.value()) for one in validated} <= {(one.key(), one.value()) for one in raw}, name
    assert len({(one.key(), one.partition()) for one in validated}) == len(
        {one.key() for one in validated}
    ), name


def assert_each_change_once_and_in_order(name, raw, validated, quarantined):
    sent, passed = (Counter(one[:3] for one in changes) for changes in (raw, validated))
    assert max(sent.values()) > 1, "Debezium repeated nothing"
    assert [change for change, count in passed.items() if count > 1] == [], name
    accounted = {one[:3] for one in validated + quarantined}
    assert {one for one in sent if one[1] != "r"} - accounted == set(), name
    # An update waits if it has a placeholder for a value that is in quarantine.
    assert [
        one for one in quarantined if one.row["balance"] >= 0 and one.row["notes"] != PLACEHOLDER
    ] == [], name
    positions = defaultdict(list)
    for one in validated:
        positions[one.id].append(one.lsn)
    assert {id: own for id, own in positions.items() if own != sorted(own)} == {}, name


def assert_the_books_balance(name, status, raw, validated):
    assert (status["received"], status["accepted"]) == (len(raw), len(validated)), name
    assert status["received"] == status["accepted"] + status["duplicates"] + status["discarded"], name
    assert (status["in_flight"], status["stale_rows"]) == (0, 0), name
