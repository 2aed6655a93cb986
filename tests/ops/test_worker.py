import threading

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
