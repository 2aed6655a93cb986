import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from headrace.catalog.pause import read_pause
from headrace.connectors.runtime.cursor_store import CursorStore
from headrace.core.clock import now_ms
from headrace.core.errors import Refused
from headrace.governance import actions
from headrace.governance import events as e
from headrace.governance.actions import init, propose
from headrace.governance.approved import running_workspace
from headrace.governance.audit_log import CONFIG, AuditLog, AuditNotes
from headrace.governance.state import signed
from headrace.kafka.cluster import Cluster
from headrace.ops.risk import assess_risk
from headrace.ops.rollout import BACKEND
from headrace.ops.status import join_status
from tests.connectors.deployed import write_file
from tests.events import avro, event, write_stream
from tests.governance.deployment import CONTRACT, GovernedDeployment, cli
from tests.governance.driver import LOW_IS_FREE, key, policy
from tests.pipelines.join.driver import PIPELINE, PLACED, spot, write_join

KEPT = "slaProperties: [{property: retention, value: 3, unit: d}]"
OVERRIDES = "customProperties: [{property: overrides, value: [{rule: minimum, by: [steward]}]}]"


@pytest.fixture
def headrace(deployment, monkeypatch):
    return cli(deployment, monkeypatch)


def write_policy(deployment, text):
    (deployment.root / "ops").mkdir(exist_ok=True)
    (deployment.root / "ops/policy.yaml").write_text(text)


def tighten(deployment, least):
    contract = deployment.root / "contracts/events.odcs.yaml"
    contract.write_text(contract.read_text().replace("minimum: ", f"minimum: {least}"))


def test_a_governed_environment_changes_only_by_signed_events_and_its_log_is_verified(deployment, headrace):
    deployment.stream(more=OVERRIDES)
    AuditNotes(deployment.cluster).record("quarantine.replay", "events", records=1)
    assert "is not governed" in headrace("change", "list", status=2)
    assert "ops/policy.yaml" in headrace("change", "init", by="ann", status=2)
    write_policy(deployment, policy(LOW_IS_FREE))
    assert "belongs to no one" in headrace("change", "init", by="stranger", status=1)
    pin = headrace("change", "init", "--json", by="ann")["pin"]
    assert pin in headrace("change", "init", by="ann", status=1)
    with (deployment.root / "headrace.toml").open("a") as toml:
        toml.write(f'pin = "{pin}"\n')
    assert "up to date" in headrace("apply")
    assert "nothing to propose" in headrace("change", "propose", by="ann", status=1)

    deployment.send([event(1, 5), event(2, 50)])
    tighten(deployment, 1)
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
    tighten(deployment, 2)
    edited = headrace("change", "propose", "--json", by="ann")
    assert (edited["approvals"], edited["digest"] == made["digest"]) == ([], False)
    headrace("change", "reject", edited["id"], by="cat")
    headrace("change", "revoke", id, by="ann")
    assert headrace("change", "list").count("REVOKED") == 2

    write_stream(deployment.root, more=OVERRIDES, pipeline="partitions: 9")
    assert "the first apply fixed" in headrace("change", "propose", by="ann", status=2)
    write_stream(deployment.root, more=OVERRIDES)
    write_stream(deployment.root, "more")
    assert headrace("change", "propose", "--json", by="dev")["state"] == "APPROVED"

    why = "--reason", "incident"
    assert "--key" in headrace("pause", "events", *why, status=2)
    headrace("pause", "events", *why, by="dev")
    assert read_pause(deployment.catalog, "events").by == "dev"
    headrace("resume", "events", *why, by="dev")
    assert read_pause(deployment.catalog, "events") is None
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
    topic = AuditLog(deployment.cluster).topic
    with deployment.producer() as producer:
        producer.produce(topic, b"junk \x1b[2J", partition=0)
    AuditNotes(deployment.cluster).record("ack", "events")
    assert "not written by Headrace" in headrace("audit", "verify", status=1)
    assert "PASSED OVER" in headrace("audit", "log")
    last = headrace("audit", "log", "--json")["events"][-1]
    (deployment.root / "head").write_text(headrace("audit", "head"))
    headrace("audit", "verify", "--head", "head", "--since", str(last["offset"]))

    deployment.delete_topic(topic)
    deployment.cluster.ensure([(topic, 1, CONFIG)])
    assert "cut or rewritten" in headrace("apply", status=1)
    shutil.rmtree(deployment.root / ".headrace/audit")
    assert "pins test" in headrace("apply", status=2)
    assert "cut short" in headrace("audit", "verify", "--head", "head", status=1)


def test_writers_that_race_each_land_once_and_state_is_checked_under_the_lock(deployment):
    write_stream(deployment.root)
    write_policy(deployment, policy("rules: [{role: steward, approvals: 3}]"))
    init(deployment.workspace, log := AuditLog(deployment.cluster), key("ann"), backend=BACKEND)

    def apart():
        return AuditLog(Cluster(replace(deployment.env, cache=None)))

    def lease(request):
        try:
            return apart().append(request)
        except Refused as error:
            return str(error)

    tighten(deployment, 1)
    id = propose(deployment.workspace, log, key("dev"), backend=BACKEND)
    with ThreadPoolExecutor(4) as pool:
        noted = pool.submit(AuditNotes(deployment.cluster).record, "reveal", "events")
        list(
            pool.map(
                lambda who: actions.approve(apart(), id, key(who), assess=assess_risk), ["ann", "bob", "cat"]
            )
        )
        noted.result()
        assert log.read().proposals[id].state == "APPROVED"
        requests = [
            signed(log.read(), e.LeaseTaken(proposal=id), key(who), now_ms()) for who in ("ann", "bob")
        ]
        answers = list(pool.map(lease, requests * 2))
    assert answers[:2] == answers[2:]
    assert sum("is executing" in answer for answer in answers) == 2
    assert [(one.fault, one.repeat) for one in log.refold()] == [(None, False)] * 7


def test_a_harmless_proposal_does_not_slip_in_a_change_that_no_one_approved(deployment, headrace):
    deployment.stream()
    governed, file = GovernedDeployment(deployment, rules=LOW_IS_FREE), deployment.root / CONTRACT
    log, terms = governed.log, {"base": {"stream/events": 1}, "risks": {"stream/events": "low"}}
    governed.edit("minimum: 0", "minimum: -99")
    lie = e.ChangeProposed(changes={CONTRACT: file.read_text()}, expires=now_ms() + 99_000, **terms)
    id = log.submit(lie, key("dev"))
    lease = {"proposal": id, "lease": log.submit(e.LeaseTaken(proposal=id), key("dev"))}
    evidence = {"stream/events": e.CanaryEvidence(999)}
    for step in "canary", "all":
        log.submit(e.StepBegun(step=step, **lease), key("dev"))
        log.submit(e.StepEvaluated(step=step, verdict="passed", evidence=evidence, **lease), key("dev"))
    log.submit(e.RolloutConcluded(verified=True, **lease), key("dev"))
    log.submit(e.RolloutFinished(**lease), key("dev"))
    deployment.delete_topic(deployment.topic("open"))
    assert "in doubt" in headrace("apply", status=1)
    assert (
        "minimum: 0"
        in (running_workspace(log, deployment.workspace, assess_risk).root / CONTRACT).read_text()
    )

    governed.edit("amount < 1000000", "amount < 2000000")
    shown = headrace("change", "propose", "--json", by="dev")
    assert (shown["carries"], sum("minimum" in line for line in shown["diff"])) == ([id], 2)
    assert f"rests on {id}" in headrace("change", "approve", shown["id"], by="bob", status=1)
    headrace("change", "approve", shown["id"], "--digest", shown["digest"], by="bob")


def test_apply_makes_deleted_topics_again_from_the_approved_files_and_nothing_else(deployment, headrace):
    write_join(deployment.root)
    write_stream(deployment.root, "orders", PIPELINE, schema=PLACED, more=KEPT)
    write_file(deployment.root, "api", "stream: orders\nurl: http://127.0.0.1:1/rows\nitems: rows")
    governed, parts = GovernedDeployment(deployment), ["gate", "joins"]
    topics, cursor = (
        deployment.catalog.get("orders").topics,
        CursorStore(deployment.cluster, "api").partition.topic,
    )
    lost = [topics.raw, topics.validated, deployment.catalog.get_join("near").topics.matches, cursor]
    for topic in lost:
        deployment.delete_topic(topic)
    deployment.cluster.configure(topics.quarantine, {"max.message.bytes": "500000"})
    governed.edit("minimum: 0", "minimum: 5", "contracts/orders.odcs.yaml")
    assert "apply --approved" in headrace("apply", status=1)
    assert not deployment.cluster.topics(lost)

    said = headrace("apply", "--approved")
    assert all(f"create topic {topic}" in said for topic in lost)
    assert deployment.cluster.config(topics.raw)["retention.ms"] == str(3 * 86_400_000)
    assert deployment.cluster.config(topics.quarantine)["max.message.bytes"] == "500000"
    assert "raise max.message.bytes" in headrace("apply", "--approved", status=1)
    assert [one.stream for one in AuditNotes(deployment.cluster).events() if one.action == "apply"] == [
        "orders",
        "near",
    ]
    for name in "orders", "drivers":
        deployment.send([avro(spot(1), deployment.catalog.get(name).schema_id, PLACED)], name)
    deployment.drain(only=parts)
    assert join_status(deployment.catalog, "near")["matches"] == 1
