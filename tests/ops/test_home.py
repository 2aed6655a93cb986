import pytest
from confluent_kafka import murmur2

from headrace.client import Producer
from headrace.client.catalog import Catalog
from headrace.client.publish import publish
from headrace.errors import NEEDS_A_PERSON, ConfigError
from headrace.ops.quarantine import Quarantine
from headrace.ops.trace import trace
from tests.events import event
from tests.site import eventually


def outcomes(site, key):
    found = trace(Quarantine(site.workspace, Catalog(site.cluster), "events"), key)
    return [one["outcome"] for one in found["records"]]


def test_a_worker_asks_for_the_home_and_goes_on_with_the_answer_and_its_memory(site):
    site.stream()
    records = [event(number, account=f"customer-{number % 3}") for number in range(12)]
    with site.running(only=["gate"]):
        site.send(records, key=lambda record: record["account"])
        eventually(lambda: site.books() == (12, 12, 0, 0))
        site.send(records)
        eventually(lambda: site.books() == (24, 12, 0, 12))
        assert outcomes(site, b"customer-1") == ["accepted"] * 4 + ["duplicate"] * 4
        with pytest.raises(ConfigError, match="fixed the home as the Kafka key"):
            site.stream("home: primaryKey")

        site.send([*records, event(12), event(12)], partition=0, key=lambda _: b"stray")
        waiting = eventually(lambda: str(site.status()["waiting"] or ""))
        assert NEEDS_A_PERSON in waiting and "`home: primaryKey`" in waiting
        assert site.books() == (24, 12, 0, 12)
        assert site.apply()["events"].changes == ["set the home to id"]
        eventually(lambda: site.books() == (38, 13, 0, 25))
    assert site.accepted_ids() == sorted(map(str, range(13)))
    assert outcomes(site, b"3") == ["accepted", "duplicate", "duplicate"]
    with pytest.raises(ConfigError, match="fixed the home as id"):
        site.stream("home: key")


def test_clients_send_a_record_straight_to_the_home_that_the_pipeline_says(site):
    site.stream("home: note", account="partitioned: true")
    (site.root / "rows.csv").write_text("id,amount,account,note\n1,1,a,first\n")
    publish(site.workspace.stream("events"), site.catalog, site.root / "rows.csv")
    with Producer("events", name="shop", workspace=site.root, env="test") as producer:
        producer.send(event(2, account="a", note="second"), key="own")
    assert sorted((one.key(), one.partition()) for one in site.read("raw")) == [
        (b"first", murmur2(b"first", 4)),
        (b"own", murmur2(b"second", 4)),
    ]
