"""The order and the routes of a replay, with no broker."""

import random
from contextlib import closing

from headrace.catalog.quarantine import COMMAND_VERSION, InboxCommand
from headrace.ops.quarantine.spool import PendingReplay, ReplaySpool


def pending(partition, offset, arrived, *, slot=0, home_key=None, home=0, value=b"v"):
    source, number = ("raw", partition, offset), partition * 10**6 + offset
    command = InboxCommand(
        COMMAND_VERSION, "replay", slot, number, source, arrived, arrived, 1, False, "events@1"
    )
    return PendingReplay(b"k", value, [("trace", b"7")], command, home_key, home)


def spooled(*batches):
    with closing(ReplaySpool()) as spool:
        for batch in batches:
            spool.add(batch)
        return list(spool.in_order())


def test_records_leave_once_in_order_of_arrival_however_they_were_read():
    places = [(number % 3, number // 3, number) for number in range(3_000)]
    read = places + places[::7]
    random.Random(1).shuffle(read)
    left = spooled(*([pending(*place) for place in read[start::5]] for start in range(5)))
    assert [one.command.arrived for one in left] == list(range(3_000))


def test_within_a_raw_partition_offsets_outrank_clocks():
    left = spooled([pending(0, 900, 1), pending(0, 1, 50), pending(1, 0, 20)])
    assert [one.command.source[1:] for one in left] == [(1, 0), (0, 1), (0, 900)]


def test_all_records_of_a_scattered_key_take_one_route_that_ends_at_home():
    ann = [pending(0, 500 * at, at, slot=slot, home_key=b"ann", home=1) for at, slot in enumerate((3, 1, 0))]
    others = [pending(1, 0, 8, slot=2, home_key=b"bob", home=2), pending(1, 1, 9, slot=3, home=3)]
    assert [one.route for one in spooled(ann[:2], others, ann[2:])] == [(0, 3, 1)] * 3 + [(2,), (3,)]


def test_large_records_come_out_whole():
    values = [b"x" * 100_000, None, b""]
    left = spooled([pending(0, at, at, value=value) for at, value in enumerate(values)])
    assert [(one.key, one.value, one.headers) for one in left] == [
        (b"k", v, [("trace", b"7")]) for v in values
    ]
