import json
import logging
import shutil
import signal

from msgspec.structs import replace

from headrace.catalog import pause
from headrace.core.clock import now_ms
from headrace.governance import events as e
from headrace.governance.audit_log import CONFIG, AuditLog
from headrace.governance.chain import link
from headrace.governance.state import signed
from headrace.kafka import headers as h
from headrace.kafka.cluster import Cluster
from headrace.ops.rollout import read_progress
from headrace.schemas.registry import Registry
from tests.events import SCHEMA, event, unframed, write_stream
from tests.governance.deployment import CONTRACT, GovernedDeployment, settled
from tests.governance.driver import LOW_IS_FREE, key
from tests.kafka_workspace import eventually

LIFE = {
    "account": "partitioned: true",
    "note": "quality: [{id: life, type: custom, engine: headrace, "
    "implementation: {transitions: {first: [new], moves: {new: [paid]}}}}]",
}
OVERRIDES = "customProperties: [{property: overrides, value: [{rule: minimum, by: [steward]}]}]"


def order(number, amount):
    return [event(f"{number}n", amount, account=str(number), note="new"), payment(number)]


def payment(number):
    return event(f"{number}p", 50, account=str(number), note="paid")


class Killed(BaseException):
    pass


class Dying(AuditLog):
    """An executor's log. The executor dies where `lives` says no, with what it has done so far unrecorded."""

    def __init__(self, deployment, lives):
        super().__init__(Cluster(deployment.env))
        self.lives = lives

    def submit(self, body, signer):
        if not isinstance(body, e.LeaseTaken | e.AcksConfirmed) and not self.lives(body):
            raise Killed
        return super().submit(body, signer)


def killed_at_each_step(governed, id):
    """Before each event, one executor dies. The next one gets past it."""
    reached = []

    def lives(body):
        step = (
            body.kind,
            getattr(body, "step", None),
            getattr(body, "status", None),
            getattr(body, "target", None),
        )
        reached.append(step)
        return reached.count(step) > 1

    while True:
        try:
            return governed.execute(id, Dying(governed.deployment, lives)), list(dict.fromkeys(reached))
        except Killed:
            continue


def test_a_rule_that_is_too_strict_fails_in_canary_and_only_its_own_losses_are_replayed(deployment):
    deployment.stream(**LIFE)
    deployment.send([event("bad", -1, account="x", note="new"), payment("x")], partition=0)
    with deployment.running():
        settled(deployment, 2)
        governed = GovernedDeployment(deployment)
        governed.edit("minimum: 0", "minimum: 10")
        id = governed.approved()
        with governed.traffic(lambda number: order(number, 5 if number % 3 else 50)) as sent:
            state, steps = killed_at_each_step(governed, id)
        status = settled(deployment, 2 + len(sent))
    rollout = governed.proposal(id).rollout
    assert (state, len(steps), [one.step for one in rollout.judgements]) == ("FAILED", 6, ["canary"])
    assert "it alone refused" in governed.proposal(id).closing.reason
    assert deployment.accepted_ids() == sorted(one["id"] for one in sent)
    quarantined = deployment.read("quarantine")
    marked = {
        one.partition() for one in quarantined if h.text_of(one.headers(), h.REFUSED_BY) == f"candidate:{id}"
    }
    assert marked == set(rollout.step.partitions["stream/events"])
    assert (status["quarantine"]["open"], status["replayed"]) == (2, len(quarantined) - 2)


def test_a_looser_rule_fails_unless_it_is_expected_and_then_recovers_what_the_old_one_rejected(
    deployment, headrace
):
    deployment.stream(**LIFE)
    governed, registry = GovernedDeployment(deployment), Registry(deployment.env.registry)
    wider = {**SCHEMA, "fields": [*SCHEMA["fields"], {"name": "tip", "type": "long", "default": 0}]}
    write_stream(deployment.root, schema=wider, **LIFE)
    governed.edit("minimum: 0", "minimum: -9")
    with deployment.running(name="a"), deployment.running(name="b"):
        with governed.traffic(lambda number: order(number, 1 if number % 3 else -1)) as sent:
            assert governed.execute(loose := governed.approved()) == "FAILED"
            assert "it alone accepted" in governed.proposal(loose).closing.reason
            assert min(one["amount"] for one in deployment.accepted()) > 0
            assert (
                deployment.status()["replayed"],
                registry.latest(f"{deployment.topic('raw')}-value").version,
            ) == (0, 1)
            state, steps = killed_at_each_step(governed, id := governed.approved(looser=60))
        settled(deployment, len(sent))
        assert (state, len(steps), registry.latest(f"{deployment.topic('raw')}-value").version) == (
            "SUCCEEDED",
            10,
            2,
        )
        quarantined, accepted = deployment.read("quarantine"), set(deployment.accepted_ids())
        lost = {
            unframed(m.value())["account"]
            for m in quarantined
            if h.text_of(m.headers(), h.REFUSED_BY) == f"running:{id}"
        }
        others = {unframed(message.value())["account"] for message in quarantined} - lost
        assert lost
        assert {f"{account}{step}" for account in lost for step in "np"} <= accepted
        assert others
        assert accepted.isdisjoint(f"{account}{step}" for account in others for step in "np")

        assert "say why" in headrace("change", "rollback", id, by="cat", status=1)
        undone = headrace("change", "rollback", id, "--reason", "refunds", "--json", by="cat")
        assert undone["id"] in headrace("change", "rollback", id, "--reason", "again", by="cat")
        deployment.send([*order("late", -1), deployment.accepted()[0]], partition=0)
        assert settled(deployment, len(sent) + 3)["duplicates"] == 1
    spans = {
        one["partition"]: range(one["start"], one["stop"])
        for one in undone["rollout"]["accepted"]["stream/events"]
    }
    negative = [one for one in deployment.read("validated") if unframed(one.value())["amount"] < 0]
    assert len(negative) >= len(lost)
    assert all(one.offset() in spans[one.partition()] for one in negative)
    events = [
        one for one in headrace("audit", "log", "--json")["events"] if one["action"] == "rollout.confirm"
    ]
    assert {ack["worker"] for one in events for ack in one["details"]["acks"]} == {"a", "b"}
    headrace("audit", "verify")


def test_a_stalled_worker_fails_the_rollout(deployment):
    deployment.stream()
    governed = GovernedDeployment(deployment, "stall: 2s")
    governed.edit("minimum: 0", "minimum: -1")
    id, worker = governed.approved(), deployment.spawn("-m", "headrace", "run", "--only", "gate")
    deployment.send(map(event, range(8)))
    settled(deployment, 8)
    worker.send_signal(signal.SIGSTOP)
    assert governed.execute(id) == "FAILED"
    assert "stalled" in governed.proposal(id).closing.reason
    worker.send_signal(signal.SIGCONT)
    deployment.send([event("after", -1)])
    assert settled(deployment, 9)["quarantined"] == 1


def test_little_traffic_waits_for_a_person_and_jobs_come_and_go_in_a_running_worker(deployment, headrace):
    deployment.stream()
    governed = GovernedDeployment(deployment, "patience: 1s, stall: 4s")
    governed.edit("minimum: 0", "minimum: 0, maximum: 99")
    write_stream(deployment.root, "more")
    id = governed.approved()
    assert "no worker runs events" in headrace("change", "execute", id, by="cat", status=1)
    with deployment.running():
        for _ in "canary", "all":
            waiting = headrace("change", "execute", id, "--json", by="cat", status=1)
            assert (waiting["state"], deployment.catalog.find("more")) == ("EXECUTING", None)
            assert f"change decide {id} proceed" in waiting["waiting"]
            headrace("change", "decide", id, "proceed", "--reason", "night", by="bob")
        assert '"proceed": true' in headrace("audit", "log")
        assert "is SUCCEEDED" in headrace("change", "execute", id, by="bob")  # A lease that waits is let go.
        assert "is SUCCEEDED" in headrace("change", "execute", id, by="cat")
        deployment.send([event(1)], "more")
        eventually(lambda: deployment.status("more")["accepted"])

        write_stream(deployment.root, note="tags: [pii]", pipeline="masked: {keyVariable: NOT_SET_ANYWHERE}")
        assert "NOT_SET_ANYWHERE" in headrace("change", "execute", governed.approved(), by="cat", status=1)
        deployment.send([event(1), event(2, 100)])
        assert settled(deployment, 2)["quarantined"] == 1

        headrace("change", "rollback", id, "--reason", "not needed", by="cat")
        assert not deployment.cluster.members(deployment.catalog.get("more").group)
        assert list(headrace("status", "--json")["streams"]) == ["events"]


def test_write_access_to_kafka_does_not_change_what_a_worker_runs(deployment, headrace, caplog):
    deployment.stream(more=OVERRIDES)
    governed, manifest, sent = (
        GovernedDeployment(deployment, rules=LOW_IS_FREE),
        deployment.catalog.get("events"),
        [],
    )
    log, theirs = governed.log, deployment.create_topic("theirs", 4)
    loose = {CONTRACT: (deployment.root / CONTRACT).read_text().replace("minimum: 0", "minimum: -99")}
    for folder in "pipelines", "contracts", "schemas", "ops":
        shutil.rmtree(deployment.root / folder)

    def still_strict():
        sent.extend(records := [event(len(sent)), event(len(sent) + 1, -1)])
        deployment.send(records)
        return settled(deployment, len(sent))["accepted"] == len(sent) // 2

    with deployment.running(), caplog.at_level(logging.ERROR):
        assert still_strict()
        terms = {
            "base": {"stream/events": 1},
            "risks": {"stream/events": "low"},
            "expires": now_ms() + 99_000,
        }
        forged = signed(log.read(), e.StreamPaused(stream="events", reason="x"), key("stranger"), now_ms())
        with deployment.producer() as producer:
            producer.produce(
                log.topic, link(log.read().head, forged._replace(key=key("ann").key)), partition=0
            )
        output = replace(manifest.editions[1], validated=theirs, schema_id=999)
        topics = replace(manifest.topics, validated=theirs)
        deployment.catalog.compare_and_set(
            manifest, replace(manifest, topics=topics, editions={1: output}, schema_id=999)
        )
        lie = log.submit(e.ChangeProposed(changes=loose, **terms), key("dev"))
        assert "is a high one" in headrace("change", "execute", lie, by="dev", status=1)
        lease = {"proposal": lie, "lease": log.submit(e.LeaseTaken(proposal=lie), key("dev"))}
        for step in "canary", "all":
            log.submit(e.StepBegun(step=step, **lease), key("dev"))
            log.submit(
                e.StepEvaluated(
                    step=step, verdict="passed", evidence={"stream/events": e.CanaryEvidence(999)}, **lease
                ),
                key("dev"),
            )
        log.submit(e.RolloutConcluded(verified=True, **lease), key("dev"))
        eventually(
            lambda: (
                {slot.stage for slot in read_progress(deployment.catalog, "events")} == {f"{lie}/concluded"}
            )
        )
        sent.extend(records := [event("json"), event("negative", -1)])
        deployment.send(
            [json.dumps(one).encode() for one in records], headers=[(h.CONTENT_TYPE, b"application/json")]
        )
        assert settled(deployment, len(sent))["accepted"] == 2
        deployment.catalog.compare_and_set(deployment.catalog.get("events"), manifest)
        assert {int.from_bytes(one.value()[1:5]) for one in deployment.read("validated")} == {
            manifest.schema_id
        }
        assert (len(deployment.accepted()), deployment.read_topic(theirs)) == (2, [])

        deployment.delete_topic(log.topic)
        deployment.cluster.ensure([(log.topic, 1, CONFIG)])
        eventually(lambda: "cut or rewritten" in caplog.text)
        assert still_strict()
    assert "cut or rewritten" in headrace("run", "--drain", status=1)


def test_exceptions_need_a_key_and_the_gate_follows_them(deployment, headrace):
    deployment.stream(more=OVERRIDES)
    governed, why = GovernedDeployment(deployment), ("--reason", "incident")
    governed.edit("minimum: 0", "minimum: -99")
    id = headrace("override", "events", "minimum", *why, "--evidence", "INC-1", "--json", by="ann")["id"]
    deployment.send([event(1, -1)])
    assert headrace("run", "--drain", "--json")["streams"]["events"]["overridden"] == 1
    assert h.text_of(deployment.read("validated")[0].headers(), h.OVERRIDDEN) == "minimum"
    headrace("override", "events", "--lift", id, by="dev")

    assert "--key" in headrace("seek", "events", "earliest", status=2)
    assert "right `steer`" in headrace("seek", "events", "earliest", by="dev", status=1)
    assert headrace("seek", "events", "earliest", *why, "--json", by="bob")["by"] == "bob"
    last = headrace("audit", "log", "--stream", "events", "--json")["events"][-1]
    assert (last["action"], last["by"], last["signed"]) == ("seek", "bob", True)

    headrace("pause", "events", *why, by="dev")
    pause.resume_stream(deployment.catalog, "events", "with no key")
    assert "being paused by dev" in headrace("run", "--drain", status=1)
    headrace("resume", "events", *why, by="dev")
    assert headrace("run", "--drain", "--json")["streams"]["events"]["quarantined"] == 1
