import pytest

from headrace.schemas.canonical import key_text
from tests.schemas.wire import MANY, UUID, from_avro, from_json, record

LOWER = "a1b2c3d4-0000-4000-8000-00000000000a"
SCHEMA = record(id=UUID)


@pytest.mark.parametrize(("read", "count"), [(from_json, 1), (from_avro, 1), (from_avro, MANY)])
def test_a_uuid_is_one_key_in_either_case(read, count):
    decoded = read(SCHEMA, [{"id": LOWER}, {"id": LOWER.upper()}] * count)
    assert key_text(decoded.frame["id"]).to_list() == [LOWER] * 2 * count


def test_a_uuid_that_passes_keeps_its_spelling():
    assert from_json(SCHEMA, [{"id": LOWER.upper()}]).encoded[0].endswith(LOWER.upper().encode())
