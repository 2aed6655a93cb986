import json

from headrace.client.inlet import Inlet
from headrace.connectors import Item
from headrace.connectors.addresses import Addresses
from tests.events import event, write_stream


def test_the_short_way_home_agrees_with_the_inlet(site):
    write_stream(site.root, "parted", "partitions: 3", account="partitioned: true")
    site.stream("partitions: 3")
    plain = [event("é|x", account="k"), {**event(0), "id": 7, "account": 12}]
    odd = [event("a", account=None), {"id": True, "account": {"string": "k"}}, {"id": 1.5}, [1]]
    for stream in site.workspace.streams():
        inlet = Inlet(stream, site.catalog)
        for rows in plain, *([*plain, one] for one in odd):
            for key in None, b"own":
                values = [json.dumps(row).encode() for row in rows]
                items = [Item(key, value, None, None, 0) for value in values]
                assert Addresses(stream, inlet, 3).of(items) == inlet.address(values, [key] * len(rows))
