"""A small history is written out by hand, with nothing wrong. Each test then spoils it in one way."""

import io
import json
import struct
from collections import defaultdict
from pathlib import Path

import fastavro
import pytest
from confluent_kafka import murmur2

from chaos.checker import check
from chaos.checker.history import FAILED, SUCCEEDED, UNKNOWN, History, Record

SCHEMAS = Path(__file__).parents[2] / "chaos/workspace/schemas"
PREFIX = b"\0\0\0\0\1"
HERE = {"lat": 52.5, "lon": 13.4}
DRIVERS = [
    {"id": 0, "speed": 5, "event_time": 2_000, **HERE},
    {"id": 1, "speed": 5, "event_time": 2_001, **HERE},  # A millisecond too late for the first order.
    {"id": 2, "speed": 5, "event_time": 0, "lat": 52.503, "lon": 13.4},  # 334 m from it.
    {"id": 3, "speed": -1, "event_time": 0, **HERE},
]
CREATED, PAID, REPEAT, CONFLICT, ILLEGAL, MENDED, JUNK, LARGE, HEAVY, RACE_LOST, RACE_WON, GREEDY = range(12)
OVER = GREEDY + 25


def avro(name, value):
    buffer = io.BytesIO()
    fastavro.schemaless_writer(buffer, json.loads((SCHEMAS / f"{name}.avsc").read_text()), value)
    return PREFIX + buffer.getvalue()


def order(order_id, event, status="CREATED", **fields):
    usual = {"customer": order_id, "amount": 1, "currency": "EUR", "weight": 1, "event_time": 0}
    return {"order_id": order_id, "event": event, "status": status, **usual, **fields}


class Story:
    def __init__(self):
        self.topics, self.sent = defaultdict(list), []
        self.send(first := order(1, 1, **HERE), "accepted")
        self.send(order(1, 2, "PAID"), "accepted")
        self.send(first)
        self.send(first | {"amount": 2}, "id_conflict")
        self.send(order(1, 3, "CREATED"), "order_life")
        self.send(order(2, 4, amount=-7), "minimum")
        self.outcome(MENDED, "accepted", 1, avro("order", order(2, 4, amount=7)), repaired="true")
        self.send(b"junk", "framing")
        self.send(order(3, 5, amount=9_000), "maximum")
        self.outcome(LARGE, "accepted", 1)
        self.send(order(4, 6, weight=150), "maximum")
        self.outcome(HEAVY, "accepted", 1, contract="orders@1.2.0")
        self.send(order(5, 7), "id_conflict", partition=1)
        self.send(order(5, 7, amount=2), "accepted", partition=2)
        for n in range(26):
            self.send(order(100 + n, 100 + n, customer=-1), "accepted" if n < 25 else "rate_limit")
        self.notes = bytearray([*[SUCCEEDED] * (len(self.sent) - 1), UNKNOWN, UNKNOWN, FAILED])
        for driver in DRIVERS:
            self.add("drivers.raw", json.dumps(driver).encode())
        for driver in DRIVERS[:3]:
            self.add("drivers.validated", avro("driver", driver))
        self.add("drivers.quarantine", json.dumps(DRIVERS[3]).encode(), violations='[{"rule": "minimum"}]')
        self.match(first, DRIVERS[0])
        rules = {"id_conflict": 2, "maximum": 2, "order_life": 1, "minimum": 1, "framing": 1, "rate_limit": 1}
        self.enter(
            "orders", rules, received=37, accepted=31, quarantined=8, duplicates=1, replayed=3, recovered=3
        )
        self.enter("drivers", {"minimum": 1}, received=4, accepted=3, quarantined=1)
        self.enter("near", {}, received=34, matches=1)

    def add(self, topic, value, partition=0, send=None, **ours):
        headers = {f"headrace.{name}": str(text).encode() for name, text in ours.items()}
        headers |= {} if send is None else {"send": b"%d" % send}
        self.topics[topic].append(Record(partition, len(self.topics[topic]), 1, None, value, headers))

    def send(self, fields, verdict=None, partition=0):
        self.sent.append(fields)
        value = fields if isinstance(fields, bytes) else avro("order", fields)
        self.add("orders.raw", value, partition, len(self.sent) - 1)
        if verdict:
            self.outcome(len(self.sent) - 1, verdict)

    def outcome(self, send, verdict, attempt=0, value=None, **ours):
        value = value or self.topics["orders.raw"][send].value
        ours = {"contract": "orders@1.0.0", **ours, **({"replayed": attempt} if attempt else {})}
        if verdict == "accepted":
            self.add("orders.validated", value, murmur2(b"%d" % self.sent[send]["order_id"], 4), send, **ours)
        else:
            self.add("orders.quarantine", value, 0, send, violations=json.dumps([{"rule": verdict}]), **ours)

    def match(self, left, right, metres=0.0):
        self.add("near.matches", avro("order", left) + avro("driver", right)[5:] + struct.pack("<d", metres))

    def enter(self, name, rules, **counts):
        by = {"rule": {rule: {"quarantined": n} for rule, n in rules.items()}}
        self.add(f"{name}.ledger", json.dumps({"totals": {"counts": counts, "by": by}}).encode())

    def drop(self, send, *roles):
        for topic in (f"orders.{role}" for role in roles or ("validated", "quarantine")):
            self.topics[topic] = [record for record in self.topics[topic] if record.send != send]

    def rejudge(self, send, verdict, **how):
        self.drop(send)
        self.outcome(send, verdict, **how)

    def found(self):
        return set(check(History(self.topics, bytes(self.notes), len(DRIVERS))).wrong)


SPOILS = {
    "an accepted record is gone": ("lost", lambda s: s.drop(PAID)),
    "a refused record is gone": ("lost", lambda s: s.drop(JUNK)),
    "a repaired record stays in quarantine": ("lost", lambda s: s.drop(MENDED, "validated")),
    "a rollback leaves a record in quarantine": ("lost", lambda s: s.drop(LARGE, "validated")),
    "neither racer passes": ("lost", lambda s: s.drop(RACE_WON)),
    "a driver is gone": ("lost", lambda s: s.topics["drivers.validated"].pop()),
    "a record is accepted twice": ("doubled", lambda s: s.outcome(PAID, "accepted")),
    "a record is refused twice": ("doubled", lambda s: s.outcome(JUNK, "framing")),
    "a repeat passes": ("doubled", lambda s: s.outcome(REPEAT, "accepted")),
    "a replay passes twice": ("doubled", lambda s: s.outcome(LARGE, "accepted", 2)),
    "an order's events swap": ("reordered", lambda s: s.rejudge(CREATED, "accepted")),
    "drivers swap": ("reordered", lambda s: s.topics["drivers.validated"].reverse()),
    "a conflict passes": ("misjudged", lambda s: s.rejudge(CONFLICT, "accepted")),
    "an illegal move passes": ("misjudged", lambda s: s.rejudge(ILLEGAL, "accepted")),
    "both racers pass": ("misjudged", lambda s: s.rejudge(RACE_LOST, "accepted")),
    "a good record is refused": ("misjudged", lambda s: s.rejudge(PAID, "unknown_schema")),
    "one too many passes the limit": ("limit", lambda s: s.rejudge(OVER, "accepted")),
    "one too few passes the limit": ("limit", lambda s: s.rejudge(GREEDY, "rate_limit")),
    "a value changes": ("altered", lambda s: s.rejudge(PAID, "accepted", value=avro("order", order(1, 9)))),
    "an acknowledged send is missing": ("sends", lambda s: s.drop(REPEAT, "raw")),
    "a failed send is there": ("sends", lambda s: s.notes.__setitem__(PAID, FAILED)),
    "the connector skips an item": ("connector", lambda s: s.topics["drivers.raw"].pop()),
    "the connector repeats an item": ("connector", lambda s: s.add("drivers.raw", json.dumps(DRIVERS[0]))),
    "a pair is missing": ("pairs", lambda s: s.topics["near.matches"].clear()),
    "a pair comes twice": ("pairs", lambda s: s.match(s.sent[CREATED], DRIVERS[0])),
    "a pair is too far apart in time": ("pairs", lambda s: s.match(s.sent[CREATED], DRIVERS[1])),
    "a pair is too far apart in space": ("pairs", lambda s: s.match(s.sent[CREATED], DRIVERS[2], 333.6)),
    "a ledger miscounts": ("ledger", lambda s: s.enter("near", {}, received=34, matches=2)),
}


def test_a_history_with_nothing_wrong_passes():
    assert Story().found() == set()


@pytest.mark.parametrize("spoil", SPOILS)
def test_the_checker_notices_when(spoil):
    story, (kind, spoil) = Story(), SPOILS[spoil]
    spoil(story)
    assert kind in story.found()
