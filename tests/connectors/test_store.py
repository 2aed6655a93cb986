import json
from contextlib import closing

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, KafkaException, TopicPartition

from headrace import kafka
from headrace.connectors import Checkpoint, Cursor, shift
from headrace.connectors.job import GaveUp
from headrace.connectors.saved import Saved
from headrace.connectors.writer import CursorWriter
from headrace.errors import Unreachable
from tests.connectors.feeds import (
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
from tests.site import eventually


def halfway(site, serve):
    """Six of nine events are in, and the API works again."""
    table = events(9)
    server = serve(
        lambda asked: Answer(status=503) if asked.query.get("after") == "6" else pages(table)(asked)
    )
    feed = connect(site, server)
    with pytest.raises(GaveUp):
        fetch(site)
    server.answer = pages(table)
    return feed, table


def at(feed, token, **more):
    cursor = Cursor(query="q", checkpoint=Checkpoint(query="q", token=token), **more)
    return Saved(topic_id=feed.raw_topic().id, cursor=cursor)


def reset_offsets(site, feed):
    place = TopicPartition(*feed.store.partition, 0)
    request = ConsumerGroupTopicPartitions(site.env.prefix + feed.store.group, [place])
    for answer in site.admin.alter_consumer_group_offsets([request]).values():
        answer.result()
    assert feed.store.committed() == (0, "")


def delete_records(site, feed):
    site.cluster.configure(feed.store.partition.topic, {"cleanup.policy": "delete"})
    eventually(lambda: site.cluster.config(feed.store.partition.topic)["cleanup.policy"] == "delete")
    site.cluster.trim({feed.store.partition: feed.store.end()})


@pytest.mark.parametrize("mishap", [delete_group, reset_offsets, delete_records])
def test_losing_either_copy_of_the_cursor_loses_and_repeats_nothing(site, serve, mishap):
    feed, table = halfway(site, serve)
    assert json.loads(feed.store.committed().metadata)["cursor"]["checkpoint"]["token"] == "6"
    feed.store.latest("")
    mishap(site, feed)
    fetch(site)
    assert raw_ids(site) == ids_of(table)
    offset, saved = feed.store.latest(feed.raw_topic().id)
    assert feed.store.committed() == (offset, saved.metadata())


def test_a_cursor_does_not_outlive_its_raw_topic(site, serve):
    feed, table = halfway(site, serve)
    with closing(CursorWriter(feed.store, feed.raw_topic())) as writer:
        site.delete_topic(site.topic("raw"))
        apply(site)
        with pytest.raises(Unreachable, match="made again"):
            writer.commit(writer.saved, [(b'{"id": "late"}', None, 0)])
    fetch(site)
    assert raw_ids(site) == ids_of(table)


def test_a_cursor_too_big_for_an_offset_is_kept_whole_and_offset_zero_is_committed(site, serve):
    feed = connect(site, serve(None))
    saved = at(feed, "é" * 8_000, seen=bytes(24 * 8_000))
    with closing(CursorWriter(feed.store, feed.raw_topic())) as writer:
        writer.commit(saved)
    assert feed.store.latest(saved.topic_id) == (0, saved)
    offset, metadata = feed.store.committed()
    assert offset == 0
    assert 0 < len(metadata.encode()) < 4_096


def test_a_fenced_writers_records_cursor_and_offset_are_aborted_before_the_next_reads(
    site, serve, monkeypatch
):
    feed, successors = connect(site, serve(None)), []

    def tap(name, call):
        if name == "commit_transaction" and first.offset is not None:
            successors.append(CursorWriter(feed.store, feed.raw_topic()))
        return call()

    monkeypatch.setattr(kafka, "producer", tapped(tap))
    with closing(first := CursorWriter(feed.store, feed.raw_topic())):
        first.commit(kept := at(feed, "1"), [(b'{"id": "kept"}', None, 0)])
        with pytest.raises(Unreachable, match="fenced"):
            first.commit(at(feed, "2"), [(b'{"id": "aborted"}', None, 0)])
    assert successors[0].saved == kept
    assert feed.store.committed() == (0, kept.metadata())
    assert raw_ids(site) == ["kept"]


def test_an_offset_that_cannot_be_read_is_not_taken_for_no_cursor(site, serve, monkeypatch):
    _, table = halfway(site, serve)
    monkeypatch.setattr(type(site.cluster), "committed", lambda *_, **__: {})
    fetch(site)
    assert raw_ids(site) == ids_of(table)


def test_a_commit_of_unknown_outcome_is_settled_from_kafka(site, serve, monkeypatch):
    table, outcomes = events(12), [None, "committed", "lost", None, "committed"]
    connect(site, serve(pages(table)))

    def tap(name, call):
        if name != "commit_transaction" or not (outcome := outcomes.pop(0)):
            return call()
        if outcome == "committed":
            call()
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT))

    monkeypatch.setattr(kafka, "producer", tapped(tap))
    monkeypatch.setattr(shift, "BATCH_ITEMS", 1)
    fetch(site)
    assert (outcomes, raw_ids(site)) == ([], ids_of(table))


def test_no_transaction_is_open_while_the_api_is_awaited(site, serve):
    table, visible = events(9), []

    def answer(asked):
        if asked.query.get("after") == "6":
            until(feed, items=6)
            visible.extend(raw_ids(site))
        return pages(table)(asked)

    feed = connect(site, serve(answer))
    fetch(site)
    assert visible == ids_of(table[:6])
