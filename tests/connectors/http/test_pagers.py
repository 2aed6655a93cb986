from itertools import islice

import pytest

from headrace.connectors import ItemIterator
from headrace.connectors.errors import BadReply, PagingLoop, RequestRefused, SnapshotExpired
from tests.connectors.loopback import Answer, by_offset, by_token, ids, in_turn, rows

TOKEN = {"style": "token", "path": "next", "param": "after"}


def walk(server, **keys):
    with ItemIterator(server.connector(**keys)) as items:
        return ids(items)


def test_a_short_or_empty_page_with_a_token_is_not_the_end(serve):
    server = serve(
        in_turn({"rows": rows(1), "next": "a"}, {"rows": [], "next": 0}, {"rows": rows(2), "next": ""})
    )
    assert walk(server, paging={**TOKEN, "size": 10}) == [1, 2]
    assert [asked.query.get("after") for asked in server.asked] == [None, "a", "0"]


def test_a_token_beside_has_more_false_is_not_more(serve):
    server = serve(in_turn({"rows": rows(1), "next": "a", "more": False}))
    assert walk(server, paging={**TOKEN, "hasMore": "more"}) == [1]
    assert len(server.asked) == 1


@pytest.mark.parametrize(("reply", "message"), [({"more": True}, "promises more"), ({}, "has no more")])
def test_a_walk_does_not_end_quietly_against_has_more(serve, reply, message):
    with pytest.raises(BadReply, match=message):
        walk(serve(in_turn({"rows": rows(1), **reply})), paging={**TOKEN, "hasMore": "more"})


def test_tokens_that_cycle_stop_the_walk_with_nothing_repeated_also_after_a_resume(serve):
    pages = {None: (1, "A"), "A": (2, "B"), "B": (3, "A")}
    server = serve(
        lambda asked: {"rows": rows((page := pages[asked.query.get("after")])[0]), "next": page[1]}
    )
    with ItemIterator(server.connector()) as items:
        assert ids(islice(items, 3)) == [1, 2, 3]
        with pytest.raises(PagingLoop):
            next(items)
    with ItemIterator(server.connector(), items.checkpoint()) as items, pytest.raises(PagingLoop):
        next(items)
    assert len(server.asked) == 3


def test_a_long_circle_of_tokens_is_noticed_too(serve):
    server = serve(lambda asked: {"rows": [], "next": (int(asked.query.get("after", 0)) + 1) % 50})
    with pytest.raises(PagingLoop):
        walk(server)


def test_an_api_that_ignores_the_offset_is_not_read_for_ever(serve):
    with pytest.raises(PagingLoop, match="same items"):
        walk(serve(in_turn({"rows": rows(1, 2)})), paging={"style": "offset"})


def test_an_offset_advances_by_what_came_when_the_server_clamps_the_size(serve):
    server = serve(by_offset(rows(*range(7))))
    assert walk(server, paging={"style": "offset", "size": 100}) == list(range(7))
    assert [asked.query for asked in server.asked] == [{"offset": n, "limit": "100"} for n in "0367"]


@pytest.mark.parametrize(
    ("paging", "asked"),
    [
        ({"style": "offset", "param": "startAt", "first": 1, "total": "n"}, ["startAt=1", "startAt=2"]),
        ({"style": "page_number", "first": 0, "totalPages": "n"}, ["page=0", "page=1"]),
    ],
)
def test_a_total_ends_the_walk(serve, paging, asked):
    server = serve(in_turn({"rows": rows(1), "n": 2}, {"rows": rows(2), "n": 2}))
    assert walk(server, paging=paging) == [1, 2]
    assert [each.target for each in server.asked] == [f"/rows?{query}" for query in asked]


def test_a_proxys_404_does_not_end_numbered_pages(serve):
    server = serve(in_turn({"rows": rows(1)}, Answer(b"<html>", 404, {"Content-Type": "text/html"})))
    with pytest.raises(RequestRefused, match="404"):
        walk(server, paging={"style": "page_number"})


@pytest.mark.parametrize("whole", [True, False])
def test_a_next_link_is_followed_unchanged_and_its_name_may_have_a_dot(serve, whole):
    target = "/rows?$skiptoken=a%2Fb+c%3D&x=1&x=2&flag"
    server = serve(None)
    link = server.url + target if whole else target
    server.answer = in_turn({"rows": rows(1), "@odata.nextLink": link}, {"rows": rows(2)})
    assert walk(
        server, query={"x": 0}, paging={"style": "next_url", "path": "@odata.nextLink", "size": 9}
    ) == [1, 2]
    assert [asked.target for asked in server.asked] == ["/rows?x=0&limit=9", target]


def test_the_link_header_is_read_as_its_standard_writes_it(serve):
    link = '</z>; title="a, <b>"; rel=prev, </rows?ids=1,2;3>; REL="next last"'
    server = serve(in_turn(Answer({"rows": rows(1)}, headers={"Link": link}), {"rows": rows(2)}))
    assert walk(server, paging={"style": "link_header"}) == [1, 2]
    assert server.asked[1].target == "/rows?ids=1,2;3"


def test_a_token_can_come_and_go_in_headers(serve):
    server = serve(in_turn(Answer({"rows": rows(1)}, headers={"X-Next": "a"}), {"rows": rows(2)}))
    assert walk(server, paging={"style": "token", "header": "x-next", "param": "X-Page", "in": "header"}) == [
        1,
        2,
    ]
    assert server.asked[1].headers["X-Page"] == "a"


def test_a_token_of_any_shape_goes_into_a_posts_body(serve):
    server = serve(in_turn({"rows": rows(1), "next": {"k": [2**70]}}, {"rows": rows(2)}))
    assert walk(server, body={"page": {"n": 5}}, paging={**TOKEN, "param": "page.after"}) == [1, 2]
    assert [asked.json for asked in server.asked] == [
        {"page": {"n": 5}},
        {"page": {"n": 5, "after": {"k": [2**70]}}},
    ]


def test_graphql_gets_its_token_as_a_variable(serve):
    def page(number, more):
        return {
            "data": {"edges": [{"node": {"id": number}}], "pageInfo": {"end": f"c{number}", "more": more}}
        }

    server = serve(in_turn(page(1, True), page(2, False)))
    paging = {**TOKEN, "path": "data.pageInfo.end", "hasMore": "data.pageInfo.more"}
    graphql = {"query": "query($after: String) { x }", "variables": {"team": "a"}}
    assert walk(server, graphql=graphql, items="data.edges[*].node", paging=paging) == [1, 2]
    assert server.asked[1].json == {"query": graphql["query"], "variables": {"team": "a", "after": "c1"}}


def test_a_compound_last_id_gets_past_rows_that_share_a_time(serve):
    table = [{"t": 5, "id": n} for n in range(7)]

    def answer(asked):
        after = (int(asked.query.get("t", 0)), int(asked.query.get("i", 0)))
        return {"rows": [row for row in table if (row["t"], row["id"]) >= after][:3]}

    assert walk(serve(answer), id=["t", "id"], paging={"style": "last_id", "param": ["t", "i"]}) == list(
        range(7)
    )


def test_a_snapshot_token_is_sent_from_the_first_resume_on_and_its_expiry_is_typed(serve):
    page = {"rows": rows(1, 2), "next": "a", "pit": "s1"}
    server = serve(lambda asked: Answer(status=410) if "after" in asked.query else page)
    connector = server.connector(snapshot={"path": "pit", "param": "pit"})
    with ItemIterator(connector) as items:
        next(items)
    with ItemIterator(connector, items.checkpoint()) as items:
        assert ids([next(items)]) == [2]
        with pytest.raises(SnapshotExpired):
            next(items)
    assert {asked.target for asked in server.asked[1:]} == {"/rows?pit=s1", "/rows?after=a&pit=s1"}


def test_rows_inserted_or_deleted_mid_walk_hide_nothing_from_a_keyset(serve):
    table = rows(*range(10, 30))
    with ItemIterator(serve(by_token(table)).connector()) as items:
        got = ids(islice(items, 4))
        table[:] = [*rows(1, 2), *table[5:15], *table[16:], *rows(99)]
        assert got + ids(items) == [*range(10, 25), *range(26, 30), 99]


def test_rows_inserted_mid_walk_are_not_repeated_by_offsets(serve):
    table = rows(*range(10, 30))
    with ItemIterator(serve(by_offset(table)).connector(paging={"style": "offset"})) as items:
        got = ids(islice(items, 10))
        table[:0] = rows(1, 2, 3, 4)
        assert got + ids(items) == list(range(10, 30))
