"""Quarantine records, which are made a column at a time."""

import gc
import weakref
from functools import partial
from random import Random
from types import SimpleNamespace

import msgspec

from headrace.pipelines.gate.batch import GateBatch
from headrace.schemas.model.violations import Violation
from tests.events import event
from tests.gate_driver import GateDriver

_CHARACTERS = [*map(chr, range(40)), *'"\\/\x7f\x80é\u2028\ufffd\U0001f600']


def test_it_is_the_json_of_each_records_first_violation_of_each_rule_and_field(tmp_path):
    chance, driver = Random(1), GateDriver(tmp_path, id="")
    found = [
        (chance.randrange(30), Violation(chance.choice('a"'), chance.choice(["", "é"]), "".join(text)))
        for text in (chance.choices(_CHARACTERS, k=chance.choice([0, 9, 401])) for _ in range(80))
    ]
    expected = {}
    for position, (rule, field, message) in found:
        entry = {"rule": rule, "field": field, "message": message[:400] + " (\ufffd.csv)" * (position >= 20)}
        expected.setdefault(position, {}).setdefault((rule, field), entry)

    def reject(batch, _):
        for position, violation in found:
            batch.verdicts.reject(position, [violation])

    driver.send(*map(event, range(20))).send(*map(event, range(10)), headers=[("origin-line", b"\xff.csv")])
    driver.gate = SimpleNamespace(
        manifest=driver.gate.manifest, process=partial(driver.gate.process, canary=reject)
    )
    driver.drain()
    assert [dict(one.headers)["headrace.violations"] for one in driver.quarantine] == [
        msgspec.json.encode([*expected[position].values()]) for position in sorted(expected)
    ]


def test_a_batch_with_every_kind_of_output_is_freed_without_the_cycle_collector(tmp_path, monkeypatch):
    driver, batches, original = GateDriver(tmp_path), [], GateBatch.__post_init__
    monkeypatch.setattr(
        GateBatch, "__post_init__", lambda one: (batches.append(weakref.ref(one)), original(one))
    )
    gc.disable()
    try:
        driver.send(*(event(n, n - 3) for n in range(20))).drain()
        assert [one() for one in batches] == [None, None]
    finally:
        gc.enable()
