import pytest

from headrace.connectors import Api, ItemIterator
from headrace.connectors.errors import BadReply, CheckpointRefused, PagingLoop
from headrace.connectors.paging import position
from tests.connectors.loopback import Answer, by_token, ids, in_turn, one_pass, rows

TOKEN = {"style": "token", "path": "next", "param": "after"}
COUNTED = {"style": "page_number", "totalPages": "n"}
FLAGGED = {"style": "page_number", "hasMore": "more"}
TOTAL = {"style": "offset", "total": "n"}
FIRST = {"rows": rows(1), "n": 2, "more": True, "next": "a"}


def walk(server, paging):
    return ids(one_pass(Api(server.connector(paging=paging)))[0])


@pytest.mark.parametrize("wrong", [None, {**TOKEN, "path": "nxet"}])
def test_a_walk_that_finished_by_other_paging_asks_for_a_reset(serve, wrong):
    server = serve(by_token(rows(*range(7))))
    _, cursor = one_pass(Api(server.connector(paging=wrong)))
    with pytest.raises(CheckpointRefused, match="reset"):
        one_pass(Api(server.connector()), cursor)
    _, cursor = one_pass(Api(server.connector()))
    assert one_pass(Api(server.connector(paging={**TOKEN, "size": 5})), cursor)[0] == []


@pytest.mark.parametrize(("path", "told"), [("nxet", True), ("next", False)])
def test_a_path_that_the_first_reply_lacks_is_logged_with_its_keys(serve, caplog, path, told):
    walk(serve(by_token(rows(1))), {**TOKEN, "path": path})
    assert ("its keys are rows, next" in caplog.text) is told


@pytest.mark.parametrize(
    ("paging", "second"),
    [
        (COUNTED, Answer({}, 404)),
        (FLAGGED, Answer({}, 404)),
        ({**TOKEN, "hasMore": "more"}, Answer(status=204)),
        (TOTAL, {"rows": [], "n": 2}),
    ],
)
def test_a_walk_does_not_end_while_more_is_promised(serve, paging, second):
    with pytest.raises(BadReply, match=r"promise. more"):
        walk(serve(in_turn(FIRST, second, FIRST)), paging)


@pytest.mark.parametrize(
    ("paging", "second"),
    [(COUNTED, Answer({}, 404)), (FLAGGED, Answer({}, 404)), (TOTAL, {"rows": [], "n": 1})],
)
def test_a_list_that_has_shrunk_ends_early(serve, paging, second):
    assert walk(serve(in_turn(FIRST, second, {**FIRST, "n": 1, "more": False})), paging) == [1]


@pytest.mark.parametrize("key", ["id", "other"])
def test_an_ignored_offset_repeats_nothing_and_never_finishes_even_across_resumes(serve, key):
    connector = serve(in_turn({"rows": [{key: n} for n in range(600)], "n": 1200})).connector(paging=TOTAL)
    with ItemIterator(connector) as items:
        assert len(items.next_page()) == 600
    with ItemIterator(connector, items.checkpoint()) as items, pytest.raises(PagingLoop, match="param"):
        next(items)


def test_endless_empty_pages_stop_the_walk_and_has_more_lets_it_end(serve, monkeypatch):
    monkeypatch.setattr(position, "_MAX_EMPTY_PAGES", 5)
    server = serve(lambda asked: {"rows": [], "next": len(server.asked), "more": False})
    with ItemIterator(server.connector()) as items, pytest.raises(PagingLoop, match="hasMore"):
        next(items)
    with ItemIterator(server.connector(paging={**TOKEN, "hasMore": "more"}), items.checkpoint()) as items:
        assert list(items) == []
