import json

from headrace.catalog.partitioner import HomePartitioner
from headrace.connectors import Item
from headrace.connectors.runtime.records import ItemPartitioner
from tests.events import event, write_stream


def test_the_short_way_home_agrees_with_the_inlet(deployment):
    write_stream(deployment.root, "parted", "partitions: 3", account="partitioned: true")
    deployment.stream("partitions: 3")
    plain = [event("é|x", account="k"), {**event(0), "id": 7, "account": 12}]
    odd = [event("a", account=None), {"id": True, "account": {"string": "k"}}, {"id": 1.5}, [1]]
    for stream in deployment.workspace.streams():
        partitioner = HomePartitioner(stream, deployment.catalog)
        for rows in plain, *([*plain, one] for one in odd):
            for key in None, b"own":
                values = [json.dumps(row).encode() for row in rows]
                items = [Item(key, value, None, None, 0) for value in values]
                assert ItemPartitioner(stream, partitioner, 3).of(items) == partitioner.address(
                    values, [key] * len(rows)
                )
