"""What a limit counts, on a real Redis and with no broker."""

import json
from collections import Counter
from dataclasses import replace

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import structs

from headrace.catalog.manifest import OffsetMove
from headrace.local.process import free_port
from tests.events import event, rules_of
from tests.gate_driver import NOW, GateDriver
from tests.kafka_workspace import eventually

MINUTE = 60_000
THREE = "{per: account, limit: 3, window: 1m}"


def events(ids, account="a"):
    return [event(f"{account}{n}", account=account) for n in ids]


def test_each_value_has_its_own_allowance_over_all_partitions(limited):
    driver = limited(THREE)
    for n in range(8):
        driver.send(*(event(f"{n}{a}", account=a) for a in ("a", "", None)), partition=n % 4)
    driver.drain(most=2)
    assert Counter(one["account"] for one in driver.accepted) == {"a": 3, "": 3, None: 3}
    assert driver.outcome_counts == (24, 9, 15, 0)
    assert json.loads(dict(driver.quarantine[0].headers)["headrace.violations"]) == [
        {"rule": "rate_limit", "field": "account", "message": "over the limit of 3 in 1m for this account"}
    ]


def test_unnamed_producers_share_a_bucket(limited):
    driver = limited("{per: producer, limit: 2, window: 1m}", id="")
    driver.send(*events(range(3)), headers=[("headrace.producer", b"shop")])
    driver.send(event("x"), headers=[("headrace.producer", b"")]).send(event("y"), event("z")).drain()
    assert sorted(one["id"] for one in driver.accepted) == ["a0", "a1", "x", "y"]


def test_invalid_and_over_limit_records_cost_nothing(limited):
    driver = limited("{per: stream, limit: 5, window: 1m}", THREE, id="")
    driver.send(
        *[event(n, -1, account="a") for n in range(9)], b"junk", *events(range(9)), *events(range(3), "b")
    )
    assert sorted(one["id"] for one in driver.drain().accepted) == ["a0", "a1", "a2", "b0", "b1"]
    assert rules_of(driver.quarantine[-1].headers) == [("rate_limit", "")]


def test_an_hours_backlog_that_kept_to_the_limit_passes_whole(limited):
    driver = limited(THREE)
    for n in range(180):
        driver.send(*events([n]), partition=n % 4, at=NOW - 60 * MINUTE + n * 20_000)
    assert driver.drain().outcome_counts == (180, 180, 0, 0)


def test_a_lagging_partition_gets_no_fresh_allowance(limited):
    driver = limited(THREE).send(*events(range(3))).send(*events(range(3, 6)), at=NOW + 90 * MINUTE).drain()
    driver.now += 90 * MINUTE
    driver.limiter.settle(NOW + MINUTE - 1)
    assert driver.send(*events([6]), partition=1).drain().outcome_counts == (7, 6, 1, 0)


@settings(
    max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.lists(st.tuples(st.sets(st.integers(0, 3), min_size=1), st.integers(1, 6), st.booleans()), max_size=8)
)
def test_a_redo_is_not_charged_again_whatever_its_bounds(limited, steps):
    driver = limited("{per: account, limit: 7, window: 1m}", id="")
    for n in range(24):
        driver.send(*events([n], "aab"[n % 3]), partition=n % 4)
    for partitions, most, commit in steps:
        if queues := [queue for queue in driver.waiting if queue[1] in partitions]:
            driver.step(queues, most, commit=commit)
    assert Counter(one["account"] for one in driver.drain().accepted) == {"a": 7, "b": 7}


def test_a_worker_that_lost_its_partition_charges_nothing_twice(limited):
    driver = limited(THREE, id="").send(*events(range(2))).drain(most=1)
    driver.offsets.clear()
    driver.send(*events(range(2))).step(driver.waiting, commit=False)
    assert driver.send(*events([2, 3])).drain().outcome_counts[2] == 1


def test_a_changed_limit_keeps_the_counts(limited, server, tmp_path):
    driver = limited(THREE, id="").send(*events(range(9)))
    driver.step(driver.waiting, 2)
    driver.step(driver.waiting, commit=False)
    raised = GateDriver(tmp_path, "rateLimits: [{per: account, limit: 5, window: 1m}]", id="")
    driver.gate = replace(driver.gate, stream=raised.gate.stream)
    assert driver.limit_through(server.url, driver.prefix).drain().outcome_counts == (9, 5, 4, 0)


def test_after_a_move_the_same_offsets_are_counted_afresh_in_their_own_windows(limited):
    driver = limited(THREE, id="").send(*events(range(3))).drain()
    driver.limiter.settle(NOW + 10 * MINUTE)
    driver.clear()
    driver.now, manifest = NOW + 20 * MINUTE, driver.gate.manifest
    driver.limiter.follow(
        structs.replace(manifest, moves=(*manifest.moves, OffsetMove(driver.now, "", "seek", ())))
    )
    driver.send(*events(range(2), "b")).drain()
    driver.limiter.settle(NOW + 15 * MINUTE)
    driver.send(*events(range(2, 5), "b")).send(*events(range(5, 8), "b"), at=NOW + MINUTE).drain()
    assert driver.outcome_counts == (8, 6, 2, 0)


def test_a_timestamp_in_a_dropped_window_or_the_future_counts_as_now(limited, server):
    driver = limited(THREE)
    driver.limiter.settle(NOW - 5 * MINUTE)
    driver.limit_through(server.url, driver.prefix)
    for n, at in enumerate([1, 10**12, NOW - 6 * MINUTE, NOW + 10**9, 2**62, -1]):
        driver.send(*events([n]), at=at)
    assert driver.drain(stamped=False).outcome_counts[1] == 3


def test_keys_are_prefixed_hold_no_values_and_go_once_settled(limited, server):
    driver, redis = limited("{per: account, limit: 3, window: 1s}"), server.client
    for n in range(600):
        driver.send(event(n, account="ada@example.com"), at=NOW - n * 1000)
    driver.drain()
    keys = redis.keys()
    assert len(keys) == 602
    assert all(key.startswith(driver.prefix.encode()) and redis.ttl(key) == -1 for key in keys)
    assert not any(b"example" in key + redis.dump(key) for key in keys)
    driver.limiter.settle(NOW + 1000)
    assert [key.rpartition(b":")[2] for key in redis.keys("*")] == [b"settled"]


def test_a_value_hashes_differently_in_each_stream(limited, server):
    for _ in range(2):
        limited(THREE).send(*events([1])).drain()
    assert len({field for key in server.client.keys("*account*") for field in server.client.hkeys(key)}) == 2


def test_a_batch_of_many_buckets_is_one_script(limited, server):
    driver = limited("{per: account, limit: 1, window: 1m}", "{limit: 9999, window: 1h}", id="")
    for _ in range(2):
        driver.send(*[event(n, account=str(n)) for n in range(9_000)]).drain()
    assert driver.outcome_counts == (18_000, 9_000, 9_000, 0)
    assert server.client.info("commandstats")["cmdstat_eval"]["calls"] == 2


def test_a_throttle_lets_so_many_leave_in_each_window_of_the_clock_and_rejects_none(limited):
    driver = limited("{per: stream, limit: 10, window: 1s, action: throttle}")
    for n in range(35):
        driver.send(event(n), event(f"bad{n}", -1), partition=n % 4, at=NOW - 90 * MINUTE + n * MINUTE)
    left = []
    while driver.waiting:
        for queue in driver.waiting * 3 + driver.waiting:
            if driver.queues[queue]:
                driver.step([queue])
        left.append(len(driver.validated))
        driver.now += 1000
    assert left[:3] == [10, 20, 30]
    assert driver.outcome_counts == (70, 35, 35, 0)
    assert driver.totals.by["rule"] == {"minimum": {"quarantined": 35}}
    assert driver.totals.by["producer"] == {"unnamed": {"accepted": 35, "quarantined": 35}}


def test_limits_hold_on_a_cluster_whose_first_node_has_none_of_the_slots(limited, servers):
    nodes = []
    for _ in range(2):
        bus = free_port()
        nodes.append(servers("--cluster-enabled", "yes", "--cluster-port", bus))
    seed, owner = nodes
    owner.client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
    seed.client.execute_command("CLUSTER MEET", "127.0.0.1", owner.port, bus)
    for node in nodes:
        eventually(lambda node=node: node.client.cluster("info")["cluster_state"] == "ok")
    for node in nodes:
        driver = limited(THREE, "{limit: 4, window: 1h}", url=node.url)
        assert driver.send(*events(range(5)), *events(range(5), "b")).drain().outcome_counts == (10, 4, 6, 0)
        driver.limiter.settle(NOW + 61 * MINUTE)
        assert len(owner.client.keys(f"{driver.prefix}*")) == 1


def test_each_record_of_a_pack_is_charged_once_however_the_pack_is_cut_and_repeated(limited, server):
    driver = limited("{per: stream, limit: 7, window: 1m}")
    driver.send(*events(range(10)), key=b"abc").step([("raw", 0)])
    while driver.waiting:
        driver.step(driver.waiting, most=4, commit=False)
        driver.limit_through(server.url, driver.prefix).step(driver.waiting, most=3)
    assert [one["id"] for one in driver.accepted] == [f"a{n}" for n in range(7)]
    assert driver.outcome_counts == (10, 7, 3, 0)
