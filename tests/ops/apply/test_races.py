"""Commands that change the catalog at the same time."""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from headrace.catalog.catalog import Catalog
from headrace.catalog.pause import pause_stream, read_pause
from headrace.core.errors import ConfigError
from headrace.ops.apply.subjects import SubjectsPlan
from headrace.ops.seek import seek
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


def test_an_apply_keeps_a_seek_and_a_pause_that_came_while_it_ran(deployment, monkeypatch):
    deployment.stream()

    def steer():
        seek(deployment.catalog, "events", "latest", reason="meanwhile")
        pause_stream(deployment.catalog, "events", "meanwhile")

    once_before(monkeypatch, SubjectsPlan, "register", steer)
    deployment.stream(more=TWO_DAYS)
    manifest = deployment.catalog.get("events")
    assert [move.reason for move in manifest.moves] == ["start: earliest", "seek to latest: meanwhile"]
    assert manifest.retention_ms == 172_800_000 and read_pause(deployment.catalog, "events")


def test_a_seek_keeps_an_apply_that_came_while_it_ran(deployment, monkeypatch):
    deployment.stream()
    once_before(monkeypatch, Catalog, "update", lambda: deployment.stream(more=TWO_DAYS))
    seek(deployment.catalog, "events", "latest")
    manifest = deployment.catalog.get("events")
    assert (manifest.retention_ms, len(manifest.moves)) == (172_800_000, 2)


def test_of_two_first_applies_that_disagree_the_later_is_refused(deployment, monkeypatch):
    once_before(monkeypatch, Catalog, "compare_and_set", lambda: deployment.stream("partitions: 1"))
    with pytest.raises(ConfigError, match="fixed the partitions as 1"):
        deployment.stream("partitions: 2")
    assert deployment.catalog.get("events").partitions == 1


def test_first_applies_at_once_all_succeed_and_start_the_stream_once(deployment):
    write_stream(deployment.root, pipeline="partitions: 1")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: deployment.apply(), range(3)))
    assert len(deployment.catalog.get("events").moves) == 1
    assert deployment.apply()["events"].changes == []


def test_commands_in_several_processes_all_take_effect(deployment):
    deployment.stream("partitions: 1")
    write_stream(deployment.root, pipeline="partitions: 1", more=TWO_DAYS)
    commands = [
        ["apply"],
        ["seek", "events", "latest", "--reason", "a"],
        ["pause", "events", "--reason", "b"],
        ["seek", "events", "earliest", "--reason", "c"],
        ["apply"],
    ]
    processes = [deployment.spawn("-m", "headrace", *command) for command in commands]
    assert [process.wait() for process in processes] == [0] * len(commands)
    manifest = deployment.catalog.get("events")
    assert (manifest.retention_ms, len(manifest.moves)) == (172_800_000, 3)
    assert read_pause(deployment.catalog, "events")


def test_a_writer_that_another_overtakes_after_its_read_decides_again(deployment):
    deployment.stream("partitions: 1")
    catalog, calls = deployment.catalog, []

    def stored():
        return msgspec.json.decode(catalog.record("count/") or b'{"count": 0}', type=Count).count

    def add_one():
        calls.append(count := stored())
        if len(calls) == 2:  # The first call comes before it takes its turn.
            catalog.update("count/", lambda: Count(10))
        return Count(count + 1)

    assert catalog.update("count/", add_one)
    assert stored() == 11


def test_the_id_that_the_registry_gave_is_stored_though_look_ups_lag(deployment, monkeypatch):
    with monkeypatch.context() as lagging:
        lagging.setattr(Registry, "find", lambda *_: None)
        deployment.stream("partitions: 1")
    manifest = deployment.catalog.get("events")
    assert (
        manifest.schema_id
        == Registry(deployment.env.registry).latest(f"{manifest.topics.validated}-value").id
    )


def test_apply_corrects_a_stored_id_of_zero(deployment):
    deployment.stream("partitions: 1")
    right = deployment.catalog.get("events")
    output = msgspec.structs.replace(right.editions[1], schema_id=0, schema_ids=frozenset([0]))
    deployment.catalog.compare_and_set(right, msgspec.structs.replace(right, editions={1: output}).at(1))
    with pytest.raises(ConfigError, match="its schema id is stored as 0"):
        deployment.drain(only=["gate"])
    assert deployment.apply()["events"].changes == [
        f"correct the schema id of schemas/events.avsc to {right.schema_id}"
    ]
    assert deployment.catalog.get("events") == right
