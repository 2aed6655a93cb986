"""A stream processor's states."""

from itertools import groupby

import pytest

from headrace.core.errors import Unreachable
from headrace.kafka.transactions import TransactionalProducer
from headrace.pipelines.processor.stream_processor import ProcessorState, StreamProcessor
from tests.events import event


def test_a_processor_cannot_read_before_its_state_is_restored():
    processor = object.__new__(StreamProcessor)
    processor.state = ProcessorState.RESTORING
    with pytest.raises(RuntimeError, match="cannot go from RESTORING to RUNNING"):
        processor._move_to(ProcessorState.RUNNING)


def test_a_failed_commit_takes_the_path_of_a_restart(deployment, monkeypatch):
    deployment.stream()
    deployment.send([event(1)])
    move_to, commit, states = StreamProcessor._move_to, TransactionalProducer.commit, []

    def noting(processor, state):
        move_to(processor, state)
        states.append(state.name)

    def failing_once(producer):
        if "RUNNING" in states and "UNASSIGNED" not in states:
            raise Unreachable("the reply was lost")
        commit(producer)

    monkeypatch.setattr(StreamProcessor, "_move_to", noting)
    monkeypatch.setattr(TransactionalProducer, "commit", failing_once)
    deployment.drain()
    path = [name for name, _ in groupby(name for name in states if name != "IDLE")]
    assert path == [*["RESTORING", "SEEKING", "RUNNING", "UNASSIGNED"] * 2, "CLOSED"]
    assert deployment.outcome_counts() == (1, 1, 0, 0)
