"""The violations header, which is made a column at a time."""

from functools import partial
from random import Random
from types import SimpleNamespace

import msgspec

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
