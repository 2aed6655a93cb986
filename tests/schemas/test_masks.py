import io
import json

import fastavro

from headrace.schemas.avro.format import AVRO
from headrace.schemas.masks import Mask
from headrace.schemas.model.columns import build


def record(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": n, "type": t} for n, t in fields.items()]}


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
    column = mask.masked(build(parsed.root, [{**person, "boss": person}]), lambda text: f"#{text.decode()}")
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
