"""Duplicates and refused records cost nothing, and a record that a limit refuses leaves no trace."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headrace.contracts.workspace import Workspace
from headrace.pipelines.limits.limiter import RateLimiter
from tests.events import event, rules_of
from tests.gate_driver import NOW
from tests.pipelines.gate.stages.test_transitions import HOME, MOVES, life, step
from tests.pipelines.gate.test_canary import refusals, start_canary

THREE = "{limit: 3, window: 1m}"
BATCHES = pytest.mark.parametrize("most", [1, 4, 1000])


def refused(driver):
    return Counter(rules_of(one.headers)[0][0] for one in driver.quarantine)


@BATCHES
def test_a_storm_of_retries_takes_no_room_from_new_records(limited, most):
    driver = limited(THREE)
    for partition in range(4):
        driver.send(*[event("a")] * 10, partition=partition)
    driver.drain(most=most).send(event("a", 2), event("b"), event("b"), event("c")).drain(most=most)
    assert sorted(one["id"] for one in driver.accepted) == ["a", "b", "c"]
    assert (driver.outcome_counts, refused(driver)) == ((44, 3, 1, 40), {"id_conflict": 1})


@BATCHES
def test_the_retry_of_a_rejected_record_is_new_and_that_of_an_accepted_one_a_duplicate(limited, most):
    driver = limited(THREE, account=HOME).send(*(event(id, account="a") for id in "abcdda"))
    driver.send(event("d", account="a"), at=NOW + 60_000).drain(most=most)
    assert [one["id"] for one in driver.accepted] == list("abcd")
    assert (driver.outcome_counts, refused(driver)) == ((7, 4, 2, 1), {"rate_limit": 2})


@BATCHES
def test_duplicates_do_not_use_up_a_throttle(limited, most):
    driver = limited("{limit: 3, window: 1m, action: throttle}", account=HOME)
    driver.send(*(event(id, account="a") for id in "aaaabbbbccccd"))
    for _ in range(15):
        driver.step(driver.waiting, most)
    assert driver.outcome_counts == (12, 3, 0, 9)
    driver.now += 60_000
    assert driver.drain().outcome_counts == (13, 4, 0, 9)


def test_a_tombstone_that_is_over_the_limit_forgets_nothing(limited):
    driver = limited("{limit: 1, window: 1m}", pipeline="tombstones: pass")
    driver.send(event("a"), None, key=b"a").send(event("a"), key=b"a", at=NOW + 60_000).drain(most=1)
    assert (driver.outcome_counts, refused(driver)) == ((3, 1, 1, 1), {"rate_limit": 1})


@settings(
    max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.lists(
        st.tuples(st.integers(0, 7), st.sampled_from(["NEW", "PAID", "SENT"]), st.booleans()), max_size=25
    ),
    st.integers(1, 30),
)
def test_verdicts_are_those_of_one_record_at_a_time(limited, records, most):
    driver = limited("{limit: 2, window: 1s}", account=HOME, more=life().replace("10s", "1h"))
    expected, known, state, used, window = Counter(), {}, None, Counter(), 0
    for id, asked, later in records:
        window += later and id < 3
        driver.send(step(id, asked), at=NOW + window * 1000)
        if id in known:
            expected["duplicate" if known[id] == asked else "id_conflict"] += 1
        elif asked not in MOVES.get(state, ()):
            expected["transitions"] += 1
        elif used[window] == 2:
            expected["rate_limit"] += 1
        else:
            known[id] = state = asked
            used[window] += 1
    driver.drain(most=most)
    assert [(int(one["id"]), one["note"]) for one in driver.accepted] == list(known.items())
    assert refused(driver) + Counter(duplicate=driver.outcome_counts[3]) == expected


def test_a_worker_that_is_overtaken_again_and_again_still_fills_the_window_exactly(limited, server):
    driver = limited("{limit: 20, window: 1m}", id="").send(*map(event, range(64)))
    charge = driver.gate.charge

    def overtaken(claims, passing):
        for key in server.client.keys("*:stream*"):
            (bucket, count), *_ = server.client.hgetall(key).items()
            taken.append(int(count) < 20)
            server.client.hincrby(key, bucket, int(taken[-1]))
        return charge(claims, passing)

    taken = []
    driver.step(driver.waiting, 1)
    driver.gate = replace(driver.gate, charge=overtaken)
    assert driver.drain().outcome_counts[1] + sum(taken) == 20
    assert sum(taken) > 3 and driver.outcome_counts[1] > 1


def test_a_limit_of_both_versions_is_no_difference_and_one_of_the_candidate_alone_is(
    limited, server, tmp_path
):
    both, own = "{per: account, limit: 2, window: 1h}", "{limit: 4, window: 1d}"
    driver = limited(both, account=HOME)
    manifest = driver.gate.manifest
    canary = start_canary(driver, tmp_path, f"rateLimits: [{both}, {own}]", account=HOME)
    limits = canary.candidate.gate.stream.pipeline.rate_limits
    assert limits == Workspace(tmp_path / "candidate").stream("events").pipeline.rate_limits[1:]
    charge = RateLimiter(limits, server.url, driver.prefix, manifest, lambda: NOW, "p").charge
    canary.candidate = replace(canary.candidate, gate=replace(canary.candidate.gate, charge=charge))
    driver.send(*(event(id, account="a") for id in (1, 1, 1, 1, 2, 3))).drain()
    driver.send(event(4, account="b"), event(5, account="b")).drain()
    assert refusals(driver) == [("rate_limit", None), ("rate_limit", "candidate:p")]
    assert driver.outcome_counts == (8, 3, 2, 3)
