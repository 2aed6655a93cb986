import time
from dataclasses import replace

import pytest

from headrace.catalog.pause import PauseState, pause_stream, read_pause, resume_stream
from headrace.core.errors import ConfigError
from headrace.governance.audit_log import AuditNotes
from headrace.pipelines.gate.pause import RejectionRate
from tests.events import event
from tests.gate_driver import GateDriver
from tests.kafka_workspace import eventually


def events(prefix, count, amount=1):
    return [event(f"{prefix}{n}", amount) for n in range(count)]


def test_the_alarm_needs_enough_records_within_the_window_and_since_the_resume(tmp_path):
    driver, now = GateDriver(tmp_path, "autoPause: {percent: 50, minRecords: 10, window: 1m}"), [0.0]
    rate = RejectionRate(driver.gate.stream.pipeline.auto_pause, lambda: now[0])
    driver.gate = replace(driver.gate, rejection_rate=rate)
    driver.send(*events("a", 9, -1)).drain()
    assert rate.alarm() is None
    now[0] = 61
    driver.send(*events("b", 5), *events("c", 4, -1)).drain()
    assert rate.alarm() is None
    for record in list(driver.quarantine):
        driver.command(record).drain()
    assert (len(driver.quarantine), rate.alarm()) == (26, None)
    driver.send(*events("d", 1, -1)).drain()
    assert rate.alarm().startswith("5 of 10 records")
    rate.follow(PauseState(time=1, backlog=(39, 0, 0, 0)))
    driver.send(*events("e", 29, -1)).drain()
    assert rate.alarm() is None
    driver.send(*events("f", 1, -1)).drain()
    assert rate.alarm().startswith("10 of 10 records")


def test_a_pause_outlasts_apply_ends_a_drain_and_holds_a_starting_worker(deployment):
    deployment.stream()
    deployment.send(events("a", 8))
    with pytest.raises(ConfigError, match="say why"):
        pause_stream(deployment.catalog, "events", " ")
    assert "events is paused" in deployment.command("pause", "events", "--reason", "incident").stdout
    deployment.apply()
    assert (
        "not drained, being paused" in deployment.command("run", "--drain", "--only", "gate", status=1).stderr
    )
    with deployment.running():
        eventually(lambda: deployment.read("ledger"))
        time.sleep(1)
        assert deployment.outcome_counts() == (0, 0, 0, 0)
        assert resume_stream(deployment.catalog, "events", "over")
        assert not resume_stream(deployment.catalog, "events", "again")
        eventually(lambda: deployment.outcome_counts() == (8, 8, 0, 0))
    told = [(one.action, one.details["reason"]) for one in AuditNotes(deployment.cluster).events()]
    assert told == [("pause", "incident"), ("resume", "over")]


def test_a_stream_pauses_itself_and_its_backlog_does_not_pause_it_again(deployment):
    deployment.stream("autoPause: {percent: 50, minRecords: 10}")
    with deployment.running():
        deployment.send(events("a", 12, -1))
        assert eventually(lambda: read_pause(deployment.catalog, "events")).by == "autoPause"
        deployment.send(events("b", 30, -1))
        time.sleep(1)
        assert deployment.outcome_counts()[0] <= 12
        resume_stream(deployment.catalog, "events", "the producer is fixed")
        deployment.send(events("c", 20))
        eventually(lambda: deployment.outcome_counts() == (62, 20, 42, 0))
        assert read_pause(deployment.catalog, "events") is None
