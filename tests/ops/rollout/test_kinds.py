"""A rollout of each kind of change, under a worker that is never restarted."""

import json

from headrace.client import headers as h
from headrace.client.audit_log import AuditLog
from headrace.client.health import read_health
from headrace.governance.events import Leased
from headrace.ops.approved.acks import AckReader
from headrace.ops.joins import join_status
from headrace.schemas.registry import Registry
from tests.connectors.feeds import events, pages, write_connector
from tests.connectors.loopback import Answer, Loopback
from tests.council import ONE, STEWARDS, key, policy
from tests.events import avro, event, unframed, write_stream
from tests.governed import Governed, settled
from tests.migrating import NEW, OLD, PREVIOUS, SOURCES, order, write_orders
from tests.pipelines.join.table import PIPELINE, PLACED, spot, write_join
from tests.site import eventually

JSON = [(h.CONTENT_TYPE, b"application/json")]


def test_a_new_major_version_comes_beside_the_old_one_and_its_early_records_are_replayed(site, headrace):
    rest = "eventTime: event_time\ngeohash: {lat: lat, lon: lon}\n"
    write_orders(site.root, SOURCES[1] + rest)
    (site.root / "pipelines/near.yaml").write_text(
        "join: {left: orders, right: orders, radius: 1km, within: 1m}\npartitions: 1"
    )
    governed = Governed(site)
    write_orders(site.root, SOURCES[2] + rest + PREVIOUS)
    id, early = governed.approved(), [order(f"early{number}", net_amount=100) for number in range(4)]

    def send(records):
        site.send([json.dumps(one).encode() for one in records], "orders", headers=JSON)

    def totals(number):
        return [json.dumps(order(number, total_amount=119)).encode()]

    def orders_in(major, schema):
        topic = site.catalog.get("orders").editions[major].validated
        return [unframed(one.value(), schema)["order_id"] for one in site.read_topic(topic)]

    class Watched(AuditLog):
        """New producers start as soon as the version is applied, which is before workers switch."""

        def submit(self, body, signer):
            if body.kind == "rollout.conclude":
                send(early)
                eventually(lambda: site.status("orders")["quarantined"] == len(early))
            return super().submit(body, signer)

    with site.running():
        with governed.traffic(totals, "orders", headers=JSON) as sent:
            assert governed.execute(id, Watched(site.cluster)) == "SUCCEEDED"
        send([order("old", total_amount=119), order("new", net_amount=100)])
        books = settled(site, total := len(sent) + len(early) + 2, "orders")
        olds, news = orders_in(1, OLD), orders_in(2, NEW)
        assert (books["quarantine"]["open"], len(olds), len(set(olds))) == (0, total, total)
        assert {"old", "new", *(one["order_id"] for one in early)} <= set(news)
        began = site.catalog.get("orders").began
        since = [one for one in site.read("raw", "orders") if one.timestamp()[1] >= began]
        assert {json.loads(one.value())["order_id"] for one in since} <= set(news)
        eventually(lambda: join_status(site.catalog, "near")["received"] >= total)

        headrace("change", "rollback", id, "--reason", "too soon", by="cat")
        send([order("after", total_amount=119), order("refused", net_amount=100)])
        assert settled(site, total + 2, "orders")["quarantine"]["open"] == 1
        assert (set(orders_in(1, OLD)) - set(olds), len(orders_in(2, NEW))) == ({"after"}, len(news))


def test_a_join_is_added_and_follows_the_schema_of_a_side(site, headrace):
    write_join(site.root, partitions=1)
    near = (file := site.root / "pipelines/near.yaml").read_text()
    file.unlink()
    governed = Governed(site, "minRecords: 20, stall: 8s")
    file.write_text(near)
    wider = {**PLACED, "fields": [*PLACED["fields"], {"name": "tip", "type": "long", "default": 0}]}

    def meet(id, matches):
        for name in "orders", "drivers":
            site.send([json.dumps(spot(id, lat=float(matches))).encode()], name, headers=JSON)
        eventually(lambda: join_status(site.catalog, "near")["matches"] == matches)

    with site.running():
        assert governed.execute(governed.approved()) == "SUCCEEDED"
        meet("a", 1)
        write_stream(site.root, "orders", PIPELINE, schema=wider)
        governed.edit("grace: 10m", "grace: 20m", "pipelines/near.yaml")
        schema_id = site.catalog.get("orders").schema_id
        with governed.traffic(lambda number: [avro(spot(number), schema_id, PLACED)], "orders"):
            assert governed.execute(governed.approved()) == "SUCCEEDED"
        meet("b", 2)
    manifest = site.catalog.get_join("near")
    ids = [int.from_bytes(one.value()[1:5]) for one in site.read_topic(manifest.topics.matches)]
    assert ["tip" in Registry(site.env.registry).schema(id).text for id in ids] == [False, True]


def test_a_connector_must_be_heard_from_and_get_its_first_page(site, headrace):
    table = events(5)

    def answer(asked):
        return pages(table)(asked) if asked.target.startswith("/rows") else Answer(b"no ada@planted", 404)

    site.stream()
    governed, server = Governed(site, "stall: 4s"), Loopback(answer)
    try:
        write_connector(site.root, server, "id: id\ninterval: 1s")
        id = governed.approved()
        assert "no worker has said" in headrace("change", "execute", id, by="cat", status=1)
        with site.running():
            eventually(AckReader(site.cluster, id).latest)
            assert governed.execute(id) == "SUCCEEDED"
            eventually(lambda: site.status()["accepted"] == 5)
            governed.edit("/rows", "/typo", "connectors/api.yaml")
            assert "first page failed" in headrace(
                "change", "execute", governed.approved(), by="cat", status=1
            )
            table.append(event("later"))
            eventually(lambda: site.status()["accepted"] == 6)
    finally:
        server.stop()
    assert all(b"planted" not in one.value() for one in site.read_topic(governed.log.topic))


def test_a_new_limit_and_a_new_objective_hold_only_once_their_rollout_has_succeeded(site):
    promise = "slaProperties: [{{property: {}, value: 50, unit: percent}}]".format
    site.stream(more=promise("completeness"))
    governed, limit = Governed(site), "rateLimits: [{per: account, limit: 5, window: 1d}]"
    write_stream(site.root, pipeline=limit, more=promise("errorRate"))

    def objectives():
        results = read_health(site.cluster, "events").results
        return [one.rule for one in results if one.kind not in ("unreadExpiry", "idReuse")]

    with site.running(only=["gate", "monitor"]):
        with governed.traffic(lambda number: [event(number, account="busy")]) as sent:
            assert governed.execute(id := governed.approved()) == "FAILED"
        books = settled(site, len(sent))
        assert "it alone refused" in governed.proposal(id).closing.reason
        assert (books["quarantine"]["open"], books["replayed"]) == (
            0,
            books["rules"]["rate_limit"]["quarantined"],
        )
        assert site.accepted_ids() == sorted(one["id"] for one in sent)
        assert eventually(objectives) == ["completeness"]

        with governed.traffic(lambda number: [event(number, account=str(number))]) as more:
            assert governed.execute(governed.approved()) == "SUCCEEDED"
        site.send([event(f"x{number}", account="new") for number in range(8)])
        assert settled(site, len(sent) + len(more) + 8)["quarantine"]["open"] == 3
        eventually(lambda: objectives() == ["errorRate"])


def test_a_new_policy_takes_the_old_ones_approval_and_holds_from_then_on(site, headrace):
    site.stream()
    governed = Governed(site)
    governed.edit("minimum: 0", "minimum: 1")
    earlier = governed.approved()
    governed.edit("minimum: 1", "minimum: 0")
    people = {name: role for name, role in STEWARDS.items() if name not in ("bob", "cat")} | {
        "eve": "steward"
    }
    (site.root / "ops/policy.yaml").write_text(policy(ONE, people))
    id = headrace("change", "propose", "--json", by="ann")["id"]
    assert "belongs to no one" in headrace("change", "approve", id, by="eve", status=1)
    headrace("change", "approve", id, by="bob")
    assert "is SUCCEEDED" in headrace("change", "execute", id, by="cat")
    assert "still needs approval" in headrace("change", "execute", earlier, by="ann", status=1)
    assert "belongs to no one" in headrace("change", "approve", earlier, by="bob", status=1)
    assert "is APPROVED" in headrace("change", "approve", earlier, by="eve")
    assert "by a new proposal" in headrace("change", "rollback", id, "--reason", "x", by="eve", status=1)
    headrace("audit", "verify")


def test_the_command_is_killed_at_each_stage_and_the_next_one_resumes(site, headrace):
    site.stream()
    governed, command = Governed(site), ("-m", "headrace", "change", "execute")
    governed.edit("minimum: 0", "minimum: -9")
    id = governed.approved(looser=60)

    def kill_once(reached):
        executor = site.spawn(*command, id, "--key", key("cat").file)
        eventually(lambda: (rollout := governed.proposal(id).rollout) and reached(rollout))
        executor.kill()
        assert executor.wait() == -9

    with site.running():
        with governed.traffic(lambda number: [event(number, 1 if number % 3 else -1)]) as sent:
            kill_once(lambda rollout: rollout.step)
            assert "is executing" in headrace("change", "execute", id, by="bob", status=1)
            kill_once(lambda rollout: "apply" in rollout.targets)
            kill_once(lambda rollout: "replay/events" in rollout.targets)
            assert "is SUCCEEDED" in headrace("change", "execute", id, by="cat")
        books = settled(site, len(sent))
    held = site.read("quarantine")
    lost = [unframed(one.value())["id"] for one in held if h.text_of(one.headers(), h.REFUSED_BY)]
    before = {unframed(one.value())["id"] for one in held} - set(lost)
    assert (books["replayed"], books["duplicates"]) == (len(lost), 0)
    assert lost
    assert site.accepted_ids() == sorted({one["id"] for one in sent} - before)
    headrace("audit", "verify")


def test_whoever_stops_a_rollout_under_anothers_lease_is_told_so_and_is_the_one_on_record(site, headrace):
    site.stream()
    governed, why = Governed(site), ("--reason", "second thoughts")
    governed.edit("minimum: 0", "minimum: 1")
    governed.log.submit(Leased(proposal=(id := governed.approved())), key("cat"))
    assert "is stopped" in headrace("change", "rollback", id, *why, by="bob", status=1)
    for _ in range(2):
        assert "second thoughts (bob)" in headrace("change", "rollback", id, "--reason", "x", by="cat")
    assert '"proceed": false' in headrace("audit", "log")
