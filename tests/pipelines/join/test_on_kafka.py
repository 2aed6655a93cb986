"""Joins behind real gates."""

import csv
import json
import shutil
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

from headrace.cli.main import main
from headrace.client.nearby import nearby
from headrace.clock import now_ms
from headrace.errors import ConfigError, Refused
from headrace.ops.joins import join_status
from tests.events import avro, write_stream
from tests.pipelines.engine import dying
from tests.pipelines.join.table import PIPELINE, PLACED, brute_force, metres, spot, write_join
from tests.site import eventually


def send(site, name, records, **options):
    schema_id = site.catalog.get(name).schema_id
    site.send([avro(record, schema_id, PLACED) for record in records], name, **options)


def pairs(site):
    """As a stock consumer reads them."""
    topic = site.catalog.get_join("near").topics.matches
    deserialize = AvroDeserializer(SchemaRegistryClient({"url": site.env.registry.url}))
    context = SerializationContext(topic, MessageField.VALUE)
    matches = [deserialize(message.value(), context) for message in site.read_topic(topic)]
    return sorted((match["left"]["id"], match["right"]["id"]) for match in matches)


def taxi(shared):
    def spots(when, where):
        with (shared / "data/nyc_yellow_taxi_2016_01.csv").open() as file:
            for number, trip in enumerate(csv.DictReader(file)):
                time = int(datetime.fromisoformat(trip[when]).replace(tzinfo=UTC).timestamp()) * 1_000
                yield spot(number, time, float(trip[f"{where}Lat"]), float(trip[f"{where}Lon"]))

    return list(spots("tpepPickupDateTime", "start")), list(spots("tpepDropoffDateTime", "end")), 1_000, 1_800


def earthquakes(shared):
    features = json.loads((shared / "data/usgs_earthquakes_2018_week.geojson").read_text())["features"]
    quakes = [
        spot(one["id"], one["properties"]["time"], *one["geometry"]["coordinates"][1::-1]) for one in features
    ]
    return quakes, quakes, 500_000, 3_600


@pytest.mark.parametrize("data", [taxi, earthquakes])
def test_the_join_equals_brute_force_on_real_data(site, shared, data):
    lefts, rights, radius, seconds = data(shared)
    write_join(site.root, radius, f"{seconds}s", grace="40d")
    site.apply()
    send(site, "orders", lefts)
    send(site, "drivers", rights)
    site.drain()
    expected = brute_force(lefts, rights, radius, seconds * 1_000)
    assert len(expected) > 2_000
    assert pairs(site) == expected


def test_each_pair_is_written_once_through_kills_a_lost_disk_and_a_second_worker(site):
    write_join(site.root, "300m", "5s")
    site.apply()
    records = [spot(n, n * 1_000, 52.5 + n % 50 * 0.002, 13.4 + n % 7 * 0.001) for n in range(400)]
    for name in "orders", "drivers":
        send(site, name, records[:300])
    site.drain(only=["gate"])
    for step in "offsets", "commit", "store":
        assert site.spawn(dying.__file__, step, 9, "joins").wait() == -9
    shutil.rmtree(site.root / ".headrace")
    with site.running(), site.running():
        eventually(lambda: join_status(site.catalog, "near")["workers"] == 2)
        for name in "orders", "drivers":
            send(site, name, records[300:])
        site.drain()
    assert pairs(site) == brute_force(records, records, 300, 5_000)
    counts = join_status(site.catalog, "near")
    assert (counts["received"], counts["joined"], counts["matches"]) == (800, 800, len(pairs(site)))


def test_a_join_lets_go_of_what_it_holds_and_keeps_what_comes_late(site):
    write_join(site.root, within="1s", grace="1s")
    site.apply()
    journal = site.cluster.topic(site.catalog.get_join("near").topics.journal).partitions
    with site.running(tidy_seconds=0.1, skew_ms=0):

        def trimmed():
            send(site, "orders", [spot(now_ms(), now_ms())])
            counts = join_status(site.catalog, "near")
            return counts["held"] < counts["joined"] and any(site.cluster.starts(journal).values())

        eventually(trimmed)
        send(site, "drivers", [spot("late", now_ms() - 3_600_000)])
        eventually(lambda: join_status(site.catalog, "near")["late"] == 1)
        for name in "orders", "drivers":
            send(site, name, [spot("timely", now_ms() + 60_000)])
        eventually(lambda: ("timely", "timely") in pairs(site))
    (late,) = site.read_topic(site.catalog.get_join("near").topics.late)
    assert dict(late.headers())["headrace.reason"] == b"late"


def test_what_places_a_joins_records_is_fixed_at_the_first_apply(site):
    write_join(site.root)
    assert "create topic" in site.apply(dry_run=True)["near"].changes[0]
    site.apply()
    write_join(site.root, grace="1h")
    assert site.apply()["near"].changes == []
    write_join(site.root, radius="1km")
    with pytest.raises(ConfigError, match="fixed `radius`"):
        site.apply()


def test_nearby_ranks_recent_records_by_exact_distance(site, monkeypatch):
    write_stream(site.root, "drivers", PIPELINE, schema=PLACED, note="tags: [pii]")
    site.apply()
    here, stream = spot("here", 0, 0.0, 180.0), site.workspace.stream("drivers")
    send(site, "drivers", [spot("earlier", 0, 0.0, 180.0)])
    drivers = [spot(n, 0, 0.0, (-1) ** n * (180 - n * 0.001), note="secret") for n in range(1, 20)]
    since = now_ms() + 1
    eventually(lambda: now_ms() > since)
    send(site, "drivers", [*reversed(drivers), spot("nowhere", 0, None, None)])
    site.drain()
    found = nearby(stream, site.catalog, 0, 180, 500, since=since)
    assert [one["value"]["id"] for one in found] == ["1", "2", "3", "4"]
    assert [one["distance_m"] for one in found] == pytest.approx([metres(here, one) for one in drivers[:4]])
    assert (
        nearby(stream, site.catalog, 0, 180, 500, since=timedelta(hours=1), limit=1)[0]["value"]["id"]
        == "earlier"
    )
    monkeypatch.chdir(site.root)
    command = ["nearby", "drivers", "--env", "test", "--lat", "0", "--lon", "-180", "--radius", "0.3km"]
    shown = CliRunner().invoke(main, command).stdout
    assert (shown.count(" m "), "secret" in shown) == (3, False)
    assert CliRunner().invoke(main, [*command, "--lat", "91"]).exit_code == 2


def test_nearby_does_not_give_away_personal_positions(site):
    write_stream(site.root, "drivers", PIPELINE, schema=PLACED)
    contract = site.root / "contracts/drivers.odcs.yaml"
    contract.write_text(contract.read_text().replace("name: lat,", "name: lat, tags: [pii],"))
    with pytest.raises(Refused, match="personal"):
        nearby(site.workspace.stream("drivers"), site.catalog, 0, 0, 500)
