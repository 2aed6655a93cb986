import json
import re

import pytest
from click.testing import CliRunner
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.serialization import MessageField, SerializationContext

from headrace.cli.main import main
from headrace.contracts.odcs.personal import has_personal_attribute
from headrace.contracts.workspace import Workspace
from headrace.schemas.protobuf.imports import _bundled
from tests.contracts.test_declared import CLICK, GOOD, TYPES, alone
from tests.edits import example
from tests.format_streams import message_classes

SUFFIXES = pytest.mark.parametrize("suffix", [".avsc", ".json", ".proto"])
CONTRACT = "contracts/c.odcs.yaml"


@pytest.fixture(autouse=True)
def in_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(*arguments, status=0):
    result = CliRunner().invoke(main, ["contract", "export", *arguments])
    assert result.exit_code == status, result.output
    return result


def exported(root, objects, suffix):
    """The stream whose schema is what its contract exports."""
    workspace = alone(root, objects, f"schema: schemas/c{suffix}")
    export(CONTRACT, "-o", f"schemas/c{suffix}")
    return workspace.stream("c")


@SUFFIXES
def test_an_export_loads_as_its_contracts_schema_with_descriptions_and_tags(tmp_path, suffix):
    schema = exported(tmp_path, CLICK, suffix).schema
    text = (tmp_path / f"schemas/c{suffix}").read_text()
    assert "One click." in text and "With tax." in text and text.count("\n") > 20
    assert schema.format.annotated_paths(schema, has_personal_attribute) == {"emails", "user.name"}
    assert [str(schema.root.at(path).present) for path in ("price", "day")] == ["decimal(10, 2)", "date"]
    assert [one.type_name for one in exported(tmp_path, TYPES, suffix).types] == ["created", "paid"]


@SUFFIXES
def test_stock_serializers_take_an_export_and_the_gate_takes_their_records(tmp_path, suffix):
    from confluent_kafka.schema_registry.avro import AvroSerializer
    from confluent_kafka.schema_registry.json_schema import JSONSerializer
    from confluent_kafka.schema_registry.protobuf import ProtobufSerializer

    stream = exported(tmp_path, CLICK, suffix)
    text, client = (
        (tmp_path / f"schemas/c{suffix}").read_text(),
        SchemaRegistryClient.new_client({"url": "mock://"}),
    )
    record = GOOD | {"user": {"name": "Ann"}}
    if suffix == ".proto":
        names = re.findall(r'import "((?:confluent|google/type)/.*).proto"', text)
        classes = message_classes(click=text, **{name: _bundled(f"{name}.proto") for name in names})
        record = (message := classes["Click"])(**record)
        serializer = ProtobufSerializer(message, client)
    else:
        serializer = AvroSerializer(client, text) if suffix == ".avsc" else JSONSerializer(text, client)
    value = serializer(record, SerializationContext("t", MessageField.VALUE))
    decoded = stream.decoder(1, lambda _: stream.schema).decode([value], [None])
    assert not decoded.violations and decoded.frame["user"][0]["name"] == "Ann"


def test_protobuf_numbers_stay_when_properties_are_inserted_or_removed_or_the_object_is_renamed(tmp_path):
    def numbers(*fields, name="A"):
        listed = ", ".join(f"{{name: {one}, logicalType: string}}" for one in fields)
        exported(
            tmp_path,
            f"  - {{name: {name}, properties: [{{name: o, properties: [{listed}]}}, {listed}]}}",
            ".proto",
        )
        return " ".join(
            map("".join, re.findall(r"string (\w) = (\d)", (tmp_path / "schemas/c.proto").read_text()))
        )

    assert numbers("a", "c") == "a2 c3 a1 c2"
    assert numbers("a", "b", "c") == "a2 b4 c3 a1 b3 c2"
    assert numbers("c", "a", name="B") == "c3 a2 c2 a1"
    assert numbers("d", "c", "a", name="B") == "d5 c3 a2 d4 c2 a1"
    printed = export("c", "--format", "protobuf")
    assert printed.stdout == (tmp_path / "schemas/c.proto").read_text() and "--output" in printed.stderr


def test_a_name_that_a_format_cannot_hold_is_refused_until_the_property_has_another(tmp_path):
    objects = "  - name: page views\n    properties:\n      - {name: content-type, logicalType: string%s}"
    alone(tmp_path, objects % "")
    assert "content-type" in json.loads(export("c", "--format", "json").stdout)["properties"]
    refusal = export("c", "--format", "avro", status=2).stderr
    assert (
        f"{CONTRACT}:9: Avro cannot hold the name content-type; give it a physicalName such as content_type"
        in refusal
    )
    assert exported(tmp_path, objects % ", physicalName: content_type", ".avsc").schema.name == "page_views"


def test_a_property_with_no_type_has_that_of_the_streams_field_or_is_pointed_out(tmp_path):
    contract = example(tmp_path) / "contracts/orders.odcs.yaml"
    contract.write_text(contract.read_text().replace("{name: lat, logicalType: number}", "{name: lat}"))
    for source, kind, is_noted in (
        ("orders", "double", False),
        ("contracts/orders.odcs.yaml", "string", True),
    ):
        result = export(source, "-o", "out.avsc")
        assert str(Workspace(tmp_path).schema("out.avsc").root.at("lat").present) == kind
        assert ("lat has no logicalType" in result.stderr) == is_noted


@pytest.mark.parametrize(
    "arguments", ["c", "c --format avro -o x.proto", "d --format avro", f"c -o {CONTRACT}"]
)
def test_an_unclear_request_writes_nothing(tmp_path, arguments):
    alone(tmp_path, CLICK)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    export(*arguments.split(), status=2)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
