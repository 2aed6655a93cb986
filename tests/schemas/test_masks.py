import io
import json

import fastavro
import pyarrow as pa
import pytest

from headrace.schemas.avro.format import AVRO
from headrace.schemas.masks import Mask
from headrace.schemas.model.columns import TEXT, build
from tests.schemas.wire import UUID, decimal, parse


def record(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": n, "type": t} for n, t in fields.items()]}


def _marked(texts):
    return pa.array([None if text is None else f"#{text.decode()}" for text in texts.to_pylist()], TEXT)


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        ("long", {-(2**63): "-9223372036854775808", 0: "0"}),
        ("boolean", {True: "true", False: "false"}),
        ("double", {1e22: "1e+22", -0.0: "-0.0", 2.0: "2.0"}),
        ("float", {0.1: "0.10000000149011612"}),
        ("bytes", {b"\xab\x00": "ab00", b"": ""}),
        (UUID, {"ABCDEF12-1234-1234-1234-123456789ABC": "abcdef12-1234-1234-1234-123456789abc"}),
        (decimal(38, 10), {0: "0.0000000000", -1: "-0.0000000001", 10**37: f"{10**27}.0000000000"}),
        (decimal(4, 0), {100: "100"}),
        (decimal(50, 2), {-150: "-1.50"}),
    ],
)
def test_the_text_that_is_hashed_never_changes(kind, texts):
    schema = parse(record("R", v=["null", kind]))
    column = build(schema.root, [{"v": value} for value in (None, *texts, None)])[1:]
    masked = Mask(schema, {"v"}, {"v"}).masked(column, _marked)
    assert masked.field(0).to_pylist() == [*(f"#{text}" for text in texts.values()), None]


def test_personal_values_go_at_any_depth_and_a_type_that_is_used_twice_is_masked_in_one_place():
    schema = record(
        "Person",
        home=[
            "null",
            record("Address", street="string", kind={"type": "enum", "name": "Kind", "symbols": ["A"]}),
        ],
        shop="Address",
        age="int",
        number="long",
        mails={"type": "array", "items": ["string", "null"]},
        scores={"type": "map", "values": "int"},
        phones={"type": "map", "values": "string"},
        either=["int", "string"],
        boss=["null", "Person"],
        chain=record("Link", next=["null", "Link"]),
    )
    personal = {
        "home.street",
        "age",
        "number",
        "mails",
        "mails[]",
        "scores{key}",
        "phones{}",
        "either.string",
        "boss",
    }
    hashed = {"number", "mails[]", "phones{}"}
    parsed = AVRO.parse(json.dumps(schema))
    mask = Mask(parsed, personal, hashed | {"either.string", "scores{}"})
    person = {
        "home": {"street": "secret", "kind": "A"},
        "shop": {"street": "High St", "kind": "A"},
        "age": 40,
        "number": 7,
        "mails": ["m", None],
        "scores": {"secret": 1},
        "phones": {"work": "5"},
        "either": (1, "secret"),
        "boss": None,
        "chain": {"next": {"next": None}},
    }
    column = mask.masked(stored := build(parsed.root, [{**person, "boss": person}]), _marked)
    assert mask.hashes(stored).tolist() == [4]
    (written,) = mask.schema.codec().write_columns(b"", column)
    assert mask.hashable == hashed
    assert fastavro.schemaless_reader(io.BytesIO(written), json.loads(mask.schema.text)) == person | {
        "home": {"street": None, "kind": "A"},
        "age": None,
        "number": "#7",
        "mails": ["#m", None],
        "scores": None,
        "phones": {"work": "#5"},
        "either": None,
    }
