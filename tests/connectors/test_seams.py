import random

import pytest

from headrace.connectors import Api, Reader
from tests.connectors.loopback import by_offset, ids, one_pass


@pytest.mark.parametrize("style", ["offset", "page_number"])
@pytest.mark.parametrize("seed", range(6))
def test_edits_and_deletions_hide_no_row_from_an_oldest_first_walk(serve, style, seed):
    chance, table = random.Random(seed), [{"id": n, "t": n // 7} for n in range(40)]

    def answer(asked):
        for _ in range(chance.choice([0, 1, 6]) if 1 < len(server.asked) < 9 else 0):
            row = table.pop(chance.randrange(12))
            if chance.random() < 0.7:
                table.append({**row, "t": table[-1]["t"] + 1})
        start = int(asked.query["offset"]) if style == "offset" else (int(asked.query["page"]) - 1) * 4
        return {"rows": table[start : start + 4]}

    server = serve(answer)
    incremental = {"field": "t", "format": "number", "order": "oldest_first"}
    connector = server.connector(paging={"style": style}, incremental=incremental)
    with Reader(Api(connector)) as reader:
        batch = reader.read(items=6, wait=30)
    items = batch.items + one_pass(Api(connector), batch.cursor)[0]
    assert {row["id"] for row in table} <= set(ids(items))
    assert len({item.value for item in items}) == len(items)


@pytest.mark.parametrize("order", ["any", "newest_first"])
def test_a_deletion_behind_the_walk_hides_no_row_in_any_order(serve, order):
    table = [{"id": number, "t": 9_000 - 500 * number} for number in range(12)]

    def answer(asked):
        if asked.query["offset"] == "6" and table[0]["id"] == 0:
            del table[:2]
        return by_offset(table)(asked)

    marks = {"field": "t", "format": "seconds", "order": order}
    connector = serve(answer).connector(paging={"style": "offset"}, incremental=marks)
    assert ids(one_pass(Api(connector))[0]) == list(range(12))


def test_rows_that_differ_at_every_request_are_not_read_back_again_and_again(serve):
    def answer(asked):
        return by_offset([{"id": n, "t": 5, "request": len(server.asked)} for n in range(12)])(asked)

    server, marks = serve(answer), {"field": "t", "format": "seconds"}
    connector = server.connector(paging={"style": "offset"}, incremental=marks)
    assert ids(one_pass(Api(connector))[0]) == list(range(12))
