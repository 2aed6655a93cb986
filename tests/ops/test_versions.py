import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import SerializationContext

from headrace.cli.reports import print_status
from headrace.client import Consumer, Producer
from headrace.client.tail import tail
from headrace.errors import ConfigError, Refused
from headrace.ops.overview import overview
from headrace.ops.quarantine import Quarantine
from headrace.ops.quarantine.repairs import Assignments
from headrace.ops.quarantine.replay import rehearse_replay, replay_records
from headrace.ops.quarantine.selection import Chooser, Selection
from headrace.ops.quarantine.showing import show_record
from headrace.ops.trace import trace
from headrace.schemas.avro import AvroSchema
from headrace.schemas.registry import Registry
from tests.migrating import NEW, OLD, PREVIOUS, SOURCES, order, write_orders
from tests.site import eventually

REST = "partitions: 2\neventTime: event_time\ngeohash: {lat: lat, lon: lon}\nmasked: true\n"
EACH = 20


def stock_send(site, schema, records, producer):
    """As a team's own service does, with Confluent's serializer at its defaults."""
    raw = site.topic("raw", "orders")
    serialize = AvroSerializer(SchemaRegistryClient({"url": site.env.registry.url}), json.dumps(schema))
    with site.producer() as kafka:
        for record in records:
            value = serialize(record, SerializationContext(raw, "value"))
            headers = {"headrace.producer": producer, "headrace.build": "7"}
            kafka.produce(raw, value, record["order_id"], headers=headers)


def stock_read(site, name, field):
    deserialize = AvroDeserializer(SchemaRegistryClient({"url": site.env.registry.url}))
    topic = site.env.prefix + name
    records = (
        deserialize(one.value(), SerializationContext(topic, "value")) for one in site.read_topic(topic)
    )
    return sorted((record["event_id"], record[field]) for record in records)


def consume(root, group, field, records):
    with Consumer("orders", group=group, workspace=root, env="test") as consumer:
        seen = [(one.value["event_id"], one.value[field]) for one in islice(consumer.records(60), records)]
        consumer.commit()
    return seen


def test_a_total_with_tax_becomes_a_net_amount_under_old_and_new_programs_and_nothing_is_lost(
    site, tmp_path_factory, monkeypatch, capsys
):
    monkeypatch.setenv("HEADRACE_MASK_KEY", "a secret for tests only")
    ids, registry = range(EACH), Registry(site.env.registry)
    write_orders(site.root, SOURCES[1] + REST)
    (site.root / "pipelines/near.yaml").write_text(
        "join: {left: orders, right: orders, radius: 1km, within: 1m}\npartitions: 1"
    )
    site.apply()
    raw_subject = f"{site.topic('raw', 'orders')}-value"
    registry.set_level(raw_subject, "FULL_TRANSITIVE")
    stale = shutil.copytree(site.root, tmp_path_factory.mktemp("checkout") / "old")

    def totals(state):
        return [order(id, state, total_amount=119 * id) for id in ids]

    def nets(state):
        return [order(id, state, net_amount=100 * id) for id in ids]

    def accepted(records):
        eventually(lambda: site.status("orders")["accepted"] == records)

    with ThreadPoolExecutor() as pool:
        old_consumer = pool.submit(consume, stale, "billing", "total_amount", 3 * EACH + 1)
        with site.running(only=["gate"]):
            stock_send(site, OLD, totals("CREATED"), "checkout")
            accepted(EACH)
            write_orders(site.root, SOURCES[2] + REST + PREVIOUS)
            applied = site.apply()
            assert "previous version of orders" in applied["near"].notes[0]
            eventually(lambda: "restart this worker" in str(site.status("orders")["waiting"]))
            stock_send(site, OLD, totals("CREATED") + totals("PAID")[::2], "checkout")
            stock_send(site, NEW, nets("PAID"), "shop")
        assert site.status("orders")["accepted"] == EACH
        assert registry.level(raw_subject) == "FULL_TRANSITIVE"
        assert not site.apply()["orders"].changes

        new_consumer = pool.submit(consume, site.root, "tax", "net_amount", 2 * EACH + 1)
        with site.running(only=["gate", "joins"]):
            accepted(2 * EACH)
            for root, records in (stale, totals("SHIPPED")[::2]), (site.root, nets("SHIPPED")[1::2]):
                with Producer("orders", name="depot", workspace=root, env="test") as producer:
                    producer.send_all(records)
            stock_send(site, OLD, [order("x", total_amount=-119, customer_email="a@b.example")], "checkout")
            eventually(lambda: site.status("orders")["quarantined"] == 1)
            current, previous = (
                Chooser(Quarantine(site.workspace, site.catalog, "orders", major), Selection())
                for major in (2, 1)
            )
            shown = show_record(current)["value"]
            assert (shown["total_amount"], shown["customer_email"]) == (-119, "***")
            assert "--version" in str(rehearse_replay(current, Assignments(["net_amount=1"], current)))
            repair = Assignments(["total_amount=ABS(total_amount)"], previous)
            assert rehearse_replay(previous, repair)["would_pass"] == 1
            assert replay_records(previous, repair)["recovered"] == 1
            seen = old_consumer.result(), new_consumer.result()

    states = "CREATED", "PAID", "SHIPPED"
    wanted = (
        [(f"{id}-{state}", 119 * id) for state in states for id in ids] + [("x-CREATED", 119)],
        [(f"{id}-{state}", 100 * id) for state in states[1:] for id in ids] + [("x-CREATED", 100)],
    )
    for records, all_of_them, lead, field in zip(
        seen, wanted, ("orders", "orders.v2"), ("total_amount", "net_amount"), strict=True
    ):
        assert sorted(records) == sorted(all_of_them) == stock_read(site, f"{lead}.validated", field)
        assert stock_read(site, f"{lead}.masked", field) == sorted(all_of_them)
        assert [one for one in records if one[0][:2] == "3-"] == [o for o in all_of_them if o[0][:2] == "3-"]
    assert site.books("orders") == (4 * EACH + EACH // 2 + 1, 3 * EACH + 1, 1, EACH + EACH // 2)
    outcomes = [one["outcome"] for one in trace(current.quarantine, b"3")["records"]]
    assert sorted(outcomes) == ["accepted"] * 3 + ["duplicate"]

    retiring = site.status("orders")["previous"]
    assert (retiring["retires"], retiring["retired"]) == ("2099-06-30", False)
    assert {(one["producer"], one["build"]) for one in retiring["writers"]} == {
        ("checkout", "7"),
        ("depot", None),
    }
    assert any("billing" in group for group in retiring["consumers"])
    assert not any("tax" in group for group in retiring["consumers"])
    print_status(overview(site.workspace, site.catalog))
    assert "checkout (build 7) last wrote version 1 at" in capsys.readouterr().out

    # The old version goes, and later a third comes.
    write_orders(site.root, SOURCES[2] + REST)
    with pytest.raises(ConfigError, match="Start a join under a new name"):
        site.apply()
    (site.root / "pipelines/near.yaml").unlink()
    assert "orders.validated gets no more records" in site.apply()["orders"].notes[0]
    third = json.loads(json.dumps(NEW).replace("net_amount", "net"))
    contract = (site.root / "contracts/orders-v2.odcs.yaml").read_text()
    (site.root / "contracts/v3.yaml").write_text(
        contract.replace("net_amount", "net").replace(": 2.0.0", ": 3.0.0")
    )
    (site.root / "schemas/v3.avsc").write_text(json.dumps(third))
    (site.root / "pipelines/orders.yaml").write_text(
        f"contract: contracts/v3.yaml\nschema: schemas/v3.avsc\n{REST}previous: {{retires: 2099-01-01, "
        "contract: contracts/orders-v2.odcs.yaml, schema: schemas/order-v2.avsc, "
        "up: {net: net_amount}, down: {net_amount: net}}"
    )
    site.apply()
    stock_send(site, OLD, [order("late", total_amount=1)], "checkout")
    stock_send(site, NEW, [order("y", net_amount=5), *nets("SHIPPED")[1::2]], "shop")
    site.drain()
    assert [one["value"]["net"] for one in tail(site.workspace.stream("orders"), site.catalog)] == [5]
    assert site.status("orders")["rules"]["retired_version"] == {"quarantined": 1}


def test_the_raw_subject_is_guarded_again_after_an_apply_that_was_cut_short(site, monkeypatch):
    registry = Registry(site.env.registry)
    write_orders(site.root, SOURCES[2] + PREVIOUS + "partitions: 1")
    with monkeypatch.context() as patch:
        patch.setattr(Registry, "set_level", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            site.apply()
    site.apply()
    subject = f"{site.topic('raw', 'orders')}-value"
    assert registry.level(subject) == ""

    def with_field(**field):
        schema = NEW | {"fields": [*NEW["fields"], {"name": "coupon", "type": "string", **field}]}
        write_orders(
            site.root, SOURCES[2] + PREVIOUS.replace("up: {", "up: {coupon: currency, "), schema=schema
        )
        return AvroSchema.parse(json.dumps(schema))

    with_field()
    with pytest.raises(Refused, match="cannot read the last schema of version 2"):
        site.apply()
    minor = with_field(default="")
    site.apply()
    assert (bool(registry.find(subject, minor)), registry.level(subject)) == (True, "")
