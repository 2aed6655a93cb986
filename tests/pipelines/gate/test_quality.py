"""What counts against completeness and the violation rate."""

import pytest

from tests.desk import Desk
from tests.events import avro, event


def counts(desk):
    return tuple(desk.totals.counts.get(name, 0) for name in ("received", "incomplete", "waived"))


@pytest.mark.parametrize("value", [b"junk", b"", None, avro(event(1), 99), avro(event(1), 1)[:-2]])
def test_a_record_that_does_not_decode_is_incomplete_once(tmp_path, value):
    desk = Desk(tmp_path).send(value, event(2), event(3, -1)).drain()
    assert counts(desk) == (3, 1, 0)
    desk.command(desk.quarantine[0]).drain()
    assert (counts(desk), desk.totals.counts["failed_again"]) == ((3, 1, 0), 1)


@pytest.mark.parametrize(
    ("value", "incomplete"),
    [
        (b"{", 1),
        (b'{"amount": 1}', 1),
        (b'{"id": [], "amount": 1}', 1),
        (b'{"id": "1", "amount": 1, "lat": []}', 0),
    ],
)
def test_json_is_complete_if_its_required_fields_can_be_read(tmp_path, value, incomplete):
    desk = Desk(tmp_path, "input: json").send(value).drain()
    assert (counts(desk), len(desk.quarantine)) == ((1, incomplete, 0), 1)


def test_a_tombstone_that_passes_is_complete(tmp_path):
    desk = Desk(tmp_path, "tombstones: pass").send(None, b"junk", key=b"1").drain()
    assert counts(desk) == (2, 1, 0)


def test_an_observed_record_counts_once_wherever_it_arrives_and_as_a_duplicate_too(tmp_path):
    desk = Desk(tmp_path, "mode: observe", account="required: true")
    for partition in range(4):
        desk.send(event(1), event(2, -1, account="a"), event(3, account="a"), partition=partition)
    assert (counts(desk.drain()), desk.books) == ((12, 4, 8), (12, 3, 0, 9))
