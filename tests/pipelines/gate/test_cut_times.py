"""A JSON time that is finer than its field's unit is not lost."""

import json

import pytest

from headrace.client import headers as h
from tests.desk import Desk
from tests.pipelines.gate.test_true_repeats import CONFLICT, DUPLICATE, schema
from tests.schemas.wire import MILLIS, array, record

TIMED = schema(
    {"name": "at", "type": ["null", MILLIS], "default": None},
    {"name": "stops", "type": array(record("Stop", at=[MILLIS, "boolean"])), "default": []},
    {"name": "next", "type": ["null", record("Link", sent=MILLIS, next=["null", "Link"])], "default": None},
)
FLAT = {**TIMED, "fields": TIMED["fields"][:-1]}
EXACT, EARLY, LATE = (f"2024-03-01T12:00:00.123{digits}Z" for digits in ("000", "001", "9"))


def timed(desk, id=1, **fields):
    value = json.dumps({"id": str(id), "amount": 1, **fields}).encode()
    return desk.send(value, headers=[(h.CONTENT_TYPE, b"application/json")])


def kept(desk):
    return [json.loads(dict(one.headers).get(h.UNKNOWN_FIELDS, b"{}")) for one in desk.drain().validated]


@pytest.mark.parametrize("more", [{}, {"coupon": "A"}])
def test_its_text_is_kept_in_the_header(tmp_path, more):
    desk = Desk(tmp_path, "home: key", schema=FLAT, id="")
    timed(desk, at=EXACT, **more)
    timed(desk, at=EARLY, stops=[{"at": LATE}, {"at": EXACT}, {"at": EARLY}], **more)
    timed(desk, **more)
    assert kept(desk) == [more, {"at": EARLY, "stops[].at.timestamp-millis": [LATE, EARLY], **more}, more]


def test_it_is_kept_where_a_type_recurs(tmp_path):
    desk = timed(Desk(tmp_path, schema=TIMED), next={"sent": EXACT, "next": {"sent": LATE}})
    assert kept(desk) == [{"next.sent": LATE}]


@pytest.mark.parametrize("reader", [FLAT, TIMED])
@pytest.mark.parametrize(
    ("pipeline", "unknown", "second", "books"),
    [
        ("", "allow", EARLY, DUPLICATE),
        ("", "allow", LATE, CONFLICT),
        ("", "allow", EXACT, CONFLICT),
        ("", "drop", LATE, DUPLICATE),
        ("dedupe: {ignore: [at]}", "allow", LATE, DUPLICATE),
    ],
)
def test_it_tells_two_records_apart(tmp_path, reader, pipeline, unknown, second, books):
    more = f"customProperties: [{{property: unknownFields, value: {unknown}}}]"
    desk = Desk(tmp_path, pipeline, schema=reader, more=more)
    assert timed(timed(desk, at=EARLY), at=second).drain().books == books
    assert kept(desk) == [{} if unknown == "drop" else {"at": EARLY}]


@pytest.mark.parametrize(("pipeline", "books"), [("", CONFLICT), ("dedupe: {ignore: [at]}", DUPLICATE)])
def test_the_next_stream_compares_it_unless_it_ignores_the_field(tmp_path, pipeline, books):
    first = timed(timed(Desk(tmp_path, schema=FLAT, id=""), at=EARLY), at=LATE).drain()
    second = Desk(tmp_path, pipeline, schema=FLAT)
    for one in first.validated:
        second.send(one.value, headers=one.headers)
    assert second.drain().books == books
