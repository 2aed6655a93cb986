"""`check` on JSON Schema, Protobuf, imports, several record types and a contract alone."""

import json
import shutil
import subprocess

import pytest

from headrace.contracts.workspace import Workspace
from headrace.ops.check import check
from tests import format_streams
from tests.edits import CONTRACT, MINOR, PIPELINE, TODAY, c, edited, errors, p
from tests.format_streams import AvroStream, JsonSchemaStream, ProtobufStream, write_files

pytestmark = pytest.mark.slow

AVRO, JSON, PROTO = AvroStream(), JsonSchemaStream(), ProtobufStream()
NONE, FORWARD, TRANSITIVE = (p(f"compatibility: {one}\n") for one in ("NONE", "FORWARD", "FULL_TRANSITIVE"))
READER = c("", "customProperties: [{property: consumers, value: [{name: bi, toleratesUnknown: true}]}]\n")
#: In each format, a change of type in the imported file alone.
RETYPED = {
    AVRO: (
        "schemas/customer.avsc",
        '"name": "email",\n   "type": "string"',
        '"name": "email",\n   "type": "bytes"',
    ),
    JSON: (
        "schemas/customer.json",
        '"email": {\n   "type": "string"',
        '"email": {\n   "type": "string", "maxLength": 9',
    ),
    PROTO: ("schemas/customer.proto", "email = 2", "email = 3"),
}


def j(old, new):
    return "schemas/order.json", old, new


def pb(old, new):
    return "schemas/order.proto", old, new


def compared(folder, stream, edits, shared=()):
    for side, own in (("base", ()), ("new", edits)):
        stream.write(folder / side)
        edited(folder / side, *shared, *own)
    return check(Workspace(folder / "new"), folder / "base", today=TODAY)


def faults(report):
    return [one for one in errors(report) if one.kind != "version"]


def source_of(root, finding):
    return (root / finding.file).read_text().splitlines()[finding.line - 1]


NOTE = j('"lat": {', '"note": {"type": "string"},\n  "lat": {')
CLOSED = j('"title": "Order",', '"title": "Order", "additionalProperties": false,')
ID = '"id": {\n   "type": "string"'


@pytest.mark.parametrize(
    ("stream", "edit", "shared", "kind", "said", "line"),
    [
        (JSON, NOTE, [], "compatibility", "an open content model", '"note"'),
        (JSON, NOTE, [CLOSED], None, "", ""),
        (JSON, NOTE, [FORWARD], None, "", ""),
        (JSON, NOTE, [CLOSED, FORWARD], "compatibility", "a closed content model", '"note"'),
        (JSON, j(ID, ID + ', "maxLength": 9'), [], "compatibility", "`maxLength: 9`", '"id"'),
        (JSON, j(ID, ID + ', "maxLength": 9'), [NONE], "tightened", "`maxLength: 9`", '"id"'),
        (JSON, j(ID, ID + ', "format": "email"'), [], "tightened", '`format: "email"`', '"id"'),
        (
            JSON,
            j('"maxLength": 9', '"maxLength": 10'),
            [j(ID, ID + ', "maxLength": 9')],
            "loosened",
            "10",
            '"id"',
        ),
        (JSON, j('"number"', '["number", "null"]'), [], "loosened", "number or null", '"lat"'),
        (
            JSON,
            j('"EUR"', '"USD"'),
            [j(ID, ID + ', "default": "EUR"')],
            "meaning",
            '`default: "USD"`',
            '"id"',
        ),
        (JSON, CLOSED, [NONE], "tightened", "`additionalProperties: false`", "{"),
        (JSON, j('"Order"', '"An order"'), [], None, "", ""),
        (PROTO, pb("lon = 6;", "lon = 6; int32 n = 7; repeated string s = 8; Item i = 9;"), [], None, "", ""),
        (
            PROTO,
            pb("int32 n = 7", "int32 count = 7"),
            [pb("lon = 6;", "lon = 6;\nint32 n = 7;")],
            "rename",
            "n is renamed to count",
            "count",
        ),
        (PROTO, pb("lat = 5", "lat = 7"), [NONE], "meaning", "field 5 in version 1.0.0 and field 7", "lat"),
        (PROTO, pb("int64 qty", "sint64 qty"), [NONE], "meaning", "`sint64 qty = 2`", "qty"),
        (PROTO, pb("int64 amount", "int32 amount"), [], "meaning", "`int32 amount = 2`", "amount"),
        (
            PROTO,
            pb("message Old {}", ""),
            [pb("", "message Old {}")],
            "compatibility",
            "the message Old",
            "Order",
        ),
        (
            PROTO,
            pb("bool b", "string b"),
            [pb("", "message X {\nbool b = 1; }")],
            "meaning",
            "X.b",
            "string b",
        ),
        (
            AVRO,
            ("schemas/order.avsc", '"fields": [', '"fields": [{"name": "n", "type": "int", "default": 0},'),
            [p("input: unframed\n")],
            "format",
            "unframed Avro",
            '"Order"',
        ),
        (JSON, p("input: json\n"), [READER], "format", "lose the registry's framing", "input"),
        (JSON, p("input: json\n"), [], None, "", ""),
    ],
)
def test_a_change_is_reported_once_in_its_formats_terms(tmp_path, stream, edit, shared, kind, said, line):
    report = compared(tmp_path, stream, [edit, MINOR], shared)
    assert [one.kind for one in faults(report)] == ([kind] if kind else [])
    assert report.changes
    for one in faults(report):
        assert said in one.message and one.fix and line in source_of(tmp_path / "new", one)


@pytest.mark.parametrize("stream", RETYPED)
def test_a_change_in_an_imported_file_is_found_there_against_a_git_ref(tmp_path, stream):
    root = tmp_path / "sub"
    stream.write(root)
    file, old, new = RETYPED[stream]
    if stream is not AVRO:  # Its imports lie under schemas/.
        moved = (root / file).rename(root / file.removeprefix("schemas/"))
        file = moved.name
        edited(root, *[j('"customer.json"', '"../customer.json"')] * (stream is JSON))
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *command], check=True)
    unchanged = check(Workspace(root), "HEAD")
    assert (unchanged.findings, unchanged.changes) == ((), ())
    found = [one for one in check(Workspace(edited(root, (file, old, new))), "HEAD").findings if one.field]
    assert {(one.file, one.field) for one in found} == {(file, "customer.email")}
    assert "email" in source_of(root, found[0])


@pytest.mark.parametrize("stream", RETYPED)
def test_a_kept_version_has_its_own_copy_of_what_it_imports(tmp_path, stream):
    unkept = compared(tmp_path, stream, [RETYPED[stream], MINOR], [TRANSITIVE])
    (refusal,) = (one for one in errors(unkept) if one.kind == "kept")
    assert all(one in refusal.fix for one in (*stream.files, "under schemas/kept/orders/1.0.0/"))
    shutil.copytree(tmp_path / "base/schemas", tmp_path / "new/schemas/kept/orders/1.0.0/schemas")
    kept = check(Workspace(tmp_path / "new"), tmp_path / "base")
    assert "kept" not in {one.kind for one in kept.findings}
    if stream is not AVRO:  # There, text and bytes are compatible.
        (alone,) = errors(check(Workspace(tmp_path / "new")))
        assert "kept/orders/1.0.0/" in alone.message and alone.field == "customer.email"


def test_a_field_may_not_take_the_number_of_one_in_a_kept_schema(tmp_path):
    PROTO.write(tmp_path)
    kept = PROTO.files["schemas/order.proto"].replace("lon = 6;", "lon = 6; string note = 7;")
    write_files(tmp_path, {"schemas/kept/orders/1.0.0.proto": kept})
    edited(tmp_path, TRANSITIVE, pb("lon = 6;", "lon = 6; string coupon = 7;"))
    (found,) = errors(check(Workspace(tmp_path)))
    assert found.message.startswith("coupon has the number of note in schemas/kept/orders/1.0.0.proto")


@pytest.mark.parametrize(("old", "new"), [(AVRO, PROTO), (PROTO, JSON), (JSON, AVRO)])
def test_another_format_needs_a_new_major_version(tmp_path, old, new):
    old.write(tmp_path / "base", pipeline="compatibility: NONE")
    new.write(tmp_path / "new", pipeline="compatibility: NONE")
    report = check(Workspace(edited(tmp_path / "new", MINOR)), tmp_path / "base")
    assert {"format", "version"} <= {one.kind for one in errors(report)}


def test_unused_schema_files_are_linted_and_may_be_shared_types(tmp_path):
    PROTO.write(tmp_path)
    shared = {
        "schemas/kinds.proto": 'import "customer.proto"; enum K { A = 0; }',
        "schemas/id.json": {"type": "string"},
    }
    write_files(tmp_path, shared | {"schemas/bad.proto": "\nmessage {", "schemas/bad.json": '{\n"type": 1}'})
    found = {(one.file, one.line) for one in errors(check(Workspace(tmp_path)))}
    assert found == {("schemas/bad.proto", 2), ("schemas/bad.json", 2)}


class ContractAlone:
    def write(self, root):
        JSON.write(root)
        shutil.rmtree(edited(root, p("", "schema: schemas/order.json")) / "schemas")


@pytest.mark.parametrize(
    ("edit", "kinds"),
    [
        (c("      - {name: lat,", "      - {name: note, logicalType: string}\n      - {name: lat,"), set()),
        (c("{name: lat, logicalType: number", "{name: lat, logicalType: string"), {"type"}),
        (c("{name: country, logicalType: string", "{name: country, logicalType: date"), {"type"}),
        (c("{name: lat,", "{name: lat, required: true,"), {"tightened"}),
        (c("{name: lat,", "{name: latitude,"), {"rename"}),
    ],
)
def test_a_contract_alone_is_judged_by_its_own_types(tmp_path, edit, kinds):
    report = compared(tmp_path, ContractAlone(), [edit, MINOR], [TRANSITIVE])
    assert [one.kind for one in faults(report)] == list(kinds)
    assert all(one.file == CONTRACT and one.line > 8 for one in faults(report))


class SeveralTypes:
    """Each type has an `id` and an `n`."""

    def __init__(self, suffix, *names, retyped=None):
        self.suffix, self.names, self.retyped = suffix, names, retyped

    def write(self, root):
        objects = "".join(
            f"  - name: {name.lower()}\n    physicalName: {name}\n    properties:\n"
            "      - {name: id, logicalType: string, required: true, primaryKey: true}\n"
            f"      - {{name: {name.lower()}_n, logicalType: integer, logicalTypeOptions: {{minimum: 0}}}}\n"
            for name in self.names
        )
        head = format_streams.CONTRACT.partition("  - name")[0].format()
        pipeline = f"contract: {CONTRACT}\nschema: schemas/all.{self.suffix}\n"
        write_files(
            root, {CONTRACT: head + objects, PIPELINE: pipeline, f"schemas/all.{self.suffix}": self._schema()}
        )

    def _schema(self):
        fields = {
            name: {
                "id": "string",
                f"{name.lower()}_n": "integer",
                "x": "boolean" if name == self.retyped else "string",
            }
            for name in self.names
        }
        if self.suffix == "json":
            objects = {
                name: {
                    "type": "object",
                    "required": [f"{name.lower()}_n"],
                    "properties": {key: {"type": kind} for key, kind in own.items()},
                }
                for name, own in fields.items()
            }
            return json.dumps(
                {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in objects], "$defs": objects}, indent=1
            )
        kinds = {"string": "string", "integer": "int64", "boolean": "bool"}
        return 'syntax = "proto3";\n' + "".join(
            f"message {name} {{\n"
            + "".join(f"{kinds[kind]} {key} = {n};\n" for n, (key, kind) in enumerate(own.items(), 1))
            + "}\n"
            for name, own in fields.items()
        )


def between(folder, old, new, *edits):
    old.write(folder / "base")
    new.write(folder / "new")
    return check(Workspace(edited(folder / "new", MINOR, *edits)), folder / "base")


@pytest.mark.parametrize("suffix", ["json", "proto"])
def test_record_types_are_compared_one_by_one(tmp_path, suffix):
    two, three = SeveralTypes(suffix, "Paid", "Sent"), SeveralTypes(suffix, "Paid", "Sent", "Lost")
    added = between(tmp_path, two, three)
    assert added.ok and "the record type lost is new" in added.changes[0].reasons
    assert "the record type lost is removed" in [one.message for one in faults(between(tmp_path, three, two))]
    (renamed,) = faults(between(tmp_path, two, two, c("name: sent\n", "name: shipped\n")))
    assert renamed.message == "the record type sent is renamed to shipped"
    (stricter,) = faults(between(tmp_path, two, two, c("minimum: 0", "minimum: 1")))
    assert stricter.message.startswith("in paid, the rule minimum on paid_n is stricter")
    (retyped,) = faults(between(tmp_path, two, SeveralTypes(suffix, "Paid", "Sent", retyped="Sent")))
    assert retyped.message.startswith("in sent, ")
    before = "".join((tmp_path / "new" / retyped.file).read_text().splitlines()[: retyped.line])
    assert "sent_n" in before and "x" in source_of(tmp_path / "new", retyped)


FIXTURES = """\
defaults: {id: a, paid_n: 1, headrace.type: paid}
cases:
  - {name: good, expect: accepted}
  - {name: again, after: [{}], expect: duplicate}
  - {name: its own identity, after: [{}], record: {headrace.type: sent, sent_n: 1}, expect: accepted}
  - {name: bad, record: {headrace.type: sent, sent_n: -1}, expect: quarantined, rules: sent/minimum}
"""


@pytest.mark.parametrize("suffix", ["json", "proto"])
def test_a_fixture_names_its_type(tmp_path, suffix):
    SeveralTypes(suffix, "Paid", "Sent").write(tmp_path)
    write_files(tmp_path, {(file := "contracts/orders.fixtures.yaml"): FIXTURES})
    report = check(Workspace(tmp_path))
    assert (errors(report), report.fixtures) == ([], 4)
    (found,) = errors(
        check(Workspace(edited(tmp_path, (file, "headrace.type: sent, sent_n: -1", "headrace.type: snet"))))
    )
    assert (found.line, "no record type snet" in found.message) == (6, True)
