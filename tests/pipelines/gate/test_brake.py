import time
from dataclasses import replace

import pytest

from headrace.client.audit import Audit
from headrace.client.brake import Brake, pause, read_brake, resume
from headrace.errors import ConfigError
from headrace.pipelines.gate.brake import Watch
from tests.desk import Desk
from tests.events import event
from tests.site import eventually


def events(prefix, count, amount=1):
    return [event(f"{prefix}{n}", amount) for n in range(count)]


def test_the_alarm_needs_enough_records_within_the_window_and_since_the_resume(tmp_path):
    desk, now = Desk(tmp_path, "autoPause: {percent: 50, minRecords: 10, window: 1m}"), [0.0]
    watch = Watch(desk.gate.stream.pipeline.auto_pause, lambda: now[0])
    desk.gate = replace(desk.gate, watch=watch)
    desk.send(*events("a", 9, -1)).drain()
    assert watch.alarm() is None
    now[0] = 61
    desk.send(*events("b", 5), *events("c", 4, -1)).drain()
    assert watch.alarm() is None
    for held in list(desk.quarantine):
        desk.command(held).drain()
    assert (len(desk.quarantine), watch.alarm()) == (26, None)
    desk.send(*events("d", 1, -1)).drain()
    assert watch.alarm().startswith("5 of 10 records")
    watch.follow(Brake(time=1, backlog=(39, 0, 0, 0)))
    desk.send(*events("e", 29, -1)).drain()
    assert watch.alarm() is None
    desk.send(*events("f", 1, -1)).drain()
    assert watch.alarm().startswith("10 of 10 records")


def test_a_pause_outlasts_apply_ends_a_drain_and_holds_a_starting_worker(site):
    site.stream()
    site.send(events("a", 8))
    with pytest.raises(ConfigError, match="say why"):
        pause(site.catalog, "events", " ")
    assert "events is paused" in site.command("pause", "events", "--reason", "incident").stdout
    site.apply()
    assert "not drained, being paused" in site.command("run", "--drain", "--only", "gate", status=1).stderr
    with site.running():
        eventually(lambda: site.read("ledger"))
        time.sleep(1)
        assert site.books() == (0, 0, 0, 0)
        assert resume(site.catalog, "events", "over")
        assert not resume(site.catalog, "events", "again")
        eventually(lambda: site.books() == (8, 8, 0, 0))
    told = [(one.action, one.details["reason"]) for one in Audit(site.cluster).events()]
    assert told == [("pause", "incident"), ("resume", "over")]


def test_a_stream_pauses_itself_and_its_backlog_does_not_pause_it_again(site):
    site.stream("autoPause: {percent: 50, minRecords: 10}")
    with site.running():
        site.send(events("a", 12, -1))
        assert eventually(lambda: read_brake(site.catalog, "events")).by == "autoPause"
        site.send(events("b", 30, -1))
        time.sleep(1)
        assert site.books()[0] <= 12
        resume(site.catalog, "events", "the producer is fixed")
        site.send(events("c", 20))
        eventually(lambda: site.books() == (62, 20, 42, 0))
        assert read_brake(site.catalog, "events") is None
