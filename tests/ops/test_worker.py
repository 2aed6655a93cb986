import threading
from types import SimpleNamespace

from headrace.errors import Unreachable
from headrace.ops.worker import Duty, work


def test_a_waiting_job_logs_each_new_reason_and_does_not_repeat_itself(caplog):
    stop, reasons = threading.Event(), ["Redis is down", "Redis is down", "the disk is full"]

    def start():
        if len(reasons) == 1:
            stop.set()
        raise Unreachable(reasons.pop(0))

    work({"orders": Duty(start)}, stop, drain=False)
    assert caplog.messages == ["orders: waiting: Redis is down", "orders: waiting: the disk is full"]


def test_a_job_that_fails_while_stopping_is_closed_with_no_further_word_to_kafka():
    stop, reasons, heard = threading.Event(), ["first", "second"], []

    def step():
        if len(reasons) == 1:
            stop.set()
        raise Unreachable(reasons.pop(0))

    job = SimpleNamespace(step=step, say_waiting=heard.append, close=lambda: heard.append("closed"))
    work({"orders": Duty(lambda: job)}, stop, drain=False)
    assert heard == ["first", "closed"]
