"""A worker seldom runs the cycle collector, so a batch in a reference cycle would stay in memory."""

import gc

from headrace.pipelines.processor.batch import RecordBatch
from tests.events import event
from tests.gate_driver import GateDriver


def test_a_batch_is_freed_without_the_cycle_collector_whatever_its_outcomes(tmp_path):
    def live():
        return sum(issubclass(type(one), RecordBatch) for one in gc.get_objects(0))

    driver = GateDriver(tmp_path).send(event(0)).drain()
    driver.send(*map(event, range(8)), event("bad", -1), b"junk")
    gc.collect(0)
    gc.disable()
    try:
        assert driver.drain().outcome_counts == (11, 8, 2, 1)
        assert live() == 0
    finally:
        gc.enable()
