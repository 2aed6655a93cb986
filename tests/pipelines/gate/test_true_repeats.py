"""Only a true repeat is a duplicate, whichever schemas the two records met."""

import json

import pytest

from headrace.pipelines.gate import repeats
from headrace.schemas.digests import digests
from headrace.schemas.forms import FormOptions
from tests.desk import NOW, Desk
from tests.events import SCHEMA, avro, event
from tests.schemas.wire import DATE, JSON, MANY, enum, record

DUPLICATE, CONFLICT = (2, 1, 0, 1), (2, 1, 1, 0)


def schema(*fields, **more):
    return {**SCHEMA, "fields": [*SCHEMA["fields"], *fields], **more}


def kind(*symbols):
    return schema({"name": "kind", "type": enum("SALE", "OTHER", *symbols, default="OTHER")})


def currency(default):
    return schema({"name": "currency", "type": "string", "default": default})


def party(*branches):
    return schema({"name": "party", "type": list(branches)})


def send(desk, writer, id=1, at=NOW, **fields):
    """A writer of None sends JSON."""
    if writer is None:
        return desk.send(json.dumps(event(id, **fields)).encode(), headers=JSON, at=at)
    known = {one.text: number for number, one in desk.schemas.items()}
    number = known.get(json.dumps(writer, separators=(",", ":"))) or desk.register(writer)
    return desk.send(avro(event(id, **fields), number, writer), at=at)


def upgraded(desk, root, pipeline="", **files):
    """A desk with other files, and the same state and counts."""
    later = Desk(root, pipeline, **files)
    later.state, later.totals, later.offsets = desk.drain().state, desk.totals, desk.offsets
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
    reader, one, first, other, second, books = PAIRS[name]
    desk = Desk(tmp_path, schema=reader)
    assert send(send(desk, one, **first), other, **second).drain().books == books

    desk.clear()  # By the columnar path, and in separate batches.
    for writer, fields in (one, first), (other, second):
        for id in range(4 * MANY):
            send(desk, writer, id, **fields)
        desk.drain()
    assert desk.books == tuple(4 * MANY * count for count in books)


@pytest.mark.parametrize(
    ("first", "second", "books"),
    [
        (currency("EUR"), currency("USD"), CONFLICT),
        (currency("EUR"), currency("EUR"), DUPLICATE),
        (SCHEMA, SCHEMA, DUPLICATE),
    ],
)
def test_a_record_is_compared_by_its_values_when_the_readers_default_changes(tmp_path, first, second, books):
    desk = send(Desk(tmp_path, schema=currency("EUR")), first)
    assert send(upgraded(desk, tmp_path, schema=currency("USD")), second).drain().books == books


def test_a_repeat_is_known_after_the_schema_has_gained_its_unknown_key(tmp_path):
    desk = send(Desk(tmp_path), None, coupon="A")
    assert send(upgraded(desk, tmp_path, schema=COUPON), None, coupon="A").drain().books == DUPLICATE


def test_an_unknown_key_may_hold_a_number_that_is_too_long_for_an_integer(tmp_path):
    value = b'{"id": "1", "amount": 1, "x": %be0}' % (b"1" * 5_000)
    desk = Desk(tmp_path).send(value, value, headers=JSON).drain()
    assert desk.books == DUPLICATE
    assert dict(desk.validated[0].headers)["headrace.unknown-fields"] == b'{"x":%b}' % (b"1" * 5_000)


def test_keys_that_the_contract_drops_do_not_count(tmp_path):
    desk = Desk(tmp_path, more="customProperties: [{property: unknownFields, value: drop}]")
    assert send(send(desk, None, trace="A"), None, trace="B").drain().books == DUPLICATE


def test_a_version_1_fingerprint_is_honoured_but_not_handed_on(tmp_path, monkeypatch):
    desk = Desk(tmp_path, "dedupe: {updates: accept}", schema=kind())
    with monkeypatch.context() as patch:
        version_1 = FormOptions(added_symbols=False, exact_branches=False)
        patch.setattr(
            repeats.Fingerprinter,
            "own",
            lambda self: (
                (part, basis, digests(part.type, part.records, version_1))
                for part, basis in zip(self._decoded.parts, self._bases, strict=True)
            ),
        )
        send(desk, WIDE, kind="GIFT").drain()

    assert send(desk, WIDE, at=NOW + 1, kind="GIFT").drain().books == DUPLICATE
    for later, symbol in enumerate(["SALE", "GIFT", "REFUND"], 2):
        send(desk, WIDE, at=NOW + later, kind=symbol).drain()
    assert desk.books == (5, 4, 0, 1)
