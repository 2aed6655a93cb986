"""Commands that change the catalog at the same time."""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from headrace.client.brake import pause, read_brake
from headrace.client.catalog import Catalog
from headrace.errors import ConfigError
from headrace.ops.seek import seek
from headrace.ops.subjects import Subjects
from headrace.schemas.registry import Registry
from tests.events import write_stream

TWO_DAYS = "slaProperties: [{property: retention, value: 2, unit: d}]"


class Count(msgspec.Struct):
    count: int


def once_before(monkeypatch, owner, method, act):
    original = getattr(owner, method)

    def interrupted(*arguments):
        monkeypatch.setattr(owner, method, original)
        act()
        return original(*arguments)

    monkeypatch.setattr(owner, method, interrupted)


def test_an_apply_keeps_a_seek_and_a_pause_that_came_while_it_ran(site, monkeypatch):
    site.stream()

    def steer():
        seek(site.catalog, "events", "latest", reason="meanwhile")
        pause(site.catalog, "events", "meanwhile")

    once_before(monkeypatch, Subjects, "register", steer)
    site.stream(more=TWO_DAYS)
    manifest = site.catalog.get("events")
    assert [move.reason for move in manifest.moves] == ["start: earliest", "seek to latest: meanwhile"]
    assert manifest.retention_ms == 172_800_000 and read_brake(site.catalog, "events")


def test_a_seek_keeps_an_apply_that_came_while_it_ran(site, monkeypatch):
    site.stream()
    once_before(monkeypatch, Catalog, "update", lambda: site.stream(more=TWO_DAYS))
    seek(site.catalog, "events", "latest")
    manifest = site.catalog.get("events")
    assert (manifest.retention_ms, len(manifest.moves)) == (172_800_000, 2)


def test_of_two_first_applies_that_disagree_the_later_is_refused(site, monkeypatch):
    once_before(monkeypatch, Catalog, "swap", lambda: site.stream("partitions: 1"))
    with pytest.raises(ConfigError, match="fixed the partitions as 1"):
        site.stream("partitions: 2")
    assert site.catalog.get("events").partitions == 1


def test_first_applies_at_once_all_succeed_and_start_the_stream_once(site):
    write_stream(site.root, pipeline="partitions: 1")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: site.apply(), range(3)))
    assert len(site.catalog.get("events").moves) == 1
    assert site.apply()["events"].changes == []


def test_commands_in_several_processes_all_take_effect(site):
    site.stream("partitions: 1")
    write_stream(site.root, pipeline="partitions: 1", more=TWO_DAYS)
    commands = [
        ["apply"],
        ["seek", "events", "latest", "--reason", "a"],
        ["pause", "events", "--reason", "b"],
        ["seek", "events", "earliest", "--reason", "c"],
        ["apply"],
    ]
    processes = [site.spawn("-m", "headrace", *command) for command in commands]
    assert [process.wait() for process in processes] == [0] * len(commands)
    manifest = site.catalog.get("events")
    assert (manifest.retention_ms, len(manifest.moves)) == (172_800_000, 3)
    assert read_brake(site.catalog, "events")


def test_a_writer_that_another_overtakes_after_its_read_decides_again(site):
    site.stream("partitions: 1")
    catalog, calls = site.catalog, []

    def stored():
        return msgspec.json.decode(catalog.record("count/") or b'{"count": 0}', type=Count).count

    def add_one():
        calls.append(count := stored())
        if len(calls) == 2:  # The first call comes before it takes its turn.
            catalog.update("count/", lambda: Count(10))
        return Count(count + 1)

    assert catalog.update("count/", add_one)
    assert stored() == 11


def test_the_id_that_the_registry_gave_is_stored_though_look_ups_lag(site, monkeypatch):
    with monkeypatch.context() as lagging:
        lagging.setattr(Registry, "find", lambda *_: None)
        site.stream("partitions: 1")
    manifest = site.catalog.get("events")
    assert manifest.schema_id == Registry(site.env.registry).latest(f"{manifest.topics.validated}-value").id


def test_apply_corrects_a_stored_id_of_zero(site):
    site.stream("partitions: 1")
    right = site.catalog.get("events")
    edition = msgspec.structs.replace(right.editions[1], schema_id=0, schema_ids=frozenset([0]))
    site.catalog.swap(right, msgspec.structs.replace(right, editions={1: edition}).at(1))
    with pytest.raises(ConfigError, match="its schema id is stored as 0"):
        site.drain(only=["gate"])
    assert site.apply()["events"].changes == [
        f"correct the schema id of schemas/events.avsc to {right.schema_id}"
    ]
    assert site.catalog.get("events") == right
