import json
from contextlib import closing

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, KafkaException, TopicPartition

from headrace.connectors import Checkpoint, Cursor
from headrace.connectors.runtime import task
from headrace.connectors.runtime.cursor_store import ConnectorState, CursorWriter
from headrace.connectors.runtime.task import ApiRetriesExhausted
from headrace.core.errors import Unreachable
from headrace.kafka import clients
from tests.connectors.deployed import (
    apply,
    connect,
    delete_group,
    events,
    fetch,
    ids_of,
    pages,
    raw_ids,
    tapped,
    until,
)
from tests.connectors.loopback import Answer
from tests.kafka_workspace import eventually


def halfway(deployment, serve):
    """Six of nine events are in, and the API works again."""
    table = events(9)
    server = serve(
        lambda asked: Answer(status=503) if asked.query.get("after") == "6" else pages(table)(asked)
    )
    handle = connect(deployment, server)
    with pytest.raises(ApiRetriesExhausted):
        fetch(deployment)
    server.answer = pages(table)
    return handle, table


def at(handle, token, **more):
    cursor = Cursor(query="q", checkpoint=Checkpoint(query="q", token=token), **more)
    return ConnectorState(topic_id=handle.raw_topic().id, cursor=cursor)


def reset_offsets(deployment, handle):
    place = TopicPartition(*handle.store.partition, 0)
    request = ConsumerGroupTopicPartitions(deployment.env.prefix + handle.store.group, [place])
    for answer in deployment.admin.alter_consumer_group_offsets([request]).values():
        answer.result()
    assert handle.store.committed() == (0, "")


def delete_records(deployment, handle):
    deployment.cluster.configure(handle.store.partition.topic, {"cleanup.policy": "delete"})
    eventually(lambda: deployment.cluster.config(handle.store.partition.topic)["cleanup.policy"] == "delete")
    deployment.cluster.trim({handle.store.partition: handle.store.end()})


@pytest.mark.parametrize("mishap", [delete_group, reset_offsets, delete_records])
def test_losing_either_copy_of_the_cursor_loses_and_repeats_nothing(deployment, serve, mishap):
    handle, table = halfway(deployment, serve)
    assert json.loads(handle.store.committed().metadata)["cursor"]["checkpoint"]["token"] == "6"
    handle.store.latest("")
    mishap(deployment, handle)
    fetch(deployment)
    assert raw_ids(deployment) == ids_of(table)
    offset, state = handle.store.latest(handle.raw_topic().id)
    assert handle.store.committed() == (offset, state.metadata())


def test_a_cursor_does_not_outlive_its_raw_topic(deployment, serve):
    handle, table = halfway(deployment, serve)
    with closing(CursorWriter(handle.store, handle.raw_topic())) as writer:
        deployment.delete_topic(deployment.topic("raw"))
        apply(deployment)
        with pytest.raises(Unreachable, match="made again"):
            writer.commit(writer.state, [(b'{"id": "late"}', None, 0, 0, [])])
    fetch(deployment)
    assert raw_ids(deployment) == ids_of(table)


def test_a_cursor_too_big_for_an_offset_is_kept_whole_and_offset_zero_is_committed(deployment, serve):
    handle = connect(deployment, serve(None))
    state = at(handle, "é" * 8_000, seen=bytes(24 * 8_000))
    with closing(CursorWriter(handle.store, handle.raw_topic())) as writer:
        writer.commit(state)
    assert handle.store.latest(state.topic_id) == (0, state)
    offset, metadata = handle.store.committed()
    assert offset == 0
    assert 0 < len(metadata.encode()) < 4_096


def test_a_fenced_writers_records_cursor_and_offset_are_aborted_before_the_next_reads(
    deployment, serve, monkeypatch
):
    handle, successors = connect(deployment, serve(None)), []

    def tap(name, call):
        if name == "commit_transaction" and first.offset is not None:
            successors.append(CursorWriter(handle.store, handle.raw_topic()))
        return call()

    monkeypatch.setattr(clients, "producer", tapped(tap))
    with closing(first := CursorWriter(handle.store, handle.raw_topic())):
        first.commit(kept := at(handle, "1"), [(b'{"id": "kept"}', None, 0, 0, [])])
        with pytest.raises(Unreachable, match="fenced"):
            first.commit(at(handle, "2"), [(b'{"id": "aborted"}', None, 0, 0, [])])
    assert successors[0].state == kept
    assert handle.store.committed() == (0, kept.metadata())
    assert raw_ids(deployment) == ["kept"]


def test_an_offset_that_cannot_be_read_is_not_taken_for_no_cursor(deployment, serve, monkeypatch):
    _, table = halfway(deployment, serve)
    monkeypatch.setattr(type(deployment.cluster), "committed", lambda *_, **__: {})
    fetch(deployment)
    assert raw_ids(deployment) == ids_of(table)


def test_a_commit_of_unknown_outcome_is_settled_from_kafka(deployment, serve, monkeypatch):
    table, outcomes = events(12), [None, "committed", "lost", None, "committed"]
    connect(deployment, serve(pages(table)))

    def tap(name, call):
        if name != "commit_transaction" or not (outcome := outcomes.pop(0)):
            return call()
        if outcome == "committed":
            call()
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT))

    monkeypatch.setattr(clients, "producer", tapped(tap))
    monkeypatch.setattr(task, "BATCH_ITEMS", 1)
    fetch(deployment)
    assert (outcomes, raw_ids(deployment)) == ([], ids_of(table))


def test_no_transaction_is_open_while_the_api_is_awaited(deployment, serve):
    table, visible = events(9), []

    def answer(asked):
        if asked.query.get("after") == "6":
            until(handle, items=6)
            visible.extend(raw_ids(deployment))
        return pages(table)(asked)

    handle = connect(deployment, serve(answer))
    fetch(deployment)
    assert visible == ids_of(table[:6])
