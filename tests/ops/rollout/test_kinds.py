"""A rollout of each kind of change, under a worker that is never restarted."""

import json

from headrace.catalog.health import read_health
from headrace.governance.acks import AckReader
from headrace.governance.audit_log import AuditLog
from headrace.governance.events import LeaseTaken
from headrace.kafka import headers as h
from headrace.ops.status import join_status
from headrace.schemas.registry import Registry
from tests.connectors.deployed import events, pages, write_connector
from tests.connectors.loopback import Answer, Loopback
from tests.events import avro, event, unframed, write_stream
from tests.governance.deployment import GovernedDeployment, settled
from tests.governance.driver import ONE, STEWARDS, key, policy
from tests.kafka_workspace import eventually
from tests.migrating import NEW, OLD, PREVIOUS, SOURCES, order, write_orders
from tests.pipelines.join.driver import PIPELINE, PLACED, spot, write_join

JSON = [(h.CONTENT_TYPE, b"application/json")]


def test_a_new_major_version_comes_beside_the_old_one_and_its_early_records_are_replayed(
    deployment, headrace
):
    rest = "eventTime: event_time\ngeohash: {lat: lat, lon: lon}\n"
    write_orders(deployment.root, SOURCES[1] + rest)
    (deployment.root / "pipelines/near.yaml").write_text(
        "join: {left: orders, right: orders, radius: 1km, within: 1m}\npartitions: 1"
    )
    governed = GovernedDeployment(deployment)
    write_orders(deployment.root, SOURCES[2] + rest + PREVIOUS)
    id, early = governed.approved(), [order(f"early{number}", net_amount=100) for number in range(4)]

    def send(records):
        deployment.send([json.dumps(one).encode() for one in records], "orders", headers=JSON)

    def totals(number):
        return [json.dumps(order(number, total_amount=119)).encode()]

    def orders_in(major, schema):
        topic = deployment.catalog.get("orders").editions[major].validated
        return [unframed(one.value(), schema)["order_id"] for one in deployment.read_topic(topic)]

    class Watched(AuditLog):
        """New producers start as soon as the version is applied, which is before workers switch."""

        def submit(self, body, signer):
            if body.kind == "rollout.conclude":
                send(early)
                eventually(lambda: deployment.status("orders")["quarantined"] == len(early))
            return super().submit(body, signer)

    with deployment.running():
        with governed.traffic(totals, "orders", headers=JSON) as sent:
            assert governed.execute(id, Watched(deployment.cluster)) == "SUCCEEDED"
        send([order("old", total_amount=119), order("new", net_amount=100)])
        status = settled(deployment, total := len(sent) + len(early) + 2, "orders")
        olds, news = orders_in(1, OLD), orders_in(2, NEW)
        assert (status["quarantine"]["open"], len(olds), len(set(olds))) == (0, total, total)
        assert {"old", "new", *(one["order_id"] for one in early)} <= set(news)
        began = deployment.catalog.get("orders").began
        since = [one for one in deployment.read("raw", "orders") if one.timestamp()[1] >= began]
        assert {json.loads(one.value())["order_id"] for one in since} <= set(news)
        eventually(lambda: join_status(deployment.catalog, "near")["received"] >= total)

        headrace("change", "rollback", id, "--reason", "too soon", by="cat")
        send([order("after", total_amount=119), order("refused", net_amount=100)])
        assert settled(deployment, total + 2, "orders")["quarantine"]["open"] == 1
        assert (set(orders_in(1, OLD)) - set(olds), len(orders_in(2, NEW))) == ({"after"}, len(news))


def test_a_join_is_added_and_follows_the_schema_of_a_side(deployment, headrace):
    write_join(deployment.root, partitions=1)
    near = (file := deployment.root / "pipelines/near.yaml").read_text()
    file.unlink()
    governed = GovernedDeployment(deployment, "minRecords: 20, stall: 8s")
    file.write_text(near)
    wider = {**PLACED, "fields": [*PLACED["fields"], {"name": "tip", "type": "long", "default": 0}]}

    def meet(id, matches):
        for name in "orders", "drivers":
            deployment.send([json.dumps(spot(id, lat=float(matches))).encode()], name, headers=JSON)
        eventually(lambda: join_status(deployment.catalog, "near")["matches"] == matches)

    with deployment.running():
        assert governed.execute(governed.approved()) == "SUCCEEDED"
        meet("a", 1)
        write_stream(deployment.root, "orders", PIPELINE, schema=wider)
        governed.edit("grace: 10m", "grace: 20m", "pipelines/near.yaml")
        schema_id = deployment.catalog.get("orders").schema_id
        with governed.traffic(lambda number: [avro(spot(number), schema_id, PLACED)], "orders"):
            assert governed.execute(governed.approved()) == "SUCCEEDED"
        meet("b", 2)
    manifest = deployment.catalog.get_join("near")
    ids = [int.from_bytes(one.value()[1:5]) for one in deployment.read_topic(manifest.topics.matches)]
    assert ["tip" in Registry(deployment.env.registry).schema(id).text for id in ids] == [False, True]


def test_a_connector_must_be_heard_from_and_get_its_first_page(deployment, headrace):
    table = events(5)

    def answer(asked):
        return pages(table)(asked) if asked.target.startswith("/rows") else Answer(b"no ada@planted", 404)

    deployment.stream()
    governed, server = GovernedDeployment(deployment, "stall: 4s"), Loopback(answer)
    try:
        write_connector(deployment.root, server, "id: id\ninterval: 1s")
        id = governed.approved()
        assert "no worker has said" in headrace("change", "execute", id, by="cat", status=1)
        with deployment.running():
            eventually(AckReader(deployment.cluster, id).latest)
            assert governed.execute(id) == "SUCCEEDED"
            eventually(lambda: deployment.status()["accepted"] == 5)
            governed.edit("/rows", "/typo", "connectors/api.yaml")
            assert "first page failed" in headrace(
                "change", "execute", governed.approved(), by="cat", status=1
            )
            table.append(event("later"))
            eventually(lambda: deployment.status()["accepted"] == 6)
    finally:
        server.stop()
    assert all(b"planted" not in one.value() for one in deployment.read_topic(governed.log.topic))


def test_a_new_limit_and_a_new_objective_hold_only_once_their_rollout_has_succeeded(deployment):
    promise = "slaProperties: [{{property: {}, value: 50, unit: percent}}]".format
    deployment.stream(more=promise("completeness"))
    governed, limit = GovernedDeployment(deployment), "rateLimits: [{per: account, limit: 5, window: 1d}]"
    write_stream(deployment.root, pipeline=limit, more=promise("errorRate"))

    def objectives():
        results = read_health(deployment.cluster, "events").results
        return [one.rule for one in results if one.kind not in ("unreadExpiry", "idReuse")]

    with deployment.running(only=["gate", "monitor"]):
        with governed.traffic(lambda number: [event(number, account="busy")]) as sent:
            assert governed.execute(id := governed.approved()) == "FAILED"
        status = settled(deployment, len(sent))
        assert "it alone refused" in governed.proposal(id).closing.reason
        assert (status["quarantine"]["open"], status["replayed"]) == (
            0,
            status["rules"]["rate_limit"]["quarantined"],
        )
        assert deployment.accepted_ids() == sorted(one["id"] for one in sent)
        assert eventually(objectives) == ["completeness"]

        with governed.traffic(lambda number: [event(number, account=str(number))]) as more:
            assert governed.execute(governed.approved()) == "SUCCEEDED"
        deployment.send([event(f"x{number}", account="new") for number in range(8)])
        assert settled(deployment, len(sent) + len(more) + 8)["quarantine"]["open"] == 3
        eventually(lambda: objectives() == ["errorRate"])


def test_a_new_policy_takes_the_old_ones_approval_and_holds_from_then_on(deployment, headrace):
    deployment.stream()
    governed = GovernedDeployment(deployment)
    governed.edit("minimum: 0", "minimum: 1")
    earlier = governed.approved()
    governed.edit("minimum: 1", "minimum: 0")
    people = {name: role for name, role in STEWARDS.items() if name not in ("bob", "cat")} | {
        "eve": "steward"
    }
    (deployment.root / "ops/policy.yaml").write_text(policy(ONE, people))
    id = headrace("change", "propose", "--json", by="ann")["id"]
    assert "belongs to no one" in headrace("change", "approve", id, by="eve", status=1)
    headrace("change", "approve", id, by="bob")
    assert "is SUCCEEDED" in headrace("change", "execute", id, by="cat")
    assert "still needs approval" in headrace("change", "execute", earlier, by="ann", status=1)
    assert "belongs to no one" in headrace("change", "approve", earlier, by="bob", status=1)
    assert "is APPROVED" in headrace("change", "approve", earlier, by="eve")
    assert "by a new proposal" in headrace("change", "rollback", id, "--reason", "x", by="eve", status=1)
    headrace("audit", "verify")


def test_the_command_is_killed_at_each_stage_and_the_next_one_resumes(deployment, headrace):
    deployment.stream()
    governed, command = GovernedDeployment(deployment), ("-m", "headrace", "change", "execute")
    governed.edit("minimum: 0", "minimum: -9")
    id = governed.approved(looser=60)

    def kill_once(reached):
        executor = deployment.spawn(*command, id, "--key", key("cat").file)
        eventually(lambda: (rollout := governed.proposal(id).rollout) and reached(rollout))
        executor.kill()
        assert executor.wait() == -9

    with deployment.running():
        with governed.traffic(lambda number: [event(number, 1 if number % 3 else -1)]) as sent:
            kill_once(lambda rollout: rollout.step)
            assert "is executing" in headrace("change", "execute", id, by="bob", status=1)
            kill_once(lambda rollout: "apply" in rollout.targets)
            kill_once(lambda rollout: "replay/events" in rollout.targets)
            assert "is SUCCEEDED" in headrace("change", "execute", id, by="cat")
        status = settled(deployment, len(sent))
    quarantined = deployment.read("quarantine")
    lost = [unframed(one.value())["id"] for one in quarantined if h.text_of(one.headers(), h.REFUSED_BY)]
    before = {unframed(one.value())["id"] for one in quarantined} - set(lost)
    assert (status["replayed"], status["duplicates"]) == (len(lost), 0)
    assert lost
    assert deployment.accepted_ids() == sorted({one["id"] for one in sent} - before)
    headrace("audit", "verify")


def test_whoever_stops_a_rollout_under_anothers_lease_is_told_so_and_is_the_one_on_record(
    deployment, headrace
):
    deployment.stream()
    governed, why = GovernedDeployment(deployment), ("--reason", "second thoughts")
    governed.edit("minimum: 0", "minimum: 1")
    governed.log.submit(LeaseTaken(proposal=(id := governed.approved())), key("cat"))
    assert "is stopped" in headrace("change", "rollback", id, *why, by="bob", status=1)
    for _ in range(2):
        assert "second thoughts (bob)" in headrace("change", "rollback", id, "--reason", "x", by="cat")
    assert '"proceed": false' in headrace("audit", "log")
