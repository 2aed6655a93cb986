"""Producers, consumers, files, connectors and the fixture's gate, in every format and framing."""

import json
from datetime import datetime
from decimal import Decimal
from itertools import product
from types import SimpleNamespace
from uuid import UUID

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient

from headrace.client import Consumer, Producer, Rejected
from headrace.client.agents import faust_app, validated_topic
from headrace.client.nearby import nearby
from headrace.client.streams import RecordDeserializer
from headrace.contracts.home_key import HomeKeyExtractor
from headrace.contracts.precheck import Precheck
from headrace.contracts.python_values import RecordEncoder
from headrace.contracts.validation import Validator
from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError
from headrace.ops.publish.publisher import publish
from headrace.pipelines.gate.offline import InMemoryGate
from tests.client.rides import (
    ALONE,
    FRAMED,
    JSON,
    NOON,
    PLAIN,
    PROTO,
    SEVERAL,
    TYPES,
    UNFRAMED,
    cancel,
    proto_schema,
    ride,
    stop,
)
from tests.connectors.deployed import write_file
from tests.format_streams import FORMATS, PROTOBUF_STREAM, message_classes, order, write_files

ODD = [
    None,
    "1",
    "x" * 41,
    1,
    -1,
    1.0,
    1.5,
    True,
    2**63,
    10**1200,
    float("nan"),
    Decimal("7"),
    b"\xff",
    [],
    {},
]
ODD += [NOON, NOON.replace(tzinfo=None), NOON.date(), "2026-03-01T12:00:00", "\ud800", UUID(int=1)]
CSV = "\ufeffID,Time,lat,lon,Fare,note,speed\r\n007,01.03.2026 12:00,52.5,13.4,9007199254740993,,\r\n"
CSV += "008,13.03.2026 12:00,52.5,13.4,1,12,0.5\r\nbad,13.03.2026 12:00,52.5,13.4,free,,\r\n"
SOURCE = """\
from headrace.connectors import Page
def fetch(request):
    return Page([{"id": "api", "at": "2026-03-01T12:00:00Z", "where": [52.5, 13.4], "fare": 2**53 + 1}])
"""
FIELDS = "{id: id, time: at, lat: 'where[0]', lon: 'where[1]', fare: fare, note: lacking}"


def present(value):
    """Without what is missing, and with the time as Python has it."""
    time = {"time": datetime.fromisoformat(value["time"])} if isinstance(value.get("time"), str) else {}
    return {name: one for name, one in value.items() if one is not None} | time


@pytest.mark.parametrize("layout", [*FRAMED[1:], PLAIN, ALONE, *UNFRAMED], ids=str)
def test_the_precheck_passes_only_what_the_validator_does_and_writes_the_same(tmp_path, layout):
    stream, home = layout.write(tmp_path), HomeKeyExtractor(("id",), ("id",), overrules_keys=True)
    records = [ride(1) | {name: value} for name, value in product([*TYPES["Ride"], "more"], ODD)]
    texts, unwritable = zip(*map(RecordEncoder(stream).encode, records), strict=True)
    decoded, errors, _, homes = Validator(stream, 1, home).validate(texts, [None] * len(texts))
    lost = {} if layout.is_json else decoded.unknown
    valid = {
        at: (text if layout.input == "json" else decoded.encoded[at], homes[at])
        for at, text in enumerate(texts)
        if not (unwritable[at] or at in errors or at in lost)
    }
    precheck = Precheck(stream, 1, home)
    passed = {at: found for at, one in enumerate(records) if (found := precheck.passed(one, None))}
    assert [records[at] for at in passed if passed[at] != valid.get(at)] == []
    assert len(passed) > 0.7 * len(valid) > 20


def test_the_precheck_does_not_pass_json_that_protobuf_cannot_hold(tmp_path):
    PROTO._replace(input="json").write(tmp_path, "rides")
    file, fields = (
        tmp_path / "schemas/rides/taxi.proto",
        "optional string note = 6; optional double speed = 7;",
    )
    file.write_text(file.read_text().replace(fields, f"oneof more {{ {fields.replace('optional ', '')} }}"))
    precheck = Precheck(Workspace(tmp_path).stream("rides"), 1, HomeKeyExtractor((), ("id",)))
    assert precheck.passed(ride(1, note="a"), None) and not precheck.passed(
        ride(1, note="a", speed=1.0), None
    )


def test_python_values_are_spelled_as_a_json_schema_wants_them(tmp_path):
    JSON.write(tmp_path, "rides")
    schema = json.loads((tmp_path / "schemas/rides/Ride.json").read_text())
    schema["properties"] |= {
        "photo": {"type": "string", "contentEncoding": "base64"},
        "price": {"type": "string"},
        "stops": {"type": "array", "items": {"type": "string", "format": "date-time"}},
    }
    write_files(tmp_path, {"schemas/rides/Ride.json": schema})
    stream, local = Workspace(tmp_path).stream("rides"), NOON.replace(tzinfo=None)
    given = {"photo": b"\xff", "price": Decimal("1E+2"), "speed": Decimal("0.10"), "stops": (local,)}
    text, errors = RecordEncoder(stream).encode(given | {"ref": UUID(int=0)})
    assert not errors and text == (
        b'{"photo":"/w==","price":"100","speed":0.10,"stops":["2026-03-01T12:00:00Z"],'
        b'"ref":"00000000-0000-0000-0000-000000000000"}'
    )
    gate = InMemoryGate(stream)
    assert gate.judge(ride(1, **given, time=local))
    assert gate.judge(ride(2, fare="1")).rules == {"type"}
    assert gate.judge(ride("x" * 41)).rules == {"maxLength"}
    assert [one.field for one in gate.judge(ride(3, note=b"text", more=[float("inf")])).violations] == [
        "note",
        "",
    ]


@pytest.mark.parametrize("layout", SEVERAL, ids=str)
def test_the_fixture_s_gate_takes_a_type_by_name_or_by_fit(tmp_path, layout):
    gate = InMemoryGate(layout.write(tmp_path))
    assert gate.judge(ride(1)) and gate.judge(cancel(1)) and gate.judge(stop(1), type="Stop")
    assert gate.judge(ride(1), type="Ride").outcome == "duplicate"
    assert gate.judge(ride(2, fare=-1)).rules == {"Ride/minimum"}
    assert gate.judge(ride(2) | cancel(2)).rules == {"unknown_type"}
    with pytest.raises(ConfigError, match="did you mean Cancel"):
        gate.judge(cancel(1), type="Cancle")


def test_what_producers_files_and_connectors_send_reaches_consumers(deployment):
    root, where = deployment.root, {"workspace": deployment.root, "env": "test"}
    layouts = (
        JSON,
        ALONE,
        *(one for one in SEVERAL if str(one) in ("proto-unframed-list", "avsc-framed-union")),
    )
    streams = {layout: layout.write(root) for layout in layouts}
    line = json.dumps(ride("line", time="2026-03-01T13:00:00+01:00"), indent=1)
    write_files(root, {"rides.csv": CSV, "rides.json": f"[{line}]", "source.py": SOURCE})
    for layout in layouts[::2]:
        write_file(
            root, f"to-{layout}", f"stream: {layout}\ntype: Ride\npython: source.py:fetch\nfields: {FIELDS}"
        )
    deployment.apply()
    expected = {}
    for layout, stream in streams.items():
        more = {"undeclared": [1]} if layout.is_json else {}
        with Producer(stream.name, name="app", **where) as producer:
            sent = [("Ride", producer.send(ride(1, **more)))]
            if stream.members:
                sent += [("Cancel", producer.send(cancel(1))), ("Stop", producer.send(stop(1), type="Stop"))]
            # A time as text takes the way through the validator.
            producer.send_all([ride(2, time="2026-03-01T12:00:00Z", note="é"), ride(3, fare=0)])
            with pytest.raises(Rejected) as rejected:
                producer.send_all([ride(4), ride(5, fare=-1), ride("x" * 41), ride(6, fare="1")])
        assert [*rejected.value.by_record] == {"json": [1, 2, 3], "": [1, 3]}.get(layout.suffix, [1])
        publish(stream, deployment.catalog, root / "rides.csv")
        publish(stream, deployment.catalog, root / "rides.json", type="Ride")
        later = ride("008", time=NOON.replace(day=13), fare=1, note="12", speed=0.5)
        rides = [ride(2, note="é"), ride(3, fare=0), ride("007"), later, ride("line")]
        rides += [ride("api")] * (layout in layouts[::2])
        expected[layout] = sent + [("Ride", one) for one in rides]
    deployment.drain(only=["connectors"])
    deployment.drain(only=["gate"])
    for layout, stream in streams.items():
        deserializer = RecordDeserializer(stream, deployment.catalog, recheck=["minimum"])
        records = deserializer.read(deployment.read("validated", stream.name))
        assert [(one.type, present(one.value)) for one in records] == expected[layout], layout
        raw = [one.value() for one in deployment.read("raw", stream.name)] if layout.is_json else []
        assert not raw or (line.encode() in raw and raw[0].startswith(b"{") == (layout.input == "json"))
        found = nearby(stream, deployment.catalog, 52.5, 13.4, 10, limit=20)
        kinds = [kind if stream.members else None for kind, _ in expected[layout] if kind != "Cancel"]
        assert sorted(one.get("type") or "" for one in found) == sorted(kind or "" for kind in kinds)


def test_a_generated_message_goes_as_its_own_bytes_and_a_dict_needs_no_type(deployment, monkeypatch):
    types = {"Ride": TYPES["Ride"], "Quiet": {"id": "string", "note": "string"}}
    PROTO._replace(types="list").write(deployment.root, "rides", types=types)
    deployment.apply()
    text = proto_schema(types)
    alike, renumbered = (
        message_classes(taxi=one)["taxi.Ride"](**ride(1)) for one in (text, text.replace("= 5;", "= 15;"))
    )
    alike.time.nanos = 7
    alike.MergeFromString(b"\x70\x01")
    with Producer("rides", name="app", workspace=deployment.root, env="test") as producer:
        assert producer.send(alike) is alike
        producer.send(renumbered)
        producer.send_all([alike, ride(2, time="2026-03-01T12:00:00Z", fare="1")])
        renumbered.MergeFromString(b"\x28\x01")  # The schema's `fare`, which no rule would have seen.
        with pytest.raises(Rejected, match="no place for #unknown"):
            producer.send(renumbered)
        alike.fare = -1
        with pytest.raises(Rejected, match="Ride/minimum"):
            producer.send(alike)
        monkeypatch.delattr(Validator, "validate")
        producer.send_all([ride(3), {"id": "4"}])
    alike.fare = ride(1)["fare"]
    write_files(deployment.root, {"quiet.csv": "id\n5\n"})
    refused = deployment.command("publish", "rides", "quiet.csv", "--type", "Quite", status=2)
    assert "did you mean Quiet" in refused.stderr
    deployment.command("publish", "rides", "quiet.csv", "--type", "Quiet")
    assert ("headrace.type", b"Quiet") in deployment.read("raw", "rides")[-1].headers()
    raw = [one.value()[7:] for one in deployment.read("raw", "rides")]
    assert raw[0] == raw[2] == alike.SerializeToString()
    assert raw[1] == type(alike)(**ride(1)).SerializeToString() and len(raw) == 7


def test_stock_clients_and_the_library_read_each_other_across_versions_and_types(deployment):
    root, where = deployment.root, {"workspace": deployment.root, "env": "test"}
    client = SchemaRegistryClient({"url": deployment.env.registry.url})
    for kind in FORMATS:
        kind.write(root, kind.name, "partitions: 1")
    several = PROTO._replace(types="list")
    several.write(root, "rides")
    deployment.apply()
    for kind in FORMATS:
        headers, raw = [], deployment.topic("raw", kind.name)
        deployment.send([kind.serializer(client, raw)(order(1))], kind.name, partition=0)
        value = kind.serializer(client, raw, in_header=True)(order(2), headers)
        deployment.send([value], kind.name, partition=0, headers=headers)
        with Producer(kind.name, name="app", **where) as producer:
            producer.send(kind.message()(**order(3)) if kind is PROTOBUF_STREAM else order(3))
    with Producer("rides", name="app", **where) as producer:
        producer.send_all([cancel(1), ride(1), cancel(2)])
    deployment.drain(only=["gate"])
    for kind in FORMATS:
        with Consumer(kind.name, group=kind.name, **where) as consumer:
            records = zip((1, 2, 3), consumer.records(idle=20), strict=False)
            assert [record.value == order(number) for number, record in records] == [True] * 3, kind
        last = deployment.read("validated", kind.name)[-1]
        assert kind.deserializer(client, last.topic())(last.value()) == order(3)

    # A workspace that is behind lacks a type, and a field of another.
    fewer = {name: kind for name, kind in TYPES["Ride"].items() if name != "speed"}
    several.write(root, "rides", types={"Ride": fewer, "Stop": TYPES["Stop"]})
    with Consumer("rides", group="behind", **where) as consumer:
        assert [one.value for one in consumer.records(idle=0.5)] == [ride(1, note=None)]
    app, unlisted = faust_app("behind", deployment.env), deployment.read("validated", "rides")[0]
    message = SimpleNamespace(
        topic="t",
        partition=0,
        offset=0,
        timestamp=1.0,
        key=None,
        value=unlisted.value(),
        headers=unlisted.headers(),
    )
    assert (
        validated_topic(app, "rides", deployment.env, root).schema.loads_value(app, message) == message.value
    )
