"""What became of each order, against what should have."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from confluent_kafka import murmur2

from chaos.checker import model
from chaos.checker.findings import Findings
from chaos.checker.history import History, Record
from chaos.checker.model import ACCEPTED, DUPLICATE, Arrival
from chaos.checker.wire import order_of

_PARTITIONS = 4
#: One rollout raises the greatest weight, and stays. The other caps amounts, and is rolled back.
_LOOSER_VERSION, _FIRST_MOST_WEIGHT = b"orders@1.2.0", 100
_WITHDRAWN_MOST_AMOUNT = 5_000


class Outcome(NamedTuple):
    attempt: int
    verdict: str
    record: Record


def rules_of(record: Record) -> list[str]:
    return sorted({one["rule"] for one in json.loads(record.headers["headrace.violations"])})


def check(history: History, findings: Findings) -> int:
    """Gives how many duplicates there should be."""
    arrivals = {one.send: one for one in map(model.arrival_of, history.topics["orders.raw"])}
    outcomes = _outcomes(history)
    limited = {send for send, own in outcomes.items() if own[0].verdict == "rate_limit"}
    passed = {send for send, own in outcomes.items() if own[0].verdict == ACCEPTED}
    due = model.verdicts(arrivals.values(), limited, passed)
    charged = [send for send, verdict in due.items() if verdict in (ACCEPTED, "rate_limit")]
    if not any(
        one.headers["headrace.contract"] == _LOOSER_VERSION for one in history.topics["orders.validated"]
    ):
        due |= {send: "maximum" for send, one in arrivals.items() if due[send] == ACCEPTED and _is_heavy(one)}
    for send, arrival in arrivals.items():
        if fault := _fault(arrival, due[send], outcomes.pop(send, ())):
            where = f"send {send}, at orders.raw:{arrival.record.partition}:{arrival.record.offset}"
            findings.add(fault[0], f"{where}, {fault[1]}")
    for send in outcomes:
        findings.add("altered", f"send {send} has an outcome, and is not in the raw topic")
    _check_order(history.topics["orders.validated"], arrivals, findings)
    _check_limit([arrivals[send] for send in charged], limited, findings)
    findings.counted.update(f"due {verdict}" for verdict in due.values())
    return findings.counted[f"due {DUPLICATE}"]


def _outcomes(history: History) -> dict[int, list[Outcome]]:
    outcomes = defaultdict(list)
    for record in history.topics["orders.quarantine"]:
        outcomes[record.send].append(Outcome(record.attempt, ",".join(rules_of(record)), record))
    for record in history.topics["orders.validated"]:
        outcomes[record.send].append(Outcome(record.attempt, ACCEPTED, record))
    for own in outcomes.values():
        if len(own) > 1:
            own.sort(key=lambda one: one.attempt)
    return outcomes


def _fault(arrival: Arrival, due: str, outcomes: Sequence[Outcome]) -> tuple[str, str] | None:
    """The first thing that is wrong with one send: its kind, and its description."""
    if not outcomes:
        return None if due == DUPLICATE else ("lost", f"has no outcome, where `{due}` is due")
    attempts, verdicts = [one.attempt for one in outcomes], [one.verdict for one in outcomes]
    if len(set(attempts)) < len(attempts) or ACCEPTED in verdicts[:-1]:
        return "doubled", f"has the outcomes {verdicts}, in the attempts {attempts}"
    if attempts[-1] >= len(attempts):
        return "lost", f"has outcomes only for the attempts {attempts}"
    if due == DUPLICATE and verdicts == [ACCEPTED]:
        return "doubled", "repeats an accepted record, and was accepted too"
    for outcome in outcomes:
        if not _is_fair(arrival, due, outcome):
            return "misjudged", f"got `{outcome.verdict}` in attempt {outcome.attempt}, where `{due}` is due"
        if not _is_intact(arrival, outcome):
            return "altered", f"left with another key, value, timestamp or home in attempt {outcome.attempt}"
    if due in (ACCEPTED, "minimum") and verdicts[-1] != ACCEPTED:
        return (
            "lost",
            f"is still in quarantine as `{verdicts[-1]}`, after the replay that should have freed it",
        )
    return None


def _is_fair(arrival: Arrival, due: str, outcome: Outcome) -> bool:
    order, headers = arrival.order, outcome.record.headers
    if due == "minimum" and "headrace.repaired" in headers:
        return outcome.verdict == ACCEPTED
    if due != ACCEPTED:
        return outcome.verdict == due
    too_heavy = _is_heavy(arrival) and headers["headrace.contract"] != _LOOSER_VERSION
    if outcome.verdict == "maximum":
        return too_heavy or (order.amount > _WITHDRAWN_MOST_AMOUNT and not outcome.attempt)
    return outcome.verdict == ACCEPTED and not too_heavy


def _is_heavy(arrival: Arrival) -> bool:
    return arrival.order.weight > _FIRST_MOST_WEIGHT


def _is_intact(arrival: Arrival, outcome: Outcome) -> bool:
    came, left, order = arrival.record, outcome.record, arrival.order
    if order and "headrace.repaired" in left.headers:
        same = order_of(left.value) == order._replace(amount=abs(order.amount))
    else:
        same = left.value == came.value
    if outcome.verdict == ACCEPTED:
        same &= (left.timestamp, left.partition) == (
            came.timestamp,
            murmur2(b"%d" % order.order_id, _PARTITIONS),
        )
    return same and left.key == came.key


def _check_order(validated: list[Record], arrivals: Mapping[int, Arrival], findings: Findings) -> None:
    """For one order from one raw partition. Replays come later."""
    reached: dict[tuple[int, int], int] = {}
    for record in validated:
        if (arrival := arrivals.get(record.send)) and arrival.order and not record.attempt:
            way, offset = (arrival.order.order_id, arrival.record.partition), arrival.record.offset
            if offset < reached.get(way, 0):
                findings.add("reordered", f"send {arrival.send} left after a later one of order {way[0]}")
            reached[way] = offset


def _check_limit(arrivals: Collection[Arrival], limited: Collection[int], findings: Findings) -> None:
    def cell(arrival: Arrival) -> tuple[int, int]:
        return arrival.order.customer, arrival.record.timestamp // model.WINDOW_MS

    refused = Counter(cell(one) for one in arrivals if one.send in limited)
    for own, came in Counter(map(cell, arrivals)).items():
        if refused.get(own, 0) != max(0, came - model.LIMIT):
            told = f"customer {own[0]} sent {came} in window {own[1]}, and {refused[own]} were over the limit"
            findings.add("limit", told)
