import json
import logging
import threading
import time

import pytest

from headrace import kafka
from headrace.connectors import job, shift
from headrace.connectors.orders import reset, skip
from headrace.connectors.report import report
from headrace.errors import InvalidFiles, Refused
from tests.connectors.feeds import (
    apply,
    connect,
    events,
    fetch,
    fetching,
    ids_of,
    pages,
    raw_ids,
    tapped,
    until,
    write_connector,
)
from tests.connectors.loopback import Answer
from tests.events import event, rules_of

POLLING = "interval: 1h\nincremental: {field: revision, format: number}"


def test_items_go_home_with_their_headers_and_a_finished_walk_stays_finished(
    site, serve, caplog, monkeypatch
):
    monkeypatch.setattr(job, "_PROGRESS_SECONDS", 0)
    monkeypatch.setattr(shift, "BATCH_ITEMS", 1)
    caplog.set_level(logging.INFO, "headrace")
    connect(site, server := serve(pages(table := events(10))))
    site.drain()
    fetch(site)
    assert site.accepted_ids() == ids_of(table)
    assert len(server.asked) == 4
    assert not site.used("inbox")
    headers = [
        ("content-type", b"application/json"),
        ("headrace.producer", b"api"),
        ("headrace.version", b"1"),
    ]
    assert [message.headers() for message in site.read("raw")] == [headers] * 10
    assert "connector api: 6 items, at page 2" in caplog.text


@pytest.mark.parametrize("pipeline", ["", "dedupe: {version: revision}"])
def test_a_changed_row_is_accepted_or_else_the_user_was_told(site, serve, pipeline):
    table = [event("a", revision=1), event("b", revision=1)]
    connect(site, serve(pages(table)), POLLING, pipeline)
    told = "id_conflict" in " ".join(apply(site)["events"].notes)
    fetch(site)
    table[0] = event("a", 5, revision=2)
    site.drain()
    conflicts = [rules_of(message.headers()) for message in site.read("quarantine")]
    amounts = [one["amount"] for one in site.accepted() if one["id"] == "a"]
    assert raw_ids(site) == ["a", "a", "b"]
    expected = (False, [], [1, 5]) if pipeline else (True, [[("id_conflict", "id")]], [1])
    assert (told, conflicts, amounts) == expected


def test_two_copies_write_once_and_the_standby_takes_over(site, serve, monkeypatch):
    table, go_on, calls = events(30), threading.Event(), []

    def answer(asked):
        if asked.query.get("after") == "15":
            go_on.wait(30)
        return pages(table)(asked)

    feed = connect(site, serve(answer))
    monkeypatch.setattr(kafka, "producer", tapped(lambda name, call: calls.append(name) or call()))
    with fetching(site, "b"):
        with fetching(site, "a"):
            until(feed, items=15, workers=2)
            time.sleep(1.5)
        go_on.set()
        until(feed, health="finished")
    assert raw_ids(site) == ids_of(table)
    assert calls.count("init_transactions") <= 4


def test_a_drain_on_a_standby_has_the_holder_make_a_pass(site, serve):
    feed = connect(site, serve(pages(table := events(4))), "interval: 1h")
    with fetching(site, "a"):
        until(feed, passes=1)
        table.append(event("new"))
        fetch(site, "b")
        assert raw_ids(site) == ids_of(table)
        assert report(feed)["passes"] == 2


def test_skip_and_reset_steer_a_running_worker(site, serve):
    table = events(9)
    server = serve(
        lambda asked: Answer(status=400) if asked.query.get("after") == "3" else pages(table)(asked)
    )
    feed = connect(site, server)
    with fetching(site):
        until(feed, health="failed", items=3)
        with pytest.raises(Refused, match="name the token"):
            skip(feed, "broken")
        skip(feed, "broken", to="6")
        (gap,) = until(feed, health="finished")["gaps"]
        assert (gap["page"], gap["resumed"], raw_ids(site)) == ("3", "6", ids_of(table[:3] + table[6:]))
        server.answer = pages(table)
        reset(feed)
        until(feed, health="finished", items=9, gap_count=0)
        with pytest.raises(Refused, match="nothing holds api up"):
            skip(feed, "no need")
    assert raw_ids(site) == ids_of(table + table[:3] + table[6:])


def test_an_item_that_is_too_big_stops_the_connector_until_it_alone_is_skipped(site, serve):
    table = [*events(4), event("big", note="x" * 1_100_000), event("last")]
    feed = connect(site, serve(pages(table)))
    with pytest.raises(Refused, match=r'too small for item "big".*connector skip api'):
        fetch(site)
    skip(feed, "a scan")
    fetch(site)
    assert raw_ids(site) == ids_of(table[:4] + table[5:])
    now = until(feed, health="finished", items=5, gap_count=1)
    assert now["gaps"][0]["reason"].startswith('item "big"')


def test_a_worker_outlasts_an_outage_of_the_api(site, serve):
    feed = connect(site, server := serve(lambda asked: Answer(status=503)))
    with fetching(site):
        assert "503" in until(feed, health="waiting")["reason"]
        server.answer = pages(events(4))
        until(feed, health="finished", items=4, reason=None)


def test_a_drain_does_the_rest_and_exits_by_what_stopped_a_connector(site, serve):
    connect(site, serve(pages(table := events(4))))
    down = serve(lambda asked: Answer(status=503))
    write_connector(site.root, down, 'auth: {type: bearer, token: "${NO_SUCH_SECRET}"}', "other")
    apply(site)
    assert "NO_SUCH_SECRET" in site.command("run", "--drain", status=1).stderr
    assert site.accepted_ids() == ids_of(table)
    connectors = json.loads(site.command("status", "--json").stdout)["connectors"]
    assert {name: one["health"] for name, one in connectors.items()} == {"api": "finished", "other": "failed"}
    write_connector(site.root, down, name="other")
    assert "503" in site.command("run", "--drain", "--only", "connectors", status=3).stderr


def test_a_faulty_file_stops_its_connector_alone(site, serve):
    connect(site, serve(pages(table := events(4))))
    (site.root / "connectors/bad.yaml").write_text("stream: events\nurll: x\n")
    with pytest.raises(InvalidFiles, match=r"bad\.yaml:2"):
        fetch(site)
    assert raw_ids(site) == ids_of(table)


def test_an_unexpected_error_shows_as_failed_without_its_text(site, serve, monkeypatch):
    feed = connect(site, serve(pages(events(1))))
    monkeypatch.setattr(shift.Reader, "read", lambda *_, **__: int("hunter2"))
    with pytest.raises(Refused, match="unexpected ValueError"):
        fetch(site)
    assert "hunter2" not in until(feed, health="failed")["reason"]
