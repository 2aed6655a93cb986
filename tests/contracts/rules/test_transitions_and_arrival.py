"""Our rules on moves and on arrival, as a contract states them."""

import polars as pl
import pytest

from headrace.contracts.rules.rule import ARRIVED
from headrace.contracts.workspace import Workspace
from headrace.core.errors import InvalidFiles
from tests.contracts.yaml_contracts import UTC_MS, broken, findings, load
from tests.events import SCHEMA, write_stream

HOUR, DAY = 3_600_000, 86_400_000
NOON = 20_000 * DAY + 12 * HOUR


def body(implementation, keys="description: any"):
    """The implementation is on line 14."""
    return f"""
        properties:
          - name: it
            {keys}
            quality:
              - type: custom
                engine: headrace
                implementation:
                  {implementation}
    """


@pytest.mark.parametrize(
    ("implementation", "complaint"),
    [
        ("transitions: {moves: {NEW: [PAYD]}}", "PAYD is not in the enum of it; did you mean PAID"),
        ("transitions: {moves: {OLD: [PAID]}}", "OLD is not in the enum"),
        ("transitions: {first: [], moves: {NEW: PAID}}", "first is empty"),
        ("transitions: {moves: {NEW: PAID}, lifetime: 30}", "not a length of time"),
        ("transitions: {moves: {NEW: PAID}, lifetme: 1d}", "did you mean lifetime"),
        ("transitions: {moves: {1: PAID}}", "put it in quotes"),
        ("transitions: {moves: {NEW: {PAID: SENT}}}", "expected a state"),
        ("transitions: {field: its, moves: {NEW: PAID}}", "did you mean it"),
        ("transitions: [NEW, PAID]", "needs moves"),
        ("transitions:", "needs moves"),
        ("transition: {moves: {NEW: PAID}}", "did you mean transitions"),
        ("arrival: {}", "needs a bound"),
        ("arrival: {maxAge: 1h}", "not a timestamp or date"),
    ],
)
def test_a_faulty_rule_is_reported_once_at_its_line(implementation, complaint):
    ((line, message),) = findings(
        body(implementation, "enum: [{value: NEW}, {value: PAID}]"), {"it": pl.String}
    )
    assert line == 14
    assert complaint in message


def test_states_may_be_numbers_and_any_may_come_first_unless_listed():
    (rule,) = load(body("transitions: {moves: {1: [2, 03], 2: []}}"), {"it": pl.Int32}).transitions
    assert (rule.moves, rule.first) == ({("1", "2"), ("1", "3")}, {"1", "2", "3"})


def test_states_are_checked_against_the_avro_enum(tmp_path):
    enum = {"name": "note", "type": ["null", {"type": "enum", "name": "Note", "symbols": ["NEW", "PAID"]}]}
    schema = SCHEMA | {"fields": [enum if one["name"] == "note" else one for one in SCHEMA["fields"]]}
    rule = "{type: custom, engine: headrace, implementation: {transitions: {moves: {NEW: PAYD}}}}"
    write_stream(tmp_path, note=f"quality: [{rule}]", schema=schema)
    with pytest.raises(
        InvalidFiles, match=r"odcs.yaml:14: PAYD is not in the Avro enum of note; did you mean"
    ):
        Workspace(tmp_path).streams()


@pytest.mark.parametrize(
    ("dtype", "timely", "untimely"),
    [
        (
            UTC_MS,
            [NOON - 2 * HOUR, NOON + HOUR, None],
            [NOON - 2 * HOUR - 1, NOON + HOUR + 1, 2**63 - 1, -(2**63)],
        ),
        (pl.Datetime("us", "UTC"), [NOON * 1000], [NOON]),
        (pl.Datetime("ms"), [NOON + 9 * HOUR], [NOON]),
        (pl.Date, [20_000], [19_999, 20_001, 2**31 - 1]),
    ],
)
def test_an_event_is_compared_with_its_arrival_on_its_own_clock(dtype, timely, untimely):
    frame = pl.DataFrame({"it": pl.Series(timely + untimely).cast(dtype), ARRIVED: NOON})
    zone = "" if dtype == pl.Date else "logicalTypeOptions: {defaultTimezone: Asia/Tokyo}"
    rule = body("arrival: {maxAge: 2h, maxAhead: 1h}", zone)
    assert broken(rule, frame) == [[]] * len(timely) + [["arrival it"]] * len(untimely)
