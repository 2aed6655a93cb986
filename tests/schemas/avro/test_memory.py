"""What a small batch can make the kernels' callers allocate."""

import tracemalloc

from tests.schemas.wire import array, enum, from_avro, long, record, sized

READER = record(id="int")


def rows_and_peak(writer, payloads):
    from_avro(READER, [b"\0"]).fingerprints()  # Loads the kernels.
    tracemalloc.start()
    try:
        decoded = from_avro(READER, payloads, writer)
        decoded.fingerprints()
        return decoded.rows.tolist(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_bad_record_takes_no_room_in_the_columns():
    writer = record(id="int", kinds=array(enum("A" * 10_000)))
    with_a_byte_too_many = b"\0" + long(10_000) + bytes(10_002)

    rows, peak = rows_and_peak(writer, [with_a_byte_too_many, b"\0\0"])

    assert rows == [1] and peak < 2_000_000


def test_the_pool_is_copied_once_however_many_fields_recur():
    writer = record(id="int", text="string", **{f"n{at}": ["null", "Order"] for at in range(40)})
    children = [b"\2\0" + sized(bytes(10_000)) + bytes(40)] * 40

    rows, peak = rows_and_peak(writer, [b"\0\0" + b"".join(children)])

    assert rows == [0] and peak < 5_000_000
