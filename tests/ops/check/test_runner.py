import json
import subprocess
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from headrace.cli.main import main
from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError
from headrace.demo.files import write_workspace
from headrace.ops.check import check
from tests.edits import CONTRACT, PIPELINE, SCHEMA, edited, errors, example

TAX = CONTRACT, "tax: included", "tax: excluded"
FIXTURES = "contracts/orders.fixtures.yaml"
HEAD = "apiVersion: v3.1.0\nkind: DataContract\nid: spare\nversion: 1.0.0\n"


def run(root, *arguments, status):
    result = CliRunner().invoke(main, ["check", str(root), *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def git(root, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *identity, *map(str, arguments)], cwd=root, check=True, capture_output=True)


def commit(root):
    git(root, "add", ".")
    git(root, "commit", "--allow-empty", "-m", "A change")


def test_the_example_workspace_passes_with_its_fixtures(tmp_path):
    write_workspace(tmp_path)
    report = json.loads(run(tmp_path, "--json", "--base", tmp_path, status=0))
    assert (report["ok"], report["findings"], report["changes"], report["fixtures"]) == (True, [], [], 4)


def test_every_fault_is_found_at_once_with_its_file_line_and_fix(tmp_path):
    example(
        tmp_path,
        (PIPELINE, "partitions", "partitons"),
        (PIPELINE, "eventTime: event_time", "eventTime: event_tim"),
        (CONTRACT, "{minimum: 0}", "{minimum: 5, maximum: 1}"),
        (CONTRACT, "{format: email}", "{pattern: '('}"),
        (CONTRACT, "{name: lon,", "{name: lat,"),
        (CONTRACT, "check: total_amount", "check: totl_amount"),
        (CONTRACT, "reads: [order_id, status", "reads: [order, status"),
        (
            "contracts/spare.odcs.yaml",
            "",
            f"{HEAD}schema: [{{name: S, properties: [{{name: a, requird: true}}]}}]",
        ),
        ("schemas/spare.avsc", "", '{"type": "record",\n"name": }'),
        ("pipelines/near.yaml", "", "join: {left: orders, right: nobody, radius: 1km, within: 1m}"),
        ("pipelines/lost.yaml", "", "contract: contracts/none.yaml\nschema: schemas/order.avsc"),
        ("connectors/shop.yaml", "", "url: https://api.example/${UNSET_SECRET}\nstream: order"),
        ("connectors/code.yaml", "", "stream: orders\npython: connectors/none.py:fetch"),
    )
    found = errors(check(Workspace(tmp_path)))
    assert [(one.file, one.line) for one in found] == [
        ("connectors/code.yaml", 2),
        ("connectors/shop.yaml", 2),
        *((CONTRACT, line) for line in (29, 48, 57, 65, 73)),
        ("contracts/spare.odcs.yaml", 5),
        ("pipelines/lost.yaml", 1),
        ("pipelines/near.yaml", 1),
        (PIPELINE, 3),
        (PIPELINE, 4),
        ("schemas/spare.avsc", 2),
    ]
    assert all(one.fix for one in found)
    assert "fix: did you mean partitions?" in run(tmp_path, status=1)


def test_a_streams_contract_needs_an_owner_and_a_spare_one_only_lists_what_is_not_enforced(tmp_path):
    team = "team:\n  name: checkout\n  members:\n    - {username: checkout@example.com, role: owner}\n"
    spare = f"{HEAD}schema: [{{name: S, properties: [{{name: a, unique: true}}]}}]"
    report = check(Workspace(example(tmp_path, (CONTRACT, team, ""), ("contracts/spare.yaml", "", spare))))
    assert [(one.file, one.message) for one in errors(report)] == [(CONTRACT, "the contract has no owner")]
    assert any(one.kind == "unenforced" and "unique on a" in one.message for one in report.findings)


def test_a_spare_contract_may_leave_objects_and_types_undescribed(tmp_path):
    spare = f"""{HEAD}team: {{name: shop}}
schema:
  - name: S
    properties:
      - {{name: phone, logicalType: object, primaryKey: true}}
      - {{name: details, logicalType: object, logicalTypeOptions: {{required: [born]}}}}
      - {{name: total, quality: [{{type: custom, engine: headrace, implementation: {{check: total > 0}}}}]}}
"""
    shared = "schemas/unit.avsc", "", '{"type": "enum", "name": "Unit", "symbols": ["KG"]}'
    assert check(Workspace(edited(tmp_path, ("contracts/spare.yaml", "", spare), shared))).ok


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('{"type": "array", "items": "top level must be a record"}', 1),
        ('{"type":\n"enum",}', 2),
        ("[" * 5_000, 1),
    ],
    ids=["unknown type", "not JSON", "too deep"],
)
def test_a_faulty_schema_that_no_pipeline_names_is_an_error_whatever_its_message(tmp_path, text, line):
    write_workspace(tmp_path)
    report = check(Workspace(edited(tmp_path, ("schemas/spare.avsc", "", text))))
    assert [(one.file, one.line) for one in errors(report)] == [("schemas/spare.avsc", line)]


def test_a_fixture_whose_verdict_changes_fails_at_its_line_with_no_personal_value(tmp_path):
    write_workspace(tmp_path)
    cases = (
        "  - {name: zeros, record: {order_id: 007, currency: 007}, expect: accepted}\n"
        "  - {name: mail, record: {customer_email: ann.example}, expect: accepted}\n"
        "  - {name: typo, record: {total_amont: 1}, expect: accepted}\n"
        "  - {name: again, after: [{}], expect: duplicate}\n"
    )
    edited(tmp_path, (FIXTURES, "", cases), (CONTRACT, "minimum: 0", "minimum: -1000"))
    negative, zeros, mail, typo = errors(check(Workspace(tmp_path)))
    assert (negative.file, negative.line) == (FIXTURES, 22) and "but it is accepted" in negative.message
    assert "007" in zeros.message and "total_amount" in typo.fix
    assert "format" in mail.message and "ann" not in mail.message


def test_a_git_base_is_read_from_a_subfolder_and_a_ref_is_never_an_option(tmp_path):
    git(tmp_path, "init", "-b", "main")
    workspace = Workspace(example(tmp_path / "data" / "gate"))
    assert check(workspace, "HEAD").ok
    git(tmp_path, "commit", "--allow-empty", "-m", "Start")
    assert [one.change for one in check(workspace, "main").changes] == ["added"]
    commit(tmp_path)
    assert check(workspace, "main").changes == ()
    edited(workspace.root, TAX)
    assert "meaning" in {one.kind for one in errors(check(workspace, "main"))}
    for ref in ("--git-dir", "nowhere", "", "^main"):
        with pytest.raises(ConfigError, match="neither a folder nor a git ref"):
            check(workspace, ref)

    commit(tmp_path)
    git(tmp_path, "clone", "--depth=1", tmp_path.as_uri(), "clone")
    with pytest.raises(ConfigError, match="shallow"):
        check(Workspace(tmp_path / "clone/data/gate"), "HEAD~1")


def test_a_moved_workspace_is_compared_with_its_old_folder_and_annotated_from_the_top(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path.parent))
    git(tmp_path, "init", "-b", "main")
    example(tmp_path / "old")
    commit(tmp_path)
    assert [one.change for one in check(Workspace(example(tmp_path / "other")), "main").changes] == ["added"]
    moved = edited((tmp_path / "old").rename(tmp_path / "new"), TAX)
    said = run(moved, "--base", "main", "--format", "github", status=1)
    assert said.startswith(f"::error file=new/{CONTRACT},") and "tax goes from" in said


@pytest.mark.parametrize(
    "edit",
    [
        (SCHEMA, "{", "[" * 100_000),
        (PIPELINE, SCHEMA, "x" * 300),
        (PIPELINE, CONTRACT, "contracts"),
        (FIXTURES, "", "cases: [{name: a}]"),
        (FIXTURES, "", "cases: []"),
    ],
    ids=["nested without end", "a name too long", "a folder", "a faulty case", "no case"],
)
def test_an_odd_file_is_a_finding_with_a_fix(tmp_path, edit):
    report = check(Workspace(example(tmp_path / "new", edit)), example(tmp_path / "base"))
    assert [(one.file, bool(one.fix)) for one in errors(report)] == [(edit[0], True)]


def test_a_faulty_base_does_not_block_the_change_that_mends_it(tmp_path):
    base = example(tmp_path / "base", (SCHEMA, '"fields"', "fields"))
    report = check(Workspace(example(tmp_path / "new")), base)
    assert (report.ok, report.risk, [one.kind for one in report.findings]) == (True, "high", ["base"])


def test_users_text_stays_text_in_every_format(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    root = example(tmp_path / "a,b", (PIPELINE, "", '"<x>&\\e[31m\\n::error::100%": 1\n'))
    assert "\x1b" not in run(root, status=1) and "\n::error" not in run(root, status=1)
    annotation, _ = run(
        root, "--format", "github", "--junit", tmp_path / "out/junit.xml", status=1
    ).splitlines()
    assert (
        annotation.startswith("::error file=a%2Cb/pipelines/orders.yaml,line=7,") and "100%25" in annotation
    )
    suite = ElementTree.parse(tmp_path / "out/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("3", "1")
    assert "<x>&" in suite.find("testcase/failure").get("message")


def test_an_environment_adds_its_registry_its_readers_and_its_records(deployment, tmp_path_factory):
    from confluent_kafka import Consumer, TopicPartition

    from headrace.ops.publish.publisher import publish

    write_workspace(deployment.root)
    write_workspace(base := tmp_path_factory.mktemp("base"))
    deployment.apply()
    publish(deployment.workspace.stream("orders"), deployment.catalog, deployment.root / "samples/orders.csv")
    for group in ("billing", "stranger"):
        consumer = Consumer(
            {"bootstrap.servers": deployment.env.bootstrap, "group.id": deployment.env.prefix + group}
        )
        consumer.commit(
            offsets=[TopicPartition(deployment.topic("validated", "orders"), 0, 0)], asynchronous=False
        )
        consumer.close()

    edits = ("minimum: 0", "minimum: -1000"), ("{value: GBP}, ", ""), ("[PAID, CANCELLED]", "[CANCELLED]")
    edited(deployment.root, *((CONTRACT, *edit) for edit in edits))
    report = check(deployment.workspace, base, env=deployment.env, sample=100)
    impact = report.as_json()["impact"]["orders"]
    assert (impact["sampled"], impact["more"], impact["fewer"]) == (6, 3, 1)
    by_rule = {one["rule"]: (one["more"], one["fewer"]) for one in impact["rules"]}
    assert by_rule == {"order_life": (2, 0), "enum": (1, 0), "minimum": (0, 1)}
    assert "@" not in json.dumps(report.as_json())
    (stranger,) = [one for one in report.findings if one.kind == "consumer"]
    assert "stranger" in stranger.message

    edited(deployment.root, (SCHEMA, '{"name": "lat"', '{"name": "n", "type": "int"}, {"name": "lat"'))
    assert "registry" in {one.kind for one in errors(check(deployment.workspace, env=deployment.env))}
