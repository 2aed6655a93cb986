"""The codec against the `protobuf` library, on generated schemas and records."""

from random import Random

import pytest

from tests.schemas.protobuf.reference import check_agreement, random_record, random_schema


def mutated(random, data):
    at = random.randrange(len(data) + 1)
    new = random.choice([b"", b"\x80", b"\0", bytes([random.randrange(256)]), bytes([random.randrange(32)])])
    return data[:at] + new + data[at + random.choice([0, 1, 1, 1, len(data)]) :]


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 40), marks=pytest.mark.slow)])
def test_records_and_damaged_records_are_read_as_the_library_reads_them(seeds):
    valid = total = 0
    for seed in seeds:
        schema = random_schema(random := Random(seed))
        values = [random_record(random, schema.parsed) for _ in range(20)]
        values += [mutated(random, random.choice(values)) for _ in range(80)]
        valid, total = valid + check_agreement(schema, schema.codec(), values), total + len(values)
    assert total / 8 < valid < total * 7 / 8
