import json

from tests.desk import Desk
from tests.events import event, rules_of

LIFE = """\
      - id: life
        type: custom
        engine: headrace
        implementation: {transitions: {field: note, first: [new], moves: {new: [paid], paid: [sent]}}}
"""


def marks(desk, header="headrace.observed"):
    return [dict(one.headers).get(header, b"").decode() for one in desk.validated]


def test_what_breaks_a_rule_passes_marked_and_counted_apart_from_warnings(tmp_path):
    desk = Desk(
        tmp_path, "mode: observe\ngeohash: {lat: lat, lon: lon}", account="partitioned: true", more=LIFE
    )
    sent = [event(1, -1), event(2, 10**7), event(3, note="paid"), event(4, note="sent"), event(5, lat=99.0)]
    desk.send(*(one | {"account": "a"} for one in sent)).drain()
    assert marks(desk) == ["minimum", "", "life", "", "geohash"]
    assert marks(desk, "headrace.degraded") == ["", "modest", "", "", ""]
    assert (desk.books, desk.totals.counts["observed"]) == ((5, 5, 0, 0), 3)
    assert desk.totals.by["rule"]["minimum"] == {"observed": 1}
    assert desk.totals.by["rule"]["modest"] == {"degraded": 1}


def test_a_conflict_passes_and_its_repeat_is_a_duplicate(tmp_path):
    desk = Desk(tmp_path, "mode: observe").send(event(1, 1), event(1, 1), event(1, 2), event(1, 2)).drain()
    assert (marks(desk), desk.books) == (["", "id_conflict"], (4, 2, 0, 2))


def test_records_with_a_null_key_pass_and_repeat_nothing(tmp_path):
    desk = Desk(tmp_path, "mode: observe", id="", account="primaryKey: true")
    desk.send(event(1), event(1)).send(event(1), event(1), key=b"k").drain()
    assert (marks(desk), desk.totals.counts["incomplete"]) == (["required"] * 4, 4)


def test_what_cannot_be_decoded_is_still_quarantined(tmp_path):
    desk = Desk(tmp_path, "mode: observe").send(b"junk")
    desk.send(json.dumps(event(1, "many")).encode(), headers=[("content-type", b"application/json")]).drain()
    assert [rules_of(one.headers) for one in desk.quarantine] == [[("framing", "")], [("type", "amount")]]
