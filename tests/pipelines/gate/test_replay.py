"""Commands from the inbox, with no broker."""

from dataclasses import replace

import pytest

from headrace.client.homes import home_partitions
from headrace.ops.status import _quarantine_by
from headrace.pipelines.gate.cells import HEAD, Head
from headrace.pipelines.gate.open_set import still_needed
from tests.desk import NOW, Desk
from tests.events import event, rules_of
from tests.pipelines.gate.test_transitions import HOME, life, step

DAY = 86_400_000


def counts(desk, *names):
    return tuple(desk.totals.counts.get(name, 0) for name in names)


def named(record):
    return dict(record.headers)


@pytest.mark.parametrize("most", [1, 100])
@pytest.mark.parametrize("id", ["", "primaryKey: true"])
def test_a_record_is_accepted_once_however_often_it_is_replayed(tmp_path, id, most):
    desk = Desk(tmp_path, id=id).send(event(1, -1), at=NOW - 5).drain()
    for _ in range(3):
        desk.command(desk.quarantine[0], value=event(1))
    desk.drain(most=most)
    assert counts(desk, "received", "replayed", "accepted", "quarantined", "duplicates") == (1, 1, 1, 1, 0)
    (accepted,) = desk.validated
    assert accepted.timestamp == NOW - 5
    assert named(accepted)["headrace.replayed"] == b"1"
    assert named(accepted)["headrace.replay-key"] == named(desk.quarantine[0])["headrace.replay-key"]
    assert desk.totals.by["producer"]["unnamed"]["recovered"] == 1


def test_a_replay_meets_every_rule_again_and_no_headers_pile_up(tmp_path):
    desk = Desk(tmp_path).send(event(1, -1), headers=[("trace", b"7")]).drain()
    for _ in range(3):
        desk.command(desk.quarantine[-1]).drain()
    names = [name for name, _ in desk.quarantine[-1].headers]
    assert len(names) == len(set(names))
    assert named(desk.quarantine[-1])["headrace.replayed"] == b"3"
    assert rules_of(desk.quarantine[-1].headers) == rules_of(desk.quarantine[0].headers)
    assert len({named(one)["headrace.replay-key"] for one in desk.quarantine}) == 1


def test_a_stale_command_does_not_replay_a_newer_attempt(tmp_path):
    desk = Desk(tmp_path).send(event(1, -1)).drain()
    desk.command(desk.quarantine[0]).drain().command(desk.quarantine[0], value=event(1)).drain()
    assert counts(desk, "replayed", "failed_again", "accepted") == (1, 1, 0)


def test_a_discarded_record_cannot_be_replayed(tmp_path):
    desk = Desk(tmp_path).send(event(1, -1)).drain()
    desk.command(desk.quarantine[0], "discard").command(desk.quarantine[0], value=event(1)).drain()
    assert counts(desk, "discarded", "replayed", "accepted") == (1, 0, 0)


def test_a_raw_producer_cannot_give_commands(tmp_path):
    desk = Desk(tmp_path, id="").send(event(1, -1)).drain()
    forged = desk.command(desk.quarantine[0], "discard").queues["inbox", 0].pop()
    desk.send(event(2), headers=forged.headers).drain()
    assert counts(desk, "received", "accepted", "discarded") == (2, 1, 0)
    assert set(named(desk.validated[0])) == {"headrace.contract"}


def test_an_old_replay_meets_the_copy_that_was_accepted_lately(tmp_path):
    desk = Desk(tmp_path).send(event(1, -1), event(2, -1)).drain()
    desk.now += 9 * DAY
    desk.send(event(1, 5), at=desk.now - 1).drain()
    desk.command(desk.quarantine[0], value=event(1, 5)).command(desk.quarantine[1], value=event(2)).drain()
    desk.send(event(2), at=desk.now + 1).drain()
    assert [one["id"] for one in desk.accepted] == ["1", "2"]


def test_a_key_keeps_its_order_across_slots_and_its_state_lives_on_from_the_replay(tmp_path):
    (home,) = home_partitions([b"a"], 4)
    away = (home + 1) % 4
    desk = Desk(tmp_path, account=HOME, more=life())
    desk.send(step(1, "NEW", amount=-1), step(2, "PAID"), partition=away).drain()
    new, paid = desk.quarantine
    assert (new.partition, paid.partition) == (away, home)
    desk.now += DAY
    desk.command(new, value=step(1, "NEW"), via=[away, home]).command(paid, via=[away, home]).drain()
    desk.send(step(3, "SENT"), at=desk.now + 1).drain()
    assert [one["note"] for one in desk.accepted] == ["NEW", "PAID", "SENT"]


def test_the_open_set_is_renewed_so_that_it_neither_expires_nor_holds_other_state(tmp_path):
    desk = Desk(tmp_path).send(event(1, -1)).drain()
    assert still_needed(desk.overlays()[0], NOW + DAY) == NOW
    states = desk.overlays()
    (head,) = [out[0] for out in desk.gate.idle(states, NOW + 2 * DAY).outputs["open"] if out[1] == HEAD]
    assert Head.unpack(head).summary == (1, NOW)
    desk.state[0] = states[0].changes  # All that was written before has expired.
    assert still_needed(desk.overlays()[0], NOW + DAY) == NOW + DAY
    assert desk.command(desk.quarantine[0], value=event(1)).drain().books == (1, 1, 1, 0)


@pytest.mark.parametrize(("over", "expected"), [("quarantine", (4, 2, 2)), ("throttle", (4, 4, 0))])
def test_a_replay_pays_the_limits_of_its_own_time(tmp_path, env, over, expected):
    desk = Desk(tmp_path, f"rateLimits: [{{per: stream, limit: 2, window: 1s, action: {over}}}]", id="")
    desk.limit_through(env.redis, env.prefix)
    for number in range(4):
        desk.send(event(number, -1), at=NOW - number * DAY).drain()
    for number, record in enumerate(desk.quarantine):
        desk.command(record, value=event(number))
    while desk.waiting:
        desk.step(desk.waiting)
        desk.now += 2_000
    assert counts(desk, "replayed", "recovered", "failed_again") == expected


def test_a_record_is_closed_under_the_contract_version_that_quarantined_it(tmp_path):
    desk = Desk(tmp_path).send(event(1, -1), event(2, -1), event(3, -1)).drain()
    stream = desk.gate.stream
    desk.gate = replace(
        desk.gate, stream=replace(stream, contract=replace(stream.contract, label="events@2.0.0"))
    )
    mended, unmended, dropped = desk.quarantine
    desk.command(mended, value=event(1)).command(unmended).command(dropped, "discard").drain()
    assert _quarantine_by(desk.totals.by["contract"]) == {
        "events@1.0.0": {"open": 0, "replay_success": 0.5},
        "events@2.0.0": {"open": 1, "replay_success": None},
    }
