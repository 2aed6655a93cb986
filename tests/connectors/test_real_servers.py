import json
from itertools import islice
from operator import itemgetter

from headrace.config.documents import parse_document
from headrace.connectors import Api, ItemIterator, parse_connector
from tests.connectors.loopback import one_pass


def by_id(rows):
    return sorted(rows, key=itemgetter("id"))


def test_every_quake_arrives_once_though_the_walk_is_resumed_in_mid_page(quake_api):
    connector = parse_connector(parse_document(quake_api.yaml, "quakes.yaml"))
    got, checkpoint, finished = [], None, False
    while not finished:
        with ItemIterator(connector, checkpoint) as items:
            got += [json.loads(item.value) for item in islice(items, 217)]
            checkpoint, finished = items.checkpoint(), not items.has_next()
    assert by_id(got) == by_id(quake_api.rows)


def test_polling_datasette_by_a_watermark_sends_nothing_twice(datasette_url, quake_rows):
    text = f"""
    stream: quakes
    url: {datasette_url}/quakes/quakes.json?_sort=updated
    items: rows
    paging: {{style: next_url, path: next_url}}
    incremental: {{field: updated, format: milliseconds, param: updated__gte,
      order: oldest_first, lookBack: 1d}}
    interval: 1m
    """
    connector = parse_connector(parse_document(text, "quakes.yaml"))
    first, cursor = one_pass(Api(connector))
    second, cursor = one_pass(Api(connector), cursor)
    assert (len(first), second, cursor.passes) == (len(quake_rows), [], 2)
    assert cursor.watermark == max(row["updated"] for row in quake_rows) * 1000
