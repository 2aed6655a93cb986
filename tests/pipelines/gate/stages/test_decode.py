"""The rules check what a consumer will read, and a record that is rewritten loses nothing."""

import json
from decimal import Decimal

import pytest
from msgspec.structs import replace

from headrace.catalog import topic_configs
from headrace.contracts.display import RecordDisplay
from headrace.schemas.envelope import SCHEMA_HEADER, frame
from tests.events import SCHEMA, avro, event, rules_of, unframed
from tests.gate_driver import GateDriver
from tests.migrating import order
from tests.pipelines.gate.stages.test_convert import TwoVersionDriver
from tests.pipelines.gate.stages.test_dedupe_history import WIDE, kind, schema, send
from tests.schemas.wire import JSON, MANY, MICROS, MILLIS, array, decimal, enum, logical, record

UNKNOWN, REWRITTEN = "headrace.unknown-fields", "headrace.rewritten"
DROP = "customProperties: [{property: unknownFields, value: drop}]"


def checking(check):
    return f'      - {{id: check, type: custom, engine: headrace, implementation: {{check: "{check}"}}}}'


def field(name, type):
    return {"name": name, "type": type}


def counted(driver):
    return {path: counts["accepted"] for path, counts in driver.totals.by.get("unknown_field", {}).items()}


@pytest.mark.parametrize("count", [1, MANY])
@pytest.mark.parametrize(
    ("check", "passes"),
    [("kind IN ('SALE', 'OTHER')", False), ("kind <> 'OTHER'", False), ("kind <> 'SALE'", True)],
)
def test_a_rule_checks_the_writers_symbol_and_the_default_that_replaces_it(tmp_path, check, passes, count):
    driver = GateDriver(tmp_path, schema=kind(), more=checking(check))
    for id in range(count):
        send(driver, WIDE, id, kind="REFUND")
    driver.drain()

    assert [unframed(one.value, WIDE)["kind"] for one in driver.validated] == ["REFUND"] * count * passes
    assert [len(rules_of(one.headers)) for one in driver.quarantine] == [1] * count * (not passes)


def test_the_last_schema_id_header_decides_and_alone_leaves(tmp_path):
    driver, swapped = GateDriver(tmp_path), {**SCHEMA, "fields": [*SCHEMA["fields"]]}
    swapped["fields"][2:4] = field("revision", "int"), field("amount", "long")
    own, other = ((SCHEMA_HEADER, frame(id, b"")) for id in (1, driver.register(swapped)))
    value = avro(event(1, amount=5, revision=-5), 1)[5:]

    driver.send(value, headers=[own, other]).send(value, headers=[other, ("a", b"b"), own]).drain()

    assert [rules_of(one.headers) for one in driver.quarantine] == [[("minimum", "amount")]]
    [passed] = driver.validated
    assert (passed.value, passed.headers[:3]) == (value, [("a", b"b"), own, (REWRITTEN, b"headers")])


@pytest.mark.parametrize(
    ("read", "written", "value"),
    [
        (decimal(9, 2), decimal(9, 4), Decimal("12.5")),
        (array(decimal(9, 2)), array(decimal(5, 1)), [Decimal("12.5")]),
        (["null", MILLIS], MICROS, 7_000),
        (logical("time-micros"), logical("time-millis"), 7),
    ],
)
def test_another_scale_or_unit_leaves_under_the_pipelines_schema(tmp_path, read, written, value):
    reader, writer = schema(field("v", read)), schema(field("v", written))
    driver = GateDriver(tmp_path, schema=reader)
    sent = avro(event(1, v=value), driver.register(writer), writer)

    [passed] = driver.send(sent[5:], headers=[(SCHEMA_HEADER, sent[:5])]).drain().validated

    assert (passed.value[:5], unframed(passed.value, reader)) == (frame(1, b""), unframed(sent, writer))
    assert passed.headers == [("headrace.contract", b"events@1.0.0"), (REWRITTEN, b"avro")]


def test_the_same_scale_passes_byte_for_byte(tmp_path):
    driver, writer = (
        GateDriver(tmp_path, schema=schema(field("v", decimal(9, 2)))),
        schema(field("v", decimal(5, 2))),
    )
    sent = avro(event(1, v=Decimal("12.5")), driver.register(writer), writer)
    [passed] = driver.send(sent).drain().validated
    assert (passed.value, REWRITTEN in dict(passed.headers)) == (sent, False)


def test_rewritten_avro_keeps_the_fields_and_symbols_that_the_schema_lacks(tmp_path):
    reader = schema(field("v", decimal(9, 2)), field("kind", enum("OTHER", default="OTHER")))
    writer = schema(field("v", decimal(9, 1)), field("kind", enum("GIFT")), field("tax", decimal(4, 1)))
    driver = send(
        GateDriver(tmp_path, schema=reader), writer, v=Decimal(1), kind="GIFT", tax=Decimal("0.5")
    ).drain()

    assert json.loads(dict(driver.validated[0].headers)[UNKNOWN]) == {"kind": "GIFT", "tax": "0.5"}
    assert counted(driver) == {"tax": 1}


def test_json_keeps_its_unknown_keys_at_any_depth_and_through_the_inbox(tmp_path):
    items = field("items", array(record("Item", sku=("string", {"aliases": ["code"]}))))
    driver = GateDriver(tmp_path, schema=schema(items))
    given = [{"sku": "a", "code": "a"}, {"code": "b", "size": {"eu": 2**70}}, {"sku": "c", "code": "d"}]
    for id in range(8):
        send(driver, None, id, items=given, coupon=None)
    driver.drain()

    kept = {"coupon": None, "items": {"1": {"size": {"eu": 2**70}}, "2": {"code": "d"}}}
    assert driver.totals.counts["forwarded"]
    assert [json.loads(dict(one.headers)[UNKNOWN]) for one in driver.validated] == [kept] * 8
    assert {dict(one.headers)[REWRITTEN] for one in driver.validated} == {b"json"}
    assert counted(driver) == {"coupon": 8, "items[].size": 8, "items[].code": 8}


def test_unknown_keys_survive_a_replay(tmp_path):
    driver = GateDriver(tmp_path)
    [refused] = send(send(driver, None), None, coupon="A").drain().quarantine
    driver.now += 30 * 86_400_000
    assert dict(driver.command(refused).drain().validated[1].headers)[UNKNOWN] == b'{"coupon":"A"}'


@pytest.mark.parametrize(("more", "kept"), [("", [b'{"coupon":"A"}', b'{"coupon":"B"}']), (DROP, [None])])
def test_a_second_stream_keeps_them_unless_it_drops_them(tmp_path, more, kept):
    first, second = (
        GateDriver(tmp_path / "1", id=""),
        GateDriver(tmp_path / "2", "dedupe: {updates: accept}", more=more),
    )
    for one in send(send(first, None, coupon="A"), None, coupon="B").drain().validated:
        second.send(one.value, headers=one.headers)
    assert [dict(one.headers).get(UNKNOWN) for one in second.drain().validated] == kept


def test_a_contract_can_drop_them(tmp_path):
    driver = send(GateDriver(tmp_path, more=DROP), None, coupon="A").drain()
    assert UNKNOWN not in dict(driver.validated[0].headers)
    assert counted(driver) == {}


def test_a_key_that_is_data_is_kept_but_not_named_and_no_value_is_shown(tmp_path):
    keys = {"ann@example.com": 1, "+44 20 7946 0958": 2, "line2": 3}
    driver = send(GateDriver(tmp_path), None, **keys).drain()
    headers, stream = driver.validated[0].headers, driver.gate.stream

    assert counted(driver) == {"*": 1, "line2": 1}
    assert RecordDisplay(stream).headers(headers)[UNKNOWN] == "***"
    assert json.loads(RecordDisplay(stream, revealed=True).headers(headers)[UNKNOWN]) == keys


def test_the_header_counts_towards_a_records_size(tmp_path):
    limits = replace(topic_configs.limits_of(topic_configs.configs_by_role(2**20)), validated_bytes=6_000)
    driver = GateDriver(
        tmp_path, limits=limits, schema=schema({"name": "pad", "type": "string", "default": "x" * 3_000})
    )
    send(send(driver, None, 1), None, 2, more="y" * 3_000).drain()
    assert (len(driver.validated), rules_of(driver.quarantine[0].headers)) == (1, [("size", "")])


def test_a_header_whose_name_is_data_is_not_named_where_records_are_personal(tmp_path):
    display = RecordDisplay(GateDriver(tmp_path, note="tags: [pii]").gate.stream)
    assert display.headers([("ann@example.com", b"1"), ("trace", b"1")]) == {"***": "***", "trace": "***"}


@pytest.mark.parametrize(("again", "outcome_counts"), [({"coupon": "A"}, (2, 1, 0, 1)), ({}, (2, 1, 1, 0))])
def test_unknown_keys_go_to_both_major_versions_and_count_across_them(tmp_path, again, outcome_counts):
    driver = TwoVersionDriver(tmp_path).run()
    for sent in order("a", total_amount=119) | {"coupon": "A"}, order("a", net_amount=100) | again:
        driver.send(json.dumps(sent).encode(), headers=JSON).drain()
    assert driver.outcome_counts == outcome_counts
    assert [dict(one.headers)[UNKNOWN] for one in driver.validated + driver.v2] == [b'{"coupon":"A"}'] * 2
    assert counted(driver) == {"coupon": 1}
