import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from click.testing import CliRunner

from headrace.cli.main import main
from headrace.client.audit import Audit
from headrace.client.audit_log import CONFIG, AuditLog
from headrace.client.brake import read_brake
from headrace.clock import now_ms
from headrace.cluster import Cluster
from headrace.errors import Refused
from headrace.governance import events as e
from headrace.governance.requests import signed
from headrace.ops.change import deciding
from headrace.ops.change.founding import init
from headrace.ops.change.proposing import propose
from tests.council import LOW_IS_FREE, key, policy
from tests.events import event, write_stream

OVERRIDES = "customProperties: [{property: overrides, value: [{rule: minimum, by: [steward]}]}]"


@pytest.fixture
def headrace(site, monkeypatch):
    monkeypatch.chdir(site.root)

    def invoke(*arguments, by=None, status=0):
        options = ["--env", "test", *(["--key", str(key(by).file)] if by else [])]
        result = CliRunner().invoke(main, [*arguments, *options], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return invoke


def write_policy(site, text):
    (site.root / "ops").mkdir(exist_ok=True)
    (site.root / "ops/policy.yaml").write_text(text)


def tighten(site, least):
    contract = site.root / "contracts/events.odcs.yaml"
    contract.write_text(contract.read_text().replace("minimum: ", f"minimum: {least}"))


def test_a_governed_environment_changes_only_by_signed_events_and_its_log_is_held_to_account(site, headrace):
    site.stream(more=OVERRIDES)
    Audit(site.cluster).record("quarantine.replay", "events", records=1)
    assert "is not governed" in headrace("change", "list", status=2)
    assert "ops/policy.yaml" in headrace("change", "init", by="ann", status=2)
    write_policy(site, policy(LOW_IS_FREE))
    assert "belongs to no one" in headrace("change", "init", by="stranger", status=1)
    pin = headrace("change", "init", "--json", by="ann")["pin"]
    assert pin in headrace("change", "init", by="ann", status=1)
    with (site.root / "headrace.toml").open("a") as toml:
        toml.write(f'pin = "{pin}"\n')
    assert "up to date" in headrace("apply")
    assert "nothing to propose" in headrace("change", "propose", by="ann", status=1)

    site.send([event(1, 5), event(2, 50)])
    tighten(site, 1)
    assert "change propose" in headrace("apply", status=1)
    made = headrace("change", "propose", "--stricter", "5", "--json", by="ann")
    id = made["id"]
    assert (made["state"], made["resources"]) == ("PENDING_APPROVAL", {"stream/events": "high"})
    assert (made["impact"]["events"]["sampled"], made["impact"]["events"]["more"]) == (2, 1)
    assert any("minimum on amount is stricter" in finding for finding in made["findings"])
    assert id in headrace("change", "propose", "--stricter", "5", by="ann")
    assert "minimum: 10" in headrace("change", "show", id[-8:])
    assert "is the author" in headrace("change", "approve", id, by="ann", status=1)
    assert "not the one given" in headrace("change", "approve", id, "--digest", pin, by="bob", status=1)
    assert "is APPROVED" in headrace("change", "approve", id, by="bob")
    assert "awaits no review" in headrace("change", "review", id, "--reason", "x", by="cat", status=1)
    assert "not being executed" in headrace("change", "decide", id, "stop", by="cat", status=1)
    tighten(site, 2)
    edited = headrace("change", "propose", "--json", by="ann")
    assert (edited["approvals"], edited["digest"] == made["digest"]) == ([], False)
    headrace("change", "reject", edited["id"], by="cat")
    headrace("change", "revoke", id, by="ann")
    assert headrace("change", "list").count("REVOKED") == 2

    write_stream(site.root, more=OVERRIDES, pipeline="partitions: 9")
    assert "the first apply fixed" in headrace("change", "propose", by="ann", status=2)
    write_stream(site.root, more=OVERRIDES)
    write_stream(site.root, "more")
    assert headrace("change", "propose", "--json", by="dev")["state"] == "APPROVED"

    why = "--reason", "incident"
    assert "--key" in headrace("pause", "events", *why, status=2)
    headrace("pause", "events", *why, by="dev")
    assert read_brake(site.catalog, "events").by == "dev"
    headrace("resume", "events", *why, by="dev")
    assert read_brake(site.catalog, "events") is None
    why += "--evidence", "INC-1"
    assert "did you mean minimum" in headrace("override", "events", "minimun", *why, by="ann", status=2)
    assert "does not let" in headrace("override", "events", "minimum", *why, by="dev", status=1)
    override = headrace("override", "events", "minimum", *why, "--json", by="ann")["id"]
    assert override in headrace("override", "events")
    assert "No rule" in headrace("override", "events", "--lift", override, by="dev")

    events = headrace("audit", "log", "--proposal", id, "--json")["events"]
    told = [(one["action"], one["by"], one["digest"]) for one in events]
    assert told[1] == ("change.approve", "bob", made["digest"])
    assert "verified" in headrace("audit", "verify")
    topic = Audit(site.cluster).topic
    with site.producer() as producer:
        producer.produce(topic, b"junk \x1b[2J", partition=0)
    Audit(site.cluster).record("ack", "events")
    assert "not written by Headrace" in headrace("audit", "verify", status=1)
    assert "PASSED OVER" in headrace("audit", "log")
    last = headrace("audit", "log", "--json")["events"][-1]
    (site.root / "head").write_text(headrace("audit", "head"))
    headrace("audit", "verify", "--head", "head", "--since", str(last["offset"]))

    site.delete_topic(topic)
    site.cluster.ensure([(topic, 1, CONFIG)])
    assert "cut or rewritten" in headrace("apply", status=1)
    shutil.rmtree(site.root / ".headrace/audit")
    assert "pins test" in headrace("apply", status=2)
    assert "cut short" in headrace("audit", "verify", "--head", "head", status=1)


def test_writers_that_race_each_land_once_and_state_is_checked_under_the_lock(site):
    write_stream(site.root)
    write_policy(site, policy("rules: [{role: steward, approvals: 3}]"))
    init(site.workspace, log := AuditLog(site.cluster), key("ann"))

    def apart():
        return AuditLog(Cluster(replace(site.env, cache=None)))

    def lease(request):
        try:
            return apart().append(request)
        except Refused as error:
            return str(error)

    tighten(site, 1)
    id = propose(site.workspace, log, key("dev"))
    with ThreadPoolExecutor(4) as pool:
        noted = pool.submit(Audit(site.cluster).record, "reveal", "events")
        list(pool.map(lambda who: deciding.approve(apart(), id, key(who)), ["ann", "bob", "cat"]))
        noted.result()
        assert log.book().proposals[id].state == "APPROVED"
        requests = [signed(log.book(), e.Leased(proposal=id), key(who), now_ms()) for who in ("ann", "bob")]
        answers = list(pool.map(lease, requests * 2))
    assert answers[:2] == answers[2:]
    assert sum("is executing" in answer for answer in answers) == 2
    assert [(one.fault, one.repeat) for one in log.readings()] == [(None, False)] * 7
