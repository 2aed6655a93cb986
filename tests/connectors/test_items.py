from decimal import Decimal

import pytest

from headrace.connectors import ItemIterator
from headrace.connectors.config.paths import find
from headrace.connectors.errors import BadReply
from tests.connectors.loopback import Answer, in_turn

ITEM = rb'{"id":"35E876","big":9007199254740993123456789,"exact":0.10000000000000000000000010,"far":1e400}'


def read(serve, item, **keys):
    server = serve(in_turn(Answer(b'{"rows": [%b]}' % item) if isinstance(item, bytes) else {"rows": [item]}))
    with ItemIterator(server.connector(**keys)) as items:
        return next(items)


@pytest.mark.parametrize("keys", [{}, {"fields": {name: name for name in ("id", "big", "exact", "far")}}])
def test_ids_stay_text_and_numbers_keep_every_digit(serve, keys):
    item = read(serve, ITEM, key="id", **keys)
    assert (item.key, item.value) == (b"35E876", ITEM)
    assert item.json()["exact"] == Decimal("0.1000000000000000000000001")


def test_half_an_emoji_does_not_cost_the_page(serve):
    assert read(serve, rb'["\ud83d\ude00 \ud83d", "\\ud83d", "\uDE00"]').json() == [
        "😀 \ufffd",
        r"\ud83d",
        "\ufffd",
    ]


def test_fields_are_mapped_from_nested_paths_and_a_missing_one_is_null(serve):
    quake = {"id": 7, "geometry": {"coordinates": [1, 2]}, "p": {"net": "ci"}}
    fields = {"at": {"lon": "geometry.coordinates[0]", "lat": "geometry.coordinates[1]"}, "mag": "p.mag"}
    item = read(serve, quake, fields=fields, key=["p.net", "id"])
    assert (item.key, item.json()) == (b'["ci",7]', {"at": {"lon": 1, "lat": 2}, "mag": None})


@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("a.b", 1),
        ('["a.b"]', 2),
        ("$.x.y.z", 3),
        ("list[-1].n", 5),
        ("list.0.n", 4),
        ("list[*].n", [4, 5]),
        ("list[2]", None),
        ("a.b.c", None),
    ],
)
def test_paths_reach_into_lists_and_names_with_dots(path, found):
    assert find({"a": {"b": 1}, "a.b": 2, "x.y": {"z": 3}, "list": [{"n": 4}, {"n": 5}]}, path) == found


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"id": "uuid"}, "no item has uuid"),
        ({"incremental": {"field": "tme"}}, "no item has tme"),
        ({"incremental": {"field": "time"}}, "correct incremental.format"),
        ({"items": "row"}, r"no list at row \(its keys are rows\)"),
    ],
)
def test_a_path_that_does_not_fit_the_reply_is_named(serve, keys, message):
    with pytest.raises(BadReply, match=message):
        read(serve, {"id": 1, "time": 5}, **keys)
