"""What an idle loop spares itself, and what it must still hear."""

import time

from headrace.client.brake import pause, read_brake, resume
from headrace.client.catalog import Catalog, lately
from headrace.pipelines.engine import intake
from headrace.pipelines.engine.intake import Intake
from tests.events import event
from tests.site import eventually


def test_an_intake_reads_each_record_once_as_it_goes_dormant_and_wakes(site, monkeypatch):
    monkeypatch.setattr(intake, "_DORMANT_AFTER", 0.3)
    site.stream()
    reader = Intake(site.env, "idle", 2**20)
    offsets, read = dict.fromkeys(site.cluster.topic(site.topic("raw")).partitions, 0), []

    def step():
        reader.follow(offsets)
        batch, reached = reader.take(2)
        offsets.update(reached)
        read.extend(zip(batch.partitions, batch.offsets, strict=True))
        return True

    reader.rewind(offsets)
    for total in 8, 16:
        eventually(lambda: step() and reader.dormant)
        site.send([event(n) for n in range(8)])
        eventually(lambda: step() and not reader.dormant)
        eventually(lambda: step() and len(read) >= total)  # noqa: B023
    reader.close()
    assert sorted(read) == [(partition, offset) for partition in range(4) for offset in range(4)]


def test_a_dormant_stream_hears_of_records_new_partitions_and_its_brake(site, monkeypatch):
    monkeypatch.setattr(intake, "_DORMANT_AFTER", 0.3)
    site.stream()
    with site.running():
        site.send([event(0)])
        eventually(lambda: site.status()["accepted"] == 1)
        time.sleep(1)
        site.grow(site.topic("raw"), 5)
        site.send([event(1)], partition=4)
        eventually(lambda: site.status()["accepted"] == 2)
        pause(site.catalog, "events", "an incident")
        time.sleep(2)
        site.send([event(2)])
        time.sleep(1)
        assert site.status()["accepted"] == 2
        resume(site.catalog, "events", "it is over")
        eventually(lambda: site.status()["accepted"] == 3)
    assert site.books() == (3, 3, 0, 0)


def test_only_a_look_up_that_allows_it_goes_by_an_earlier_answer(site):
    site.stream()
    catalog = Catalog(site.cluster)
    assert read_brake(catalog, "events") is None
    pause(site.catalog, "events", "an incident")
    with lately(600):
        assert read_brake(catalog, "events") is None
    assert read_brake(catalog, "events").reason == "an incident"
