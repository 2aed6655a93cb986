import json

from headrace.catalog.partitioner import HomePartitioner, assign_partition
from headrace.contracts.validation import Validator
from tests.events import event, write_stream


def test_reading_only_the_home_field_agrees_with_decoding_whole_items(deployment):
    write_stream(deployment.root, "parted", "partitions: 3", account="partitioned: true")
    deployment.stream("partitions: 3")
    plain = [event("é|x", account="k"), {**event(0), "id": 7, "account": 12}]
    odd = [event("a", account=None), {"id": True, "account": {"string": "k"}}, {"id": 1.5}, [1]]
    for stream in deployment.workspace.streams():
        partitioner, decode = HomePartitioner(stream, deployment.catalog), Validator(stream).decode
        for rows in plain, *([*plain, one] for one in odd):
            for key in None, b"own":
                values = [json.dumps(row).encode() for row in rows]
                keys = [key] * len(rows)
                homes = partitioner.home.keys(decode(values), keys)
                assert partitioner.assign(values, keys) == [
                    assign_partition(3, 3, key, home) for home in homes
                ]
