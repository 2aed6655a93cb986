"""Avro with no framing that begins like a schema id: few requests, and none of its bytes in a message."""

import re
import uuid
from types import SimpleNamespace

import pytest

from headrace.pipelines.gate.writer_schemas import WriterSchemas
from headrace.schemas.decoder import Decoder
from headrace.schemas.envelope import SCHEMA_HEADER, frame
from headrace.schemas.registry import Registry
from tests.schemas import test_outages
from tests.schemas.test_outages import MISSING, registry_at
from tests.schemas.wire import broken, decoder, default, parse, record, write

server = test_outages.server

ORDER = record(gift="boolean", email="string")
OTHER = record("Other", gift="boolean", email="string", n="int")
OWN_ID = 7


def unframed(schema, gift, count=300):
    return [write(schema, {"gift": gift, "email": f"{n:03}.ann@example.com", "n": n}) for n in range(count)]


class Gate:
    def __init__(self, registry, own_id=OWN_ID):
        self.writers = WriterSchemas(registry, SimpleNamespace(own_subjects=(), schema_id=own_id))
        self.decoder = Decoder(parse(ORDER), own_id, self.writers.lookup, rewrites=True)

    def decode(self, values):
        self.writers.begin_batch()
        return self.decoder.decode(values, [None] * len(values))


def serving(ids, tells_highest):
    def answer(path):
        asked = re.match(r"/schemas/ids/(\d+)", path)
        if not (asked and int(asked[1]) in ids):
            return MISSING
        highest = {"maxId": max(ids)} if tells_highest and "fetchMaxId=true" in path else {}
        return 200, {"schema": parse(ORDER).text, **highest}

    return answer


@pytest.mark.parametrize(
    ("schema", "gift", "tells_highest"), [(OTHER, False, True), (ORDER, False, False), (ORDER, True, False)]
)
def test_unframed_data_costs_few_requests_and_a_new_schema_among_it_is_found(
    server, schema, gift, tells_highest
):
    ids, junk, good = {OWN_ID}, unframed(schema, gift), frame(8, unframed(ORDER, True, 1)[0])
    gate, server.answer = Gate(registry_at(server.server_port)), serving(ids, tells_highest)
    assert broken(gate.decode([*junk, good])) == {at: [("unknown_schema", "")] for at in range(301)}
    assert server.asked <= 5

    ids.add(8)
    assert gate.decode([*junk, good]).rows.tolist() == [300]
    assert server.asked <= 10


def test_the_local_registry_reports_its_highest_id(env):
    registry, subject = Registry(env.registry), f"{env.prefix}orders-value"
    gate = Gate(Registry(env.registry), registry.register(subject, parse(ORDER)))
    assert len(gate.decode(unframed(OTHER, False)).violations) == 300

    newer = record(gift="boolean", email="string", tag=default("string", env.prefix))
    good = frame(registry.register(subject, parse(newer)), write(newer, {"gift": True, "email": ""}))
    assert gate.decode([*unframed(OTHER, False), good]).rows.tolist() == [300]


@pytest.mark.parametrize("gift", [False, True])
def test_a_message_shows_none_of_its_bytes(gift):
    [violation] = decoder(ORDER).decode(unframed(ORDER, gift, 1), [None]).violations[0]
    assert violation.rule == "unknown_schema"
    assert not re.search("[0-9]", violation.message)


def test_a_message_names_an_id_that_a_serializer_would_write():
    guid = uuid.UUID(int=5)
    decoded = decoder(ORDER).decode(
        [frame(100_123, b""), b"x"], [None, [(SCHEMA_HEADER, b"\1" + guid.bytes)]]
    )
    assert "100123" in decoded.violations[0][0].message
    assert str(guid) in decoded.violations[1][0].message


@pytest.mark.parametrize("writer", [ORDER, OTHER | {"name": "Order"}])
def test_a_value_that_reads_with_and_without_its_prefix_has_one_verdict_in_any_batch(server, writer):
    """The GUID's first byte is also the length of all that follows it."""
    payload = write(writer, {"gift": True, "email": "ann", "n": 1})
    guid = bytes([2 * (15 + len(payload))]) + b"g" * 15
    found = 200, {"schema": parse(writer).text}
    server.answer = lambda path: found if str(uuid.UUID(bytes=guid)) in path else MISSING
    value, junk = b"\1" + guid + payload, unframed(ORDER, True, 50)

    among_junk = Gate(registry_at(server.server_port)).decode([value, *junk])
    alone = Gate(registry_at(server.server_port)).decode([value])
    assert among_junk.rows.tolist() == alone.rows.tolist() == ([0] if writer is ORDER else [])
