"""The whole gate in every format, with one record type and with several."""

import hmac
import json

import pytest

from headrace.kafka import headers as h
from tests.format_streams import EMAIL
from tests.typed_streams import (
    AVRO,
    FORMATS,
    JSON_SCHEMA,
    LISTED,
    PROTOBUF,
    SECRET,
    TypedGateDriver,
    audited,
    noted,
    paid,
    placed,
    rule,
    shipped,
    write_version,
)

_KINDS = [pytest.param(one, id=one.name, marks=() if one is AVRO else pytest.mark.slow) for one in FORMATS]
pytestmark = pytest.mark.parametrize("kind", _KINDS)
either_layout = pytest.mark.parametrize("union", [False, pytest.param(True, marks=pytest.mark.slow)])

HOME = {"home": "order_id"}
GEOHASH = {"geohash": {"lat": "lat", "lon": "lon", "precision": 5}}
MASKED = {"masked": {"hash": ["email"]}}
HASH = hmac.digest(SECRET, EMAIL.encode(), "sha256").hex()
MOVES = {"placed": ["paid"], "paid": ["paid", "shipped"]}
LIFE = {
    "Placed": {"quality": [rule("life", transitions={"field": h.TYPE, "first": "placed", "moves": MOVES})]}
}
CENTS = {"up": {"cents": "amount * 100"}, "down": {"amount": "cents / 100"}}


def bare(kind, value):
    """Without the framing of a schema's first record."""
    return value[6 if kind is PROTOBUF else 5 :]


def test_one_type_is_checked_deduplicated_located_and_masked(tmp_path, kind):
    north = {"Placed": {"quality": [rule("north", check="lat > 0")]}}
    driver = TypedGateDriver(tmp_path, kind, ["Placed"], GEOHASH | MASKED, objects=north)
    driver.produce(placed(1), placed(1), placed(1, lon=1.0), placed(2, lat=-1.0), placed(3, lon=200.0))
    driver.send_json(placed(1), marked=True).produce(audited(4)).drain()
    assert driver.outcome_counts[:2] == (7, 1) and driver.outcome_counts[3] == 2
    assert {"id_conflict", "north", "geohash"} < {name for name, _ in driver.rejections}
    assert [one.value for one in driver.validated] == [driver.framed(placed(1))]
    assert [name for name, _ in driver.validated[0].headers] == [h.CONTRACT, h.GEOHASH]
    assert (driver.headers(h.GEOHASH), driver.read("masked")) == (["gcpsu"], [placed(1, email=HASH)])


def test_a_field_moves_only_as_its_transitions_allow(tmp_path, kind):
    moves = rule("route", transitions={"field": "status", "first": "sent", "moves": {"sent": ["home"]}})
    objects, pipeline = {"Shipped": {"quality": [moves]}}, HOME | {"dedupe": {"updates": "accept"}}
    for types, name in (["Shipped"], "route"), (LISTED, "shipped/route"):
        driver = TypedGateDriver(tmp_path, kind, types, pipeline, objects=objects)
        driver.produce(shipped(1, "home"), shipped(1), shipped(1, "home"), shipped(1, "lost")).drain()
        assert (driver.read(), driver.rejections) == (
            [shipped(1), shipped(1, "home")],
            [(name, "status")] * 2,
        )


@either_layout
def test_each_type_has_its_own_rules_identity_and_mask(tmp_path, kind, union):
    driver = TypedGateDriver(tmp_path, kind, LISTED, HOME | GEOHASH | MASKED, union=union)
    good = [placed(1), paid(1), noted(1), noted(1), shipped(1)]
    driver.produce(*good[:2]).produce(*good[2:], union=True)
    driver.produce(placed(1), union=True).produce(
        paid(1, amount=6), paid(1, 2, amount=-1), audited(1)
    ).drain()
    assert (driver.outcome_counts, driver.read()) == ((9, 5, 3, 1), good)
    assert driver.headers(h.TYPE) == ["placed", "paid", "noted", "noted", "shipped"]
    assert driver.headers(h.GEOHASH) == ["gcpsu", None, None, None, None]
    assert driver.read("masked") == [placed(1, email=HASH), *good[1:]]
    assert driver.totals.by["rule"].keys() == {"paid/id_conflict", "paid/minimum", "unknown_type"}


@pytest.mark.parametrize("most", [10**9, pytest.param(1, marks=pytest.mark.slow)])
def test_transitions_run_over_the_types_in_the_order_of_a_key(tmp_path, kind, most):
    driver = TypedGateDriver(tmp_path, kind, LISTED, HOME, objects=LIFE)
    for partition in range(4):
        order = partition + 10
        early, late = [paid(order), placed(order), shipped(order)], [paid(order, "again")]
        driver.produce(
            *early, noted(order), paid(order), placed(order), shipped(order), *late, partition=partition
        )
    driver.drain(most=most)
    assert (driver.outcome_counts, driver.rejections) == ((32, 16, 12, 4), [("life", h.TYPE)] * 12)
    for order in range(10, 14):
        own = [pair for pair in zip(driver.read(), driver.validated) if pair[0][1]["order_id"] == str(order)]  # noqa: B905
        assert [record for record, _ in own] == [placed(order), noted(order), paid(order), shipped(order)]
        assert len({output.partition for _, output in own}) == 1


@pytest.mark.parametrize("types", [["Placed"], LISTED], ids=["one", "several"])
def test_other_types_can_pass_in_order_and_are_never_masked(tmp_path, kind, types):
    driver = TypedGateDriver(tmp_path, kind, types, HOME | MASKED | {"otherTypes": "pass"})
    sent = [driver.framed(audited(7)), driver.framed(placed(7)), driver.framed(audited(7), union=True)]
    driver.send(*sent, key=b"7", partition=1).send(b"junk").send_json(audited(7), named=True, marked=True)
    assert [(one.value, one.partition) for one in driver.drain().validated] == [(one, 3) for one in sent]
    assert driver.headers(h.TYPE)[0].endswith("Audited")
    assert driver.rejections == [("framing", ""), ("unknown_type", "")]
    assert driver.read("masked") == [placed(7, email=HASH)]
    reader = driver.gate.stream.decoder(driver.gate.manifest.ids, driver.registry.schema, raw=False)
    decoded = reader.decode(sent, [one.headers for one in driver.validated])
    assert (decoded.rows.tolist(), sorted(decoded.others), decoded.violations) == ([1], [0, 2], {})


@either_layout
def test_plain_json_is_of_the_type_that_it_names_or_alone_fits(tmp_path, kind, union):
    driver = TypedGateDriver(tmp_path, kind, LISTED, HOME | MASKED | {"input": "json"}, union=union)
    both = "Noted", noted(1)[1] | shipped(1)[1]
    driver.send_json(placed(1), paid(1), both, ("", {"order_id": 1.5})).send_json(noted(1), named=True)
    driver.send_json(("shop.Audited", {}), ("Paid", paid(1, amount="x")[1]), named=True).drain()
    assert driver.headers(h.TYPE) == ["placed", "paid", "noted"]
    assert driver.rejections == [*[("unknown_type", "")] * 3, ("paid/type", "amount")]
    if kind is JSON_SCHEMA:
        assert driver.validated[0].value == json.dumps(placed(1)[1], indent=1).encode()
        assert json.loads(driver.outputs["masked"][0].value) == placed(1, email=HASH)[1]
    else:
        assert driver.read() == [placed(1), paid(1), noted(1)]
    assert driver.headers(h.REWRITTEN) == [None if kind is JSON_SCHEMA else "json"] * 3


def test_unframed_records_leave_as_they_came_and_a_tombstone_is_no_record(tmp_path, kind):
    pipeline = MASKED | {"input": "unframed", "tombstones": "pass"}
    driver = TypedGateDriver(tmp_path, kind, ["Placed", "Shipped"], pipeline)
    one, other = (bare(kind, driver.framed(record)) for record in (placed(1), shipped(1)))
    for value, name in (
        (one, b"placed"),
        (other, b"shipped"),
        (one, b"placed"),
        (None, b"placed"),
        (one, b"placed"),
    ):
        driver.send(value, key=b"1", headers=[(h.TYPE, name)])
    driver.send(b"\xff", key=b"1").drain()
    assert [record.value for record in driver.validated] == [one, other, None, one]
    masked, own = driver.outputs["masked"], driver.gate.stream.types[0]
    framed = own.mask.schema.prefix(driver.gate.manifest.of(own).masked.schema_id) + masked[0].value
    assert (kind.read(driver.client, own.mask.schema, framed), masked[2].value) == (
        placed(1, email=HASH)[1],
        None,
    )
    assert (driver.outcome_counts, driver.rejections) == ((6, 4, 1, 1), [("unknown_type", "")])


@pytest.mark.slow
@pytest.mark.parametrize("before", FORMATS, ids=lambda kind: f"from_{kind.name}")
def test_two_versions_convert_each_type_also_from_another_format(tmp_path, kind, before):
    previous = write_version(tmp_path, before, ["Placed", "Paid"]) | CENTS
    driver = TypedGateDriver(tmp_path, kind, ["Placed", "Paid", "Shipped"], HOME | MASKED, previous=previous)
    driver.send(*(driver.framed(one, kind=before) for one in (placed(1), paid(1), paid(1, 2, amount=-1))))
    driver.produce(paid(1, cents=500), paid(1, 3, cents=700), shipped(1), placed(1)).drain()
    assert (driver.outcome_counts, driver.rejections) == ((7, 4, 1, 2), [("paid/minimum", "amount")])
    assert driver.read("validated", before) == [placed(1), paid(1), paid(1, 3, amount=7)]
    assert driver.read("validated2") == [placed(1), paid(1, cents=500), paid(1, 3, cents=700), shipped(1)]
    assert driver.read("masked", before)[0] == driver.read("masked2")[0] == placed(1, email=HASH)


@pytest.mark.parametrize(
    "types", [["Paid"], pytest.param(["Paid", "Noted"], marks=pytest.mark.slow)], ids=len
)
@pytest.mark.parametrize("given", ["framed", "json"])
def test_a_record_tells_its_version_by_its_writer_or_its_fields(tmp_path, kind, types, given):
    previous = write_version(tmp_path, kind, types, union=True) | CENTS
    driver = TypedGateDriver(tmp_path, kind, types, HOME | {"input": given}, previous=previous, union=True)
    records = paid(1), paid(1, 2, cents=300), paid(1, cents=500)
    driver.send_json(*records) if given == "json" else driver.produce(*records, union=True)
    assert driver.drain().outcome_counts == (3, 2, 0, 1)
    assert driver.headers(h.CONVERTED, "validated") == [None, "orders@2.0.0"]
    assert driver.headers(h.CONVERTED, "validated2") == ["orders@1.0.0", None]


def test_a_running_stream_keeps_its_state_when_it_gains_types(tmp_path, kind):
    driver = TypedGateDriver(tmp_path, kind, ["Placed"], HOME).produce(placed(1)).drain()
    driver.apply(LISTED, HOME).produce(placed(1), placed(1, lon=2.0), shipped(1)).drain()
    assert (driver.outcome_counts, driver.rejections) == ((4, 2, 1, 1), [("placed/id_conflict", "order_id")])
    driver.apply(["Shipped"], HOME).produce(shipped(1)).drain()
    assert driver.outcome_counts == (5, 2, 1, 2)
