import json

import pytest

from headrace.contracts.validation import Validator
from headrace.contracts.workspace import Workspace
from headrace.core.errors import InvalidFiles
from headrace.ops.check import check
from tests.format_streams import write_files

HEAD = "apiVersion: v3.2.0\nkind: DataContract\nid: clicks\nversion: 1.0.0\nteam: {name: web}\nschema:\n"
CLICK = """\
  - name: Click
    description: One click.
    properties:
      - {name: id, logicalType: string, primaryKey: true, logicalTypeOptions: {format: uuid}}
      - {name: count, logicalType: integer, required: true, logicalTypeOptions: {format: i8}}
      - {name: price, physicalType: "decimal(10, 2)", description: "With tax.\\n*/ In \\"euros\\"."}
      - {name: ratio, logicalTypeOptions: {minimum: 0}}
      - {name: colour, enum: [{value: red}, {value: NO}]}
      - {name: Day, physicalName: day, logicalType: date}
      - {name: at, logicalType: timestamp}
      - {name: left_at, logicalType: timestamp, logicalTypeOptions: {timezone: true}}
      - {name: wall, logicalType: timestamp, logicalTypeOptions: {timezone: false}}
      - {name: german, logicalType: date, logicalTypeOptions: {format: dd.MM.yyyy}}
      - {name: opens, logicalType: time}
      - {name: anything}
      - {name: extra, logicalType: object}
      - name: scores
        logicalType: map
        map: {key: {logicalType: string}, value: {logicalType: integer, logicalTypeOptions: {maximum: 9}}}
      - {name: emails, items: {logicalType: string, tags: [pii]}}
      - name: user
        logicalTypeOptions: {required: [name]}
        properties: [{name: name, logicalType: string, tags: [pii]}, {name: vip, logicalType: boolean}]
      - {name: clicks, semanticType: measure}
    quality:
      - {id: order, type: custom, engine: headrace, implementation: {check: left_at >= at}}
      - {id: cheap, type: custom, engine: headrace, severity: warning,
         implementation: {check: price * 3 <> 0.3}}
"""
GOOD = {"id": "123e4567-e89b-12d3-a456-426614174000", "count": 1}
TYPES = """\
  - name: created
    properties:
      - {name: type, enum: [{value: created}]}
      - {name: id, logicalType: string, required: true}
      - {name: total, logicalType: integer, required: true}
  - name: paid
    properties:
      - {name: type, enum: [{value: paid}, {value: settled}]}
      - {name: id, logicalType: string, required: true}
      - {name: method, logicalType: string, required: true}
"""


def alone(root, objects, pipeline=""):
    files = {
        "contracts/c.odcs.yaml": HEAD + objects,
        "pipelines/c.yaml": f"contract: contracts/c.odcs.yaml\n{pipeline}",
    }
    write_files(root, files)
    return Workspace(root)


def verdicts(stream, records):
    result = Validator(stream).validate([json.dumps(one).encode() for one in records])
    assert not result.decoded.encoded
    found = (result.errors.get(at, []) + result.warnings.get(at, []) for at in range(len(records)))
    return [[f"{one.rule} {one.field}".strip() for one in each] for each in found], result.decoded


def test_each_fault_is_reported_once_and_only_a_wrong_type_is_the_schemas(tmp_path):
    stream = alone(tmp_path, CLICK, "eventTime: at").stream("c")
    own_rules = [
        ({"price": 0.25, "anything": [1], "extra": {"a": {}}, "unlisted": 1, "user": None}, []),
        ({"at": "2026-01-31T09:00:00", "wall": "2026-01-31T09:00:00", "day": "2026-01-31"}, []),
        ({"at": "2026-01-31T10:00:00+02:00", "left_at": "2026-01-31T09:00:00Z"}, []),
        ({"at": "2026-01-31T09:00:00-02:00", "left_at": "2026-01-31T10:00:00Z"}, ["order"]),
        ({"price": 0.1}, ["cheap"]),
        ({"count": None}, ["required count"]),
        ({"count": 2**40}, ["format count"]),
        ({"id": "7"}, ["format id"]),
        ({"ratio": -0.5, "colour": "blue"}, ["minimum ratio", "enum colour"]),
        ({"german": "2026-01-31", "opens": "noon"}, ["format german", "format opens"]),
        ({"scores": {"a": 10}, "user": {}}, ["required user.name", "maximum scores{}"]),
    ]
    types = [
        ({"count": "1"}, ["type count"]),
        ({"emails": [1]}, ["type emails[]"]),
        ({"at": "yesterday"}, ["format at"]),
        ({"left_at": "2026-01-31T09:00:00"}, ["format left_at"]),
    ]
    found, decoded = verdicts(stream, [GOOD | fields for fields, _ in own_rules + types])
    assert found == [expected for _, expected in own_rules + types]
    assert min(decoded.violations) == len(own_rules)


def test_a_key_that_no_field_can_be_named_for_keeps_its_rules_and_tags(tmp_path):
    email = "{name: user.email, logicalType: string, required: true, tags: [pii]}"
    objects = f"  - {{name: Log, properties: [{email}]}}"
    stream = alone(tmp_path, objects).stream("c")
    assert verdicts(stream, [{"user.email": "a"}, {"user_email": "a"}])[0] == [[], ["required user_email"]]
    assert stream.contract.personal == {"user_email"}


def test_types_are_told_apart_by_an_enum_or_else_by_what_each_requires(tmp_path):
    records = [
        {"type": "settled", "id": "1", "method": "card"},
        {"type": "created", "total": 1},
        {"type": "x"},
    ]
    expected = [[], ["created/required id"], ["unknown_type"]]
    assert verdicts(alone(tmp_path, TYPES).stream("c"), records)[0] == expected
    without = "".join(line for line in TYPES.splitlines(True) if "enum" not in line)
    assert verdicts(alone(tmp_path, without).stream("c"), records)[0] == expected


@pytest.mark.parametrize(
    ("objects", "pipeline", "fault"),
    [
        ("  - name: A", "", "c.odcs.yaml:7: it lists no properties"),
        (
            "  - {name: A, properties: [{name: id, primaryKey: true}]}",
            "",
            "c.odcs.yaml:7: id needs a logicalType",
        ),
        (CLICK.replace("price * 3", "ANYTHING"), "", "c.odcs.yaml:21: anything needs a logicalType"),
        (TYPES.replace("name: paid", "name: Created"), "", "c.odcs.yaml:12: two schema objects are named"),
        (CLICK, "eventTime: when", "contracts/c.odcs.yaml has no field when"),
        (CLICK, "input: framed", "c.yaml:2: framed records need a schema"),
    ],
)
def test_what_gives_no_types_is_refused_with_its_line(tmp_path, objects, pipeline, fault):
    with pytest.raises(InvalidFiles, match=fault):
        alone(tmp_path, objects, pipeline).stream("c")


def changed(root, added):
    contract = root / "contracts/c.odcs.yaml"
    text = contract.read_text().replace("1.0.0", "1.1.0")
    contract.write_text(
        text.replace("      - {name: anything}\n", f"      - {{name: anything}}\n      - {added}\n")
    )


@pytest.mark.parametrize(("keys", "ok"), [("", True), (", required: true", False)])
def test_an_optional_property_can_be_added_and_a_required_one_cannot(tmp_path, keys, ok):
    alone(base := tmp_path / "base", CLICK)
    alone(new := tmp_path / "new", CLICK)
    changed(new, f"{{name: page, logicalType: string{keys}}}")
    assert check(Workspace(new), base).ok == ok


def test_a_plain_topic_is_observed_byte_for_byte_through_a_change_of_its_contract(deployment):
    topic = deployment.create_topic("clicks", 1)
    alone(deployment.root, CLICK, f"topics: {{raw: {topic}}}\nmode: observe")
    deployment.apply()
    changed(deployment.root, "{name: page, logicalType: string}")
    deployment.apply()
    values = [b'{ "count":1,\n"id":"%b", "page": "/"}' % GOOD["id"].encode(), b'{"id": "7"}']
    with deployment.producer() as producer:
        for value in (*values, b'{"page": 1}'):
            producer.produce(topic, value)
    deployment.drain()
    assert [one.value() for one in deployment.read("validated", "c")] == values
    assert deployment.outcome_counts("c") == (3, 2, 1, 0)
