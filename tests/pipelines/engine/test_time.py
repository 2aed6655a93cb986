"""Lag, timestamps and the purging of state."""

import shutil
import time

from headrace.clock import now_ms
from headrace.pipelines.engine.intake import Intake
from tests.events import event
from tests.site import eventually

TIDY = {"tidy_seconds": 0.1, "skew_ms": 0}


def trimmed(site, role):
    return any(site.cluster.starts(site.cluster.topic(site.topic(role)).partitions).values())


def test_a_partition_that_lags_by_more_than_the_window_still_has_its_duplicates_caught(site, monkeypatch):
    site.stream("dedupe: {window: 2s}")
    copies = [event(n) for n in range(50) for _ in range(4)]
    site.send(copies)
    follow = Intake.follow
    with monkeypatch.context() as patch:
        patch.setattr(
            Intake,
            "follow",
            lambda intake, at: follow(intake, {p: at[p] for p in at if p != (site.topic("raw"), 3)}),
        )
        with site.running(**TIDY):
            eventually(lambda: site.status()["duplicates"] == 100)
            time.sleep(3)
            site.send([event("late")], partition=0)
            eventually(lambda: site.status()["accepted"] == 51)
            time.sleep(1)
    assert not trimmed(site, "journal")
    site.drain(**TIDY)
    assert site.books() == (201, 51, 0, 150)


def test_state_and_inbox_are_trimmed_once_every_partition_has_passed_the_window(site):
    site.stream("dedupe: {window: 1s}")
    site.send([event(n) for n in range(20)])
    with site.running(**TIDY):
        eventually(lambda: trimmed(site, "journal") and trimmed(site, "inbox"))
        eventually(lambda: not any((site.root / ".headrace").glob("workers/test/*/events/*/*/*")))
        site.send([event(n) for n in range(20)] * 2)
        eventually(lambda: site.status()["duplicates"] == 20)
    assert site.books() == (60, 40, 0, 20)


def test_even_a_short_drain_trims_what_it_has_passed(site):
    site.stream("dedupe: {window: 1ms}")
    site.send([event(n) for n in range(20)])
    site.drain(skew_ms=0)
    assert trimmed(site, "journal")
    assert trimmed(site, "inbox")


def test_a_disk_from_before_the_journals_start_is_not_trusted(site):
    site.stream("dedupe: {window: 1h}")
    site.send([event(n) for n in range(20)])
    site.drain()
    shutil.copytree(site.root / ".headrace", site.root / "old")
    site.send([event(n) for n in range(20, 40)])
    site.drain()
    site.cluster.trim(site.cluster.ends(site.cluster.topic(site.topic("journal")).partitions))
    site.send([event(n) for n in range(40, 60)])
    site.drain()
    shutil.rmtree(site.root / ".headrace")
    shutil.move(site.root / "old", site.root / ".headrace")
    site.send([event(n) for n in range(60)])
    site.drain()
    assert site.books() == (120, 100, 0, 20)


def test_wild_timestamps_are_kept_and_purge_nothing(site):
    raw = site.create_topic("theirs", 4, {"message.timestamp.after.max.ms": str(2**62), "retention.ms": "-1"})
    site.stream(f"topics: {{raw: {raw}}}")
    stamps = {"old": 1_000_000_000_000, "now": now_ms(), "wild": 2**60}
    with site.running(**TIDY):
        for round in 1, 2:
            for id, stamp in stamps.items():
                site.send([event(id)] * 4, timestamp=stamp)
            eventually(lambda: site.status()["duplicates"] == 12 * round - 3)  # noqa: B023
            time.sleep(0.5)
    assert sorted(message.timestamp()[1] for message in site.read("validated")) == sorted(stamps.values())
    assert site.cluster.config(site.topic("validated"))["retention.ms"] == "-1"
