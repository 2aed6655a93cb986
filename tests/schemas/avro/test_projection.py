"""Which columns a batch makes, and in how many passes."""

import polars as pl
import pytest

from headrace.schemas.avro import walk
from headrace.schemas.envelope import frame
from tests.schemas.wire import WRITER_ID, array, decoder, from_avro, parse, record, write

SCHEMA = record(id="string", buyer=record("Buyer", name="string"), tags=array("string"))
VALUE = frame(WRITER_ID, write(SCHEMA, {"id": "a", "buyer": {"name": "b"}, "tags": ["c"]}))


def decoded(by, count=100):
    return by.decode([VALUE] * count, [None] * count)


def test_a_field_that_was_not_asked_for_raises_and_can_be_asked_for_later():
    batch = decoded(decoder(SCHEMA))

    with pytest.raises(pl.exceptions.ColumnNotFoundError):
        batch.columns(["buyer.name", "gone"]).select("id")

    assert set(batch.parts[0].stored.taken) == {"buyer"}
    assert batch.columns(["tags[]"]).row(0) == (["c"],)
    assert batch.frame.row(99) == ("a", {"name": "b"}, ["c"])
    assert batch.columns([]).height == 100


def test_what_earlier_batches_were_asked_for_takes_one_pass(monkeypatch):
    by, passes, kernel = decoder(SCHEMA), [], walk.walk
    monkeypatch.setattr(walk, "walk", lambda *given: passes.append(1) or kernel(*given))

    for count in 100, 100, 1_000:
        passes.clear()
        batch = decoded(by, count)
        batch.columns(["id"]), batch.columns(["tags"]), batch.fingerprints()

    assert len(passes) == 1


def test_all_fields_are_taken_out_only_while_batches_are_asked_for_all():
    by = decoder(SCHEMA)
    first = decoded(by)
    assert first.columns(["id"]).width < first.frame.width

    taken = [set(decoded(by).parts[0].stored.taken) for _ in range(2)]

    assert taken == [{"id", "buyer", "tags"}, {"id"}]


def test_recursive_fields_that_were_taken_out_in_different_passes_are_written_as_they_came():
    schema = record(n="int", left=["null", "Order"], right=["null", "Order"])
    trees = [{"n": 1, "left": {"n": 2, "left": {"n": 3}}, "right": {"n": 4}}, {"n": 5, "left": {"n": 6}}]
    batch = from_avro(schema, trees)

    batch.columns(["left"])

    [part] = batch.parts
    written = parse(schema).codec().write_columns(b"", part.records, part.type)
    assert written == [write(schema, tree) for tree in trees]
