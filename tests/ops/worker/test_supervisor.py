import signal
import threading
from types import SimpleNamespace

import pytest

from headrace.core.errors import Blocked, Refused, Unreachable
from headrace.core.jobs import JobSpec
from headrace.ops.worker import supervisor
from headrace.ops.worker.supervisor import run_jobs


def test_a_waiting_job_logs_each_new_reason_and_does_not_repeat_itself(caplog):
    stop, reasons = threading.Event(), ["Redis is down", "Redis is down", "the disk is full"]

    def start():
        if len(reasons) == 1:
            stop.set()
        raise Unreachable(reasons.pop(0))

    run_jobs({"orders": JobSpec(start)}, stop, drain=False)
    assert caplog.messages == ["orders: waiting: Redis is down", "orders: waiting: the disk is full"]


def test_a_job_that_fails_while_stopping_is_closed_without_reporting_to_kafka():
    stop, reasons, heard = threading.Event(), ["first", "second"], []

    def step():
        if len(reasons) == 1:
            stop.set()
        raise Unreachable(reasons.pop(0))

    job = SimpleNamespace(step=step, report_waiting=heard.append, close=lambda: heard.append("closed"))
    run_jobs({"orders": JobSpec(lambda: job)}, stop, drain=False)
    assert heard == ["first", "closed"]


def failing(*errors):
    """A job that raises each in turn, and is drained after that."""
    left, heard = list(errors), []

    def step():
        if left:
            raise left.pop(0)
        return 0

    return SimpleNamespace(
        step=step, report_waiting=heard.append, drained=lambda: True, close=list, heard=heard
    )


def test_a_drain_gives_up_where_only_a_person_can_help_and_still_drains_the_rest(monkeypatch):
    monkeypatch.setattr(supervisor, "_BLOCKED_SECONDS", 0.2)
    blocked, delayed = failing(*[Blocked("the topic is missing")] * 100), failing(*[Unreachable("down")] * 3)
    specs = {"orders": JobSpec(lambda: blocked), "trips": JobSpec(lambda: delayed)}
    with pytest.raises(Refused, match="orders was not drained: the topic is missing"):
        run_jobs(specs, threading.Event(), drain=True)
    assert blocked.heard[0] == "a person must act: the topic is missing"
    assert delayed.heard == ["down"] * 3


def test_a_drain_outlasts_a_topic_that_the_brokers_learn_of_a_moment_late():
    job = failing(Blocked("the topic is missing"))
    run_jobs({"orders": JobSpec(lambda: job)}, threading.Event(), drain=True)
    assert len(job.heard) == 1


def test_a_drain_outlasts_two_such_moments_with_an_outage_between(monkeypatch):
    monkeypatch.setattr(supervisor, "_BLOCKED_SECONDS", 0.3)
    monkeypatch.setattr(supervisor, "_UNBLOCKED_SECONDS", 0.3)
    job = failing(Blocked("unknown topic"), *[Unreachable("down")] * 2, Blocked("unknown topic"))
    run_jobs({"orders": JobSpec(lambda: job)}, threading.Event(), drain=True)
    assert len(job.heard) == 4


def test_a_signal_that_a_jobs_thread_takes_stops_the_worker():
    stop, heard = threading.Event(), []

    def step():
        threading.Event().wait(0.05)  # The main thread is asleep by then.
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        heard.append(stop.wait(20))
        stop.set()
        return 0

    before = signal.signal(signal.SIGUSR1, lambda *_: stop.set())
    try:
        run_jobs({"orders": JobSpec(lambda: SimpleNamespace(step=step, close=int))}, stop, drain=False)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert heard == [True]
