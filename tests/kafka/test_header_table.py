import random

import pytest

from headrace.kafka.header_table import HeaderTable
from headrace.kafka.records import record_bytes

NAMES = "a", "é" * 16, "b" * 256, "", "c" * 2**16
VALUES = b"", b"1", b"\xff\x00", None, b"\xc0" * 256, b"\x90" * 2**16


@pytest.mark.parametrize("seed", range(30))
def test_the_columns_say_what_each_records_own_list_does(seed):
    chance = random.Random(seed)
    lists = [
        [(chance.choice(NAMES), chance.choice(VALUES)) for _ in range(chance.randrange(seed % 5 * 5 + 1))]
        for _ in range(chance.choice([0, 1, 2, 20]))
    ]
    table = HeaderTable(own or chance.choice([None, []]) for own in lists)
    assert set(table.names) == {name for own in lists for name, _ in own}
    assert table.sizes.tolist() == [record_bytes(None, None, own) for own in lists]
    for name in NAMES:
        assert table.last(name, for_null=None).to_pylist() == [dict(own).get(name) for own in lists]
        assert table.last(name).to_pylist() == [
            dict(own)[name] or b"" if name in dict(own) else None for own in lists
        ]
    names = chance.sample(NAMES, chance.randrange(5))
    positions, values = table.every(names)
    assert list(zip(positions.tolist(), values.to_pylist(), strict=True)) == [
        (at, value) for at, own in enumerate(lists) for name, value in own if name in names
    ]
    for among in None, [], [at for at in range(len(lists)) if chance.random() < 0.5]:
        rest = table.without(names, among)
        assert rest.sizes.tolist() == [record_bytes(None, None, own) for own in rest]
        assert set(rest.names) == {name for own in rest for name, _ in own or ()}
        assert [own or [] for own in rest] == [
            [pair for pair in own if pair[0] not in names or (among is not None and at not in among)]
            for at, own in enumerate(lists)
        ]


def test_a_table_of_very_many_records_is_measured():
    assert HeaderTable([None] * 2**16 + [[("a", b"1")]]).sizes[-2:].tolist() == [0, 12]
