"""Only a true repeat is a duplicate, whichever schemas the two records met.

A JSON time that is finer than its field's unit is not lost.
"""

import json

import pytest

from headrace.kafka import headers as h
from headrace.schemas import fingerprints
from headrace.schemas.forms import FormOptions
from tests.events import SCHEMA, avro, event
from tests.gate_driver import NOW, GateDriver
from tests.schemas.wire import DATE, JSON, MANY, MILLIS, array, enum, record

DUPLICATE, CONFLICT = (2, 1, 0, 1), (2, 1, 1, 0)


def schema(*fields, **more):
    return {**SCHEMA, "fields": [*SCHEMA["fields"], *fields], **more}


def kind(*symbols):
    return schema({"name": "kind", "type": enum("SALE", "OTHER", *symbols, default="OTHER")})


def currency(default):
    return schema({"name": "currency", "type": "string", "default": default})


def party(*branches):
    return schema({"name": "party", "type": list(branches)})


def send(driver, writer, id=1, at=NOW, **fields):
    """A writer of None sends JSON."""
    if writer is None:
        return driver.send(json.dumps(event(id, **fields)).encode(), headers=JSON, at=at)
    known = {one.text: number for number, one in driver.schemas.items()}
    number = known.get(json.dumps(writer, separators=(",", ":"))) or driver.register(writer)
    return driver.send(avro(event(id, **fields), number, writer), at=at)


def upgraded(driver, root, pipeline="", **files):
    """A driver with other files, and the same state and counts."""
    later = GateDriver(root, pipeline, **files)
    later.state, later.totals, later.offsets = driver.drain().state, driver.totals, driver.offsets
    return later


SHOP, CRM = record("shop.Person", n="int"), record("crm.Person", n="int")
ALIASED = schema(aliases=["Placed", "Cancelled"])
COUPON = schema({"name": "coupon", "type": ["null", "string"], "default": None})
WIDE = kind("REFUND", "GIFT")

#: The reader; a first writer and record; a second; and what the two come to.
PAIRS = {
    "two symbols": (kind(), WIDE, {"kind": "REFUND"}, WIDE, {"kind": "GIFT"}, CONFLICT),
    "symbol and default": (kind(), kind(), {"kind": "OTHER"}, WIDE, {"kind": "GIFT"}, CONFLICT),
    "one symbol": (kind(), kind("GIFT"), {"kind": "GIFT"}, WIDE, {"kind": "GIFT"}, DUPLICATE),
    "writers' defaults": (SCHEMA, currency("EUR"), {}, currency("USD"), {}, CONFLICT),
    "one value": (SCHEMA, currency("EUR"), {}, currency("USD"), {"currency": "EUR"}, DUPLICATE),
    "a new field": (SCHEMA, SCHEMA, {}, currency("USD"), {}, DUPLICATE),
    "an old writer": (SCHEMA, currency("USD"), {}, SCHEMA, {}, DUPLICATE),
    "unknown keys": (SCHEMA, None, {"coupon": "A"}, None, {"coupon": "B"}, CONFLICT),
    "a key more": (SCHEMA, None, {}, None, {"coupon": "B"}, CONFLICT),
    "a null key": (SCHEMA, None, {}, None, {"coupon": None}, DUPLICATE),
    "keys in any order": (SCHEMA, None, {"a": 1, "b": [2.5]}, None, {"b": [2.5], "a": 1}, DUPLICATE),
    "huge numbers": (SCHEMA, None, {"a": 10**30}, None, {"a": 10**30 + 1}, CONFLICT),
    "JSON then Avro": (SCHEMA, None, {"coupon": "A"}, COUPON, {"coupon": "A"}, DUPLICATE),
    "Avro then JSON": (currency("EUR"), currency("EUR"), {}, None, {}, DUPLICATE),
    "namespaces": (SCHEMA, SCHEMA, {}, schema(namespace="other"), {}, CONFLICT),
    "two aliases": (ALIASED, schema(name="Placed"), {}, schema(name="Cancelled"), {}, CONFLICT),
    "a renamed type": (ALIASED, schema(name="Placed"), {}, SCHEMA, {}, DUPLICATE),
    "branches": (
        party(SHOP, CRM), party(SHOP, CRM), {"party": ("shop.Person", {"n": 1})},
        party(SHOP, CRM), {"party": ("crm.Person", {"n": 1})}, CONFLICT,
    ),
    "branches read as one": (
        party("null", SHOP), party(SHOP, CRM), {"party": ("shop.Person", {"n": 1})},
        party(SHOP, CRM), {"party": ("crm.Person", {"n": 1})}, CONFLICT,
    ),
    "a date and a number": (
        party(DATE, "long"), party(DATE, "long"), {"party": ("int", 5)},
        party(DATE, "long"), {"party": ("long", 5)}, CONFLICT,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", PAIRS)
def test_two_records_are_duplicates_only_if_they_say_the_same(tmp_path, name):
    reader, one, first, other, second, outcome_counts = PAIRS[name]
    driver = GateDriver(tmp_path, schema=reader)
    assert send(send(driver, one, **first), other, **second).drain().outcome_counts == outcome_counts

    driver.clear()  # By the columnar path, and in separate batches.
    for writer, fields in (one, first), (other, second):
        for id in range(4 * MANY):
            send(driver, writer, id, **fields)
        driver.drain()
    assert driver.outcome_counts == tuple(4 * MANY * count for count in outcome_counts)


@pytest.mark.parametrize(
    ("first", "second", "outcome_counts"),
    [
        (currency("EUR"), currency("USD"), CONFLICT),
        (currency("EUR"), currency("EUR"), DUPLICATE),
        (SCHEMA, SCHEMA, DUPLICATE),
    ],
)
def test_a_record_is_compared_by_its_values_when_the_readers_default_changes(
    tmp_path, first, second, outcome_counts
):
    driver = send(GateDriver(tmp_path, schema=currency("EUR")), first)
    assert (
        send(upgraded(driver, tmp_path, schema=currency("USD")), second).drain().outcome_counts
        == outcome_counts
    )


def test_a_repeat_is_known_after_the_schema_has_gained_its_unknown_key(tmp_path):
    driver = send(GateDriver(tmp_path), None, coupon="A")
    assert (
        send(upgraded(driver, tmp_path, schema=COUPON), None, coupon="A").drain().outcome_counts == DUPLICATE
    )


def test_an_unknown_key_may_hold_a_number_that_is_too_long_for_an_integer(tmp_path):
    value = b'{"id": "1", "amount": 1, "x": %be0}' % (b"1" * 5_000)
    driver = GateDriver(tmp_path).send(value, value, headers=JSON).drain()
    assert driver.outcome_counts == DUPLICATE
    assert dict(driver.validated[0].headers)["headrace.unknown-fields"] == b'{"x":%b}' % (b"1" * 5_000)


def test_keys_that_the_contract_drops_do_not_count(tmp_path):
    driver = GateDriver(tmp_path, more="customProperties: [{property: unknownFields, value: drop}]")
    assert send(send(driver, None, trace="A"), None, trace="B").drain().outcome_counts == DUPLICATE


def test_a_version_1_fingerprint_is_honoured_but_not_handed_on(tmp_path, monkeypatch):
    driver = GateDriver(tmp_path, "dedupe: {updates: accept}", schema=kind())
    with monkeypatch.context() as patch:
        version_1 = FormOptions(added_symbols=False, exact_branches=False)
        patch.setattr(
            fingerprints.Fingerprinter,
            "own",
            lambda self: (
                (part, basis, part.stored.digests(version_1))
                for part, basis in zip(self._decoded.parts, self._bases, strict=True)
            ),
        )
        send(driver, WIDE, kind="GIFT").drain()

    assert send(driver, WIDE, at=NOW + 1, kind="GIFT").drain().outcome_counts == DUPLICATE
    for later, symbol in enumerate(["SALE", "GIFT", "REFUND"], 2):
        send(driver, WIDE, at=NOW + later, kind=symbol).drain()
    assert driver.outcome_counts == (5, 4, 0, 1)


TIMED = schema(
    {"name": "at", "type": ["null", MILLIS], "default": None},
    {"name": "stops", "type": array(record("Stop", at=[MILLIS, "boolean"])), "default": []},
    {"name": "next", "type": ["null", record("Link", sent=MILLIS, next=["null", "Link"])], "default": None},
)
FLAT = {**TIMED, "fields": TIMED["fields"][:-1]}
EXACT, EARLY, LATE = (f"2024-03-01T12:00:00.123{digits}Z" for digits in ("000", "001", "9"))


def timed(driver, id=1, **fields):
    value = json.dumps({"id": str(id), "amount": 1, **fields}).encode()
    return driver.send(value, headers=[(h.CONTENT_TYPE, b"application/json")])


def kept(driver):
    return [json.loads(dict(one.headers).get(h.UNKNOWN_FIELDS, b"{}")) for one in driver.drain().validated]


@pytest.mark.parametrize("more", [{}, {"coupon": "A"}])
def test_its_text_is_kept_in_the_header(tmp_path, more):
    driver = GateDriver(tmp_path, "home: key", schema=FLAT, id="")
    timed(driver, at=EXACT, **more)
    timed(driver, at=EARLY, stops=[{"at": LATE}, {"at": EXACT}, {"at": EARLY}], **more)
    timed(driver, **more)
    assert kept(driver) == [more, {"at": EARLY, "stops[].at.timestamp-millis": [LATE, EARLY], **more}, more]


def test_it_is_kept_where_a_type_recurs(tmp_path):
    driver = timed(GateDriver(tmp_path, schema=TIMED), next={"sent": EXACT, "next": {"sent": LATE}})
    assert kept(driver) == [{"next.sent": LATE}]


@pytest.mark.parametrize("reader", [FLAT, TIMED])
@pytest.mark.parametrize(
    ("pipeline", "unknown", "second", "outcome_counts"),
    [
        ("", "allow", EARLY, DUPLICATE),
        ("", "allow", LATE, CONFLICT),
        ("", "allow", EXACT, CONFLICT),
        ("", "drop", LATE, DUPLICATE),
        ("dedupe: {ignore: [at]}", "allow", LATE, DUPLICATE),
    ],
)
def test_it_tells_two_records_apart(tmp_path, reader, pipeline, unknown, second, outcome_counts):
    more = f"customProperties: [{{property: unknownFields, value: {unknown}}}]"
    driver = GateDriver(tmp_path, pipeline, schema=reader, more=more)
    assert timed(timed(driver, at=EARLY), at=second).drain().outcome_counts == outcome_counts
    assert kept(driver) == [{} if unknown == "drop" else {"at": EARLY}]


@pytest.mark.parametrize(
    ("pipeline", "outcome_counts"), [("", CONFLICT), ("dedupe: {ignore: [at]}", DUPLICATE)]
)
def test_the_next_stream_compares_it_unless_it_ignores_the_field(tmp_path, pipeline, outcome_counts):
    first = timed(timed(GateDriver(tmp_path, schema=FLAT, id=""), at=EARLY), at=LATE).drain()
    second = GateDriver(tmp_path, pipeline, schema=FLAT)
    for one in first.validated:
        second.send(one.value, headers=one.headers)
    assert second.drain().outcome_counts == outcome_counts
