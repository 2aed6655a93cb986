"""Commands from the inbox, with no broker."""

from dataclasses import replace

import pytest

from headrace.catalog.quarantine import HEAD, OpenSetHead
from headrace.contracts.home_key import home_partitions
from headrace.ops.status import _quarantine_by
from headrace.pipelines.gate.quarantine_commands import still_needed
from tests.events import event, rules_of
from tests.gate_driver import NOW, GateDriver
from tests.pipelines.gate.stages.test_transitions import HOME, life, step

DAY = 86_400_000


def counts(driver, *names):
    return tuple(driver.totals.counts.get(name, 0) for name in names)


def named(record):
    return dict(record.headers)


@pytest.mark.parametrize("most", [1, 100])
@pytest.mark.parametrize("id", ["", "primaryKey: true"])
def test_a_record_is_accepted_once_however_often_it_is_replayed(tmp_path, id, most):
    driver = GateDriver(tmp_path, id=id).send(event(1, -1), at=NOW - 5).drain()
    for _ in range(3):
        driver.command(driver.quarantine[0], value=event(1))
    driver.drain(most=most)
    assert counts(driver, "received", "replayed", "accepted", "quarantined", "duplicates") == (1, 1, 1, 1, 0)
    (accepted,) = driver.validated
    assert accepted.timestamp == NOW - 5
    assert named(accepted)["headrace.replayed"] == b"1"
    assert named(accepted)["headrace.replay-key"] == named(driver.quarantine[0])["headrace.replay-key"]
    assert driver.totals.by["producer"]["unnamed"]["recovered"] == 1


def test_a_replay_meets_every_rule_again_and_no_headers_pile_up(tmp_path):
    driver = GateDriver(tmp_path).send(event(1, -1), headers=[("trace", b"7")]).drain()
    for _ in range(3):
        driver.command(driver.quarantine[-1]).drain()
    names = [name for name, _ in driver.quarantine[-1].headers]
    assert len(names) == len(set(names))
    assert named(driver.quarantine[-1])["headrace.replayed"] == b"3"
    assert rules_of(driver.quarantine[-1].headers) == rules_of(driver.quarantine[0].headers)
    assert len({named(one)["headrace.replay-key"] for one in driver.quarantine}) == 1


def test_a_stale_command_does_not_replay_a_newer_attempt(tmp_path):
    driver = GateDriver(tmp_path).send(event(1, -1)).drain()
    driver.command(driver.quarantine[0]).drain().command(driver.quarantine[0], value=event(1)).drain()
    assert counts(driver, "replayed", "failed_again", "accepted") == (1, 1, 0)


def test_a_discarded_record_cannot_be_replayed(tmp_path):
    driver = GateDriver(tmp_path).send(event(1, -1)).drain()
    driver.command(driver.quarantine[0], "discard").command(driver.quarantine[0], value=event(1)).drain()
    assert counts(driver, "discarded", "replayed", "accepted") == (1, 0, 0)


def test_a_raw_producer_cannot_give_commands(tmp_path):
    driver = GateDriver(tmp_path, id="").send(event(1, -1)).drain()
    forged = driver.command(driver.quarantine[0], "discard").queues["inbox", 0].pop()
    driver.send(event(2), headers=forged.headers).drain()
    assert counts(driver, "received", "accepted", "discarded") == (2, 1, 0)
    assert set(named(driver.validated[0])) == {"headrace.contract"}


def test_an_old_replay_meets_the_copy_that_was_accepted_lately(tmp_path):
    driver = GateDriver(tmp_path).send(event(1, -1), event(2, -1)).drain()
    driver.now += 9 * DAY
    driver.send(event(1, 5), at=driver.now - 1).drain()
    driver.command(driver.quarantine[0], value=event(1, 5)).command(
        driver.quarantine[1], value=event(2)
    ).drain()
    driver.send(event(2), at=driver.now + 1).drain()
    assert [one["id"] for one in driver.accepted] == ["1", "2"]


def test_a_key_keeps_its_order_across_slots_and_its_state_lives_on_from_the_replay(tmp_path):
    (home,) = home_partitions([b"a"], 4)
    away = (home + 1) % 4
    driver = GateDriver(tmp_path, account=HOME, more=life())
    driver.send(step(1, "NEW", amount=-1), step(2, "PAID"), partition=away).drain()
    new, paid = driver.quarantine
    assert (new.partition, paid.partition) == (away, home)
    driver.now += DAY
    driver.command(new, value=step(1, "NEW"), via=[away, home]).command(paid, via=[away, home]).drain()
    driver.send(step(3, "SENT"), at=driver.now + 1).drain()
    assert [one["note"] for one in driver.accepted] == ["NEW", "PAID", "SENT"]


def test_the_open_set_is_renewed_so_that_it_neither_expires_nor_holds_other_state(tmp_path):
    driver = GateDriver(tmp_path).send(event(1, -1)).drain()
    assert still_needed(driver.transactions()[0], NOW + DAY) == NOW
    states = driver.transactions()
    (head,) = [out[0] for out in driver.gate.idle(states, NOW + 2 * DAY).outputs["open"] if out[1] == HEAD]
    assert OpenSetHead.unpack(head).summary == (1, NOW)
    driver.state[0] = states[0].changes  # All that was written before has expired.
    assert still_needed(driver.transactions()[0], NOW + DAY) == NOW + DAY
    assert driver.command(driver.quarantine[0], value=event(1)).drain().outcome_counts == (1, 1, 1, 0)


@pytest.mark.parametrize(("over", "expected"), [("quarantine", (4, 2, 2)), ("throttle", (4, 4, 0))])
def test_a_replay_pays_the_limits_of_its_own_time(tmp_path, env, over, expected):
    driver = GateDriver(
        tmp_path, f"rateLimits: [{{per: stream, limit: 2, window: 1s, action: {over}}}]", id=""
    )
    driver.limit_through(env.redis, env.prefix)
    for number in range(4):
        driver.send(event(number, -1), at=NOW - number * DAY).drain()
    for number, record in enumerate(driver.quarantine):
        driver.command(record, value=event(number))
    while driver.waiting:
        driver.step(driver.waiting)
        driver.now += 2_000
    assert counts(driver, "replayed", "recovered", "failed_again") == expected


def test_a_record_is_closed_under_the_contract_version_that_quarantined_it(tmp_path):
    driver = GateDriver(tmp_path).send(event(1, -1), event(2, -1), event(3, -1)).drain()
    stream = driver.gate.stream
    driver.gate = replace(
        driver.gate, stream=replace(stream, contract=replace(stream.contract, version="2.0.0"))
    )
    mended, unmended, dropped = driver.quarantine
    driver.command(mended, value=event(1)).command(unmended).command(dropped, "discard").drain()
    assert _quarantine_by(driver.totals.by["contract"]) == {
        "events@1.0.0": {"open": 0, "replay_success": 0.5},
        "events@2.0.0": {"open": 1, "replay_success": None},
    }
