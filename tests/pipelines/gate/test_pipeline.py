import json

import pygeohash
import pytest
from msgspec.structs import replace

from headrace.catalog import topic_configs
from headrace.contracts.home_key import HomeKeyExtractor
from headrace.contracts.validation import Validator
from tests.events import SCHEMA, avro, event, rules_of
from tests.gate_driver import NOW, DriverRecord, GateDriver

JSON = [("content-type", b"application/json")]
GEOHASH = "geohash: {lat: lat, lon: lon, precision: 6}"
LIMITS = topic_configs.limits_of(topic_configs.configs_by_role(2**20))


def test_an_avro_record_passes_byte_for_byte_by_way_of_the_inbox(tmp_path):
    headers = [("trace", b"\xff"), ("trace", None), ("headrace.producer", b"shop")]
    overlong = avro(event("x", 1), 1).replace(b"\x02x\x00\x02", b"\x02x\x00\x82\x00")
    driver = (
        GateDriver(tmp_path).send(overlong, key=b"\x00\xff", partition=0, at=12345, headers=headers).drain()
    )
    (record,) = driver.validated
    assert record.partition != 0
    assert (record.value, record.key, record.timestamp) == (overlong, b"\x00\xff", 12345)
    assert record.headers == [*headers, ("headrace.contract", b"events@1.0.0")]


@pytest.mark.parametrize(
    ("key", "partition"), [(b"21", 0), (b"foobar", 2), (b"a-little-bit-long-string", 0), (b"abc", 3)]
)
def test_a_record_leaves_where_javas_producer_would_put_its_home_key(tmp_path, key, partition):
    """The hashes are those of Apache Kafka's own test of murmur2."""
    by_field = GateDriver(tmp_path, account="partitioned: true").send(
        event(1, account=key.decode()), key=b"other", partition=1
    )
    by_key = GateDriver(tmp_path).send(event(1), key=key, partition=1)
    by_primary_key = GateDriver(tmp_path).send(event(key.decode()), partition=1)
    assert [driver.drain().validated[0].partition for driver in (by_field, by_key, by_primary_key)] == [
        partition
    ] * 3


def test_a_producer_cannot_forge_the_gates_headers(tmp_path):
    forged = [
        ("headrace.geohash", b"u33"),
        ("headrace.source", b"x:0:0"),
        ("headrace.format", b"9"),
        ("a", b"b"),
    ]
    driver = GateDriver(tmp_path).send(event(1), event(2, -1), headers=forged).drain()
    assert driver.validated[0].headers == [("a", b"b"), ("headrace.contract", b"events@1.0.0")]
    assert [value for name, value in driver.quarantine[0].headers if name == "headrace.source"] == [
        b"raw:0:1"
    ]
    assert driver.outcome_counts == (2, 1, 1, 0)


@pytest.mark.parametrize(
    ("arrived", "source", "kept"),
    [
        (b"5", b"t" * 249 + b":1:2", True),
        (b"5", b"t" * 10**6 + b":1:2", False),
        (b"5:raw", b"1:2", False),
        (b"5:", b":1:2", False),
    ],
    ids=["longest topic", "too long", "topic in the time", "no topic"],
)
def test_an_inbox_record_with_an_impossible_origin_counts_as_raw(tmp_path, arrived, source, kept):
    driver = GateDriver(tmp_path)
    headers = [("headrace.format", b"1"), ("headrace.arrived", arrived), ("headrace.source", source)]
    driver.queues["inbox", 0].append(DriverRecord(b"junk", None, 0, NOW, headers))
    (record,) = driver.drain().quarantine
    assert dict(record.headers)["headrace.source"] == (source if kept else b"inbox:0:0")


def test_json_leaves_as_avro_and_no_longer_says_that_it_is_json(tmp_path):
    driver = (
        GateDriver(tmp_path)
        .send(b'{"id": "1", "amount": 7, "extra": true}', headers=[*JSON, ("a", b"b")])
        .drain()
    )
    assert driver.validated[0].value == avro(event(1, 7), 1)
    assert driver.validated[0].headers == [
        ("a", b"b"),
        ("headrace.contract", b"events@1.0.0"),
        ("headrace.rewritten", b"json"),
        ("headrace.unknown-fields", b'{"extra":true}'),
    ]


def test_under_input_json_no_header_is_needed(tmp_path):
    assert GateDriver(tmp_path, "input: json").send(
        b'{"id": "1", "amount": 7}', b"{"
    ).drain().outcome_counts == (
        2,
        1,
        1,
        0,
    )


def test_a_conflict_found_at_home_is_quarantined_as_it_first_came(tmp_path):
    driver = GateDriver(tmp_path).send(event("abc"), partition=1)
    driver.send(b'{"id": "abc", "amount": 2}', partition=1, at=NOW - 7, headers=JSON).drain()
    (record,) = driver.quarantine
    headers = dict(record.headers)
    assert (record.value, record.partition, record.headers[0]) == (b'{"id": "abc", "amount": 2}', 3, JSON[0])
    assert (headers["headrace.source"], headers["headrace.timestamp"]) == (b"raw:1:1", b"%d" % (NOW - 7))


def test_a_quarantined_record_lists_every_rule_it_broke_once(tmp_path):
    driver = GateDriver(tmp_path, GEOHASH, account="required: true", note="required: true")
    row = b'{"id": "1", "amount": -1, "note": [], "lat": 91, "lon": 0}'
    driver.send(row, headers=[*JSON, ("origin-line", b"a.csv, line 7")]).drain()
    headers = driver.quarantine[0].headers
    assert sorted(rules_of(headers)) == [
        ("geohash", "lat"),
        ("minimum", "amount"),
        ("required", "account"),
        ("type", "note"),
    ]
    assert all("a.csv, line 7" in one["message"] for one in json.loads(dict(headers)["headrace.violations"]))
    assert driver.totals.by["missing"] == {"account": {"quarantined": 1}}


def test_a_warning_passes_the_record_marked_and_counted(tmp_path):
    driver = GateDriver(tmp_path).send(event(1, 10**7), event(1, 10**7), event(2)).drain()
    marks = {
        record["id"]: dict(out.headers).get("headrace.degraded")
        for record, out in zip(driver.accepted, driver.validated, strict=True)
    }
    assert marks == {"1": b"modest", "2": None}
    assert driver.totals.by["rule"] == {"modest": {"degraded": 1}}


def test_unknown_fields_pass_unless_the_contract_forbids_them(tmp_path):
    newer = {**SCHEMA, "fields": [*SCHEMA["fields"], {"name": "tag", "type": "string"}]}
    for more, outcome_counts in (
        ("", (3, 3, 0, 0)),
        ("customProperties: [{property: unknownFields, value: forbid}]", (3, 1, 2, 0)),
    ):
        driver = GateDriver(tmp_path, more=more)
        driver.send(event(1), avro(event(2, tag="x"), driver.register(newer), newer))
        assert (
            driver.send(b'{"id": "3", "amount": 1, "tag": "x"}', headers=JSON).drain().outcome_counts
            == outcome_counts
        )


def test_a_position_gets_its_cell_and_a_null_one_gets_none(tmp_path):
    places = [(57.64911, 10.40744), (90.0, 180.0), (-90.0, -180.0), (None, 1.0), (None, None)]
    driver = (
        GateDriver(tmp_path, GEOHASH, id="")
        .send(*(event(1, lat=lat, lon=lon) for lat, lon in places))
        .drain()
    )
    cells = [dict(record.headers).get("headrace.geohash") for record in driver.validated]
    assert cells == [b"u4pruy", pygeohash.encode(90, 180, 6).encode(), b"000000", None, None]


@pytest.mark.parametrize(
    ("lat", "lon", "field"),
    [(90.1, 0.0, "lat"), (0.0, -181.0, "lon"), (float("nan"), 0.0, "lat"), (None, 1e999, "lon")],
)
def test_an_impossible_position_is_a_violation(tmp_path, lat, lon, field):
    driver = GateDriver(tmp_path, GEOHASH).send(event(1, lat=lat, lon=lon)).drain()
    assert rules_of(driver.quarantine[0].headers) == [("geohash", field)]


@pytest.mark.parametrize("value", [b"", b"\0", b"not avro", b"\0\0\0\0\x09\x02", avro(event(1), 1) + b"\0"])
def test_a_batch_of_nothing_but_rubbish_is_quarantined_whole(tmp_path, value):
    driver = GateDriver(tmp_path, GEOHASH).send(value, key=b"k").drain()
    assert [(record.key, record.value) for record in driver.quarantine] == [(b"k", value)]


def test_a_record_too_big_to_write_again_is_quarantined_by_reference_and_not_remembered(tmp_path):
    driver = GateDriver(tmp_path).send(event(1, note="x" * 9_000_000), event(1)).drain()
    (record,) = driver.quarantine
    assert (record.value, rules_of(record.headers)) == (None, [("size", "")])
    assert int(dict(record.headers)["headrace.by-reference"]) > 9_000_000
    assert driver.outcome_counts == (2, 1, 1, 0)


def test_what_someone_elses_validated_topic_would_refuse_is_quarantined(tmp_path):
    driver = GateDriver(tmp_path, limits=replace(LIMITS, ahead_ms=3_600_000, needs_key=True))
    driver.send(event(1), key=b"1", at=NOW + 3_700_000).send(event(2)).send(event(3), key=b"3").drain(
        stamped=False
    )
    assert [rules_of(record.headers) for record in driver.quarantine] == [[("timestamp", "")], [("key", "")]]


def test_the_list_of_violations_is_bounded(tmp_path):
    wide = {
        **SCHEMA,
        "fields": SCHEMA["fields"] + [{"name": f"field_{n:0200}", "type": "int"} for n in range(400)],
    }
    driver = GateDriver(tmp_path, schema=wide).send(b"{}", headers=JSON).drain()
    listed = dict(driver.quarantine[0].headers)["headrace.violations"]
    assert len(listed) <= 64 * 1024
    assert len(json.loads(listed)) > 200


def test_outcomes_are_counted_by_producer_and_build(tmp_path):
    named = [("headrace.producer", b"shop"), ("headrace.build", b"7")]
    driver = GateDriver(tmp_path).send(event(1), event(1), event(2, -1), headers=named).send(event(3)).drain()
    counts = {"accepted": 1, "duplicates": 1, "quarantined": 1}
    assert driver.totals.by["producer"] == {"shop": counts, "unnamed": {"accepted": 1}}
    assert driver.totals.by["build"] == {"shop@7": counts}
    assert driver.totals.by["contract"] == {"events@1.0.0": {**counts, "accepted": 2}}


def test_labels_are_capped_and_still_add_up(tmp_path):
    driver = GateDriver(tmp_path)
    for number in range(200):
        driver.send(event(number), headers=[("headrace.producer", b"p%d" % number)])
    producers = driver.drain().totals.by["producer"]
    assert len(producers) == 65
    assert sum(counts.get("accepted", 0) for counts in producers.values()) == 200


LIFE = """\
      - id: life
        type: custom
        engine: headrace
        implementation: {transitions: {field: note, first: [new], moves: {new: [paid], paid: [sent]}}}
"""


def marks(driver, header="headrace.observed"):
    return [dict(one.headers).get(header, b"").decode() for one in driver.validated]


def test_what_breaks_a_rule_passes_marked_and_counted_apart_from_warnings(tmp_path):
    driver = GateDriver(
        tmp_path, "mode: observe\ngeohash: {lat: lat, lon: lon}", account="partitioned: true", more=LIFE
    )
    sent = [event(1, -1), event(2, 10**7), event(3, note="paid"), event(4, note="sent"), event(5, lat=99.0)]
    driver.send(*(one | {"account": "a"} for one in sent)).drain()
    assert marks(driver) == ["minimum", "", "life", "", "geohash"]
    assert marks(driver, "headrace.degraded") == ["", "modest", "", "", ""]
    assert (driver.outcome_counts, driver.totals.counts["observed"]) == ((5, 5, 0, 0), 3)
    assert driver.totals.by["rule"]["minimum"] == {"observed": 1}
    assert driver.totals.by["rule"]["modest"] == {"degraded": 1}


def test_a_conflict_passes_and_its_repeat_is_a_duplicate(tmp_path):
    driver = (
        GateDriver(tmp_path, "mode: observe").send(event(1, 1), event(1, 1), event(1, 2), event(1, 2)).drain()
    )
    assert (marks(driver), driver.outcome_counts) == (["", "id_conflict"], (4, 2, 0, 2))


def test_records_with_a_null_key_pass_and_repeat_nothing(tmp_path):
    driver = GateDriver(tmp_path, "mode: observe", id="", account="primaryKey: true")
    driver.send(event(1), event(1)).send(event(1), event(1), key=b"k").drain()
    assert (marks(driver), driver.totals.counts["incomplete"]) == (["required"] * 4, 4)


def test_what_cannot_be_decoded_is_still_quarantined(tmp_path):
    driver = GateDriver(tmp_path, "mode: observe").send(b"junk")
    driver.send(
        json.dumps(event(1, "many")).encode(), headers=[("content-type", b"application/json")]
    ).drain()
    assert [rules_of(one.headers) for one in driver.quarantine] == [[("framing", "")], [("type", "amount")]]


def test_the_validator_finds_what_the_stateless_stages_find(tmp_path):
    driver = GateDriver(tmp_path, GEOHASH)
    records = event(1), event(2, -1, lat=91.0, lon=0.0), event(3, 10**6), event(4, "many"), {"amount": 1}
    values = [json.dumps(record).encode() for record in records]
    validator = Validator(driver.gate.stream, home=HomeKeyExtractor.of(driver.gate.manifest.keys))
    result = validator.validate(values, [None] * len(values))
    driver.send(*values, headers=JSON).drain()
    errors = [[one[:2] for one in result.errors[position]] for position in sorted(result.errors)]
    assert errors == [rules_of(record.headers) for record in driver.quarantine]
    assert (sorted(result.errors), list(result.warnings), len(driver.validated)) == ([1, 3, 4], [2], 2)
    assert sorted(validator.validate(values, [None] * len(values), schema_only=True).errors) == [3, 4]
