"""A join that holds more than fits in memory."""

import random
from dataclasses import replace

import pytest

from headrace.pipelines.join import index
from headrace.pipelines.join.processor import ProximityJoin
from tests.pipelines.join.driver import JoinDriver, brute_force, spot


def give(monkeypatch, memory):
    process = ProximityJoin.process
    monkeypatch.setattr(
        ProximityJoin,
        "process",
        lambda stages, batch, states: process(stages, replace(batch, memory=memory), states),
    )


@pytest.mark.parametrize("in_order", [True, False])
def test_points_that_were_evicted_still_meet_their_partners(tmp_path, monkeypatch, in_order):
    give(monkeypatch, 16_000)
    monkeypatch.setattr(index, "SHORTEST_EVICTED", 4)
    monkeypatch.setattr(index, "_MOST_SPANS", 3)
    chance = random.Random(1)
    left, right = ([spot(n, chance.randrange(20_000_000)) for n in range(300)] for _ in "lr")
    driver = JoinDriver(tmp_path, grace="1d", within="2m").send("orders", left).send("drivers", right)
    driver.restart(in_order)
    for step in range(10_000):
        if not driver.waiting:
            break
        driver.step(driver.waiting, most=5)
        assert all(one.resident <= 20 for _, one in driver.stages._indexes.values())
        if step % 20 == 19:
            driver.restart(in_order)
    assert driver.counts["held"] >= 600
    assert driver.pairs == brute_force(left, right, 500, 120_000)


def test_small_records_that_meet_large_held_ones_make_no_more_matches_than_fit(tmp_path, monkeypatch):
    give(monkeypatch, 2**21)
    large, small = [spot(n, note="x" * 20_000) for n in range(10)], [spot(n) for n in range(30)]
    driver, sizes = JoinDriver(tmp_path).send("orders", large).drain().send("drivers", small), []
    while driver.waiting:
        driver.step(driver.waiting)
        sizes.append(driver.counts["matches"] - sum(sizes))
    assert max(sizes) * 20_000 < 2**21 / 3
    assert driver.pairs == brute_force(large, small, 500, 0)
