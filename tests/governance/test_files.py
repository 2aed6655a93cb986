import json

import pytest

from headrace.core.errors import InvalidFiles
from headrace.governance.files import read_tree, require_no_secrets, temporary_checkout
from headrace.governance.resources import InvalidTree, affected, resources_of, with_changes
from headrace.schemas.supported import SCHEMA_SUFFIXES
from tests.events import write_stream
from tests.governance.driver import policy
from tests.schemas.wire import record


def test_the_tree_is_what_resources_read_however_a_checkout_ends_its_lines(tmp_path):
    write_stream(tmp_path)
    more = {
        "ops/policy.yaml": policy(),
        "connectors/shop.yaml": "stream: events\npython: ./connectors/shop.py:fetch\n",
        "connectors/shop.py": "def fetch(request): ...\n",
        "contracts/fixtures.yaml": "email: someone@example.com\n",
    }
    for path, text in more.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text, encoding="utf-8-sig", newline="\r\n")
    tree = read_tree(tmp_path)
    assert list(resources_of(tree)) == ["connector/shop", "policy", "stream/events"]
    assert [tree.get(path) for path in more] == [*list(more.values())[:3], None]
    with temporary_checkout(tree) as copy:
        assert (copy.names(), read_tree(copy.root)) == (["events"], tree)


def governed(root, files):
    write_stream(root)
    for path, text in {"ops/policy.yaml": policy(), **files}.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return read_tree(root)


@pytest.mark.parametrize("suffix", SCHEMA_SUFFIXES)
def test_kept_schemas_of_every_format_are_governed(tmp_path, suffix):
    kept = f"schemas/kept/events/1.0.0{suffix}"
    assert kept in resources_of(governed(tmp_path, {kept: "{}"}))["stream/events"]


def test_a_change_to_an_imported_file_is_a_change_to_the_stream(tmp_path):
    files = {
        "pipelines/events.yaml": "contract: c.yaml\nschema: [schemas/a.avsc, schemas/b.avsc]\n",
        "c.yaml": "",
        "schemas/a.avsc": json.dumps(record("A", price="Money")),
        "schemas/b.avsc": json.dumps(record("B", n="int")),
        "schemas/shared/money.avsc": json.dumps(record("Money", cents="long")),
    }
    tree = governed(tmp_path, files | {"schemas/other.avsc": json.dumps(record("Other", n="int"))})
    assert resources_of(tree)["stream/events"].keys() == {*files, ".reads/stream/events"}
    assert list(affected(tree, {"schemas/shared/money.avsc": "{}"})) == ["stream/events"]
    with temporary_checkout(tree) as copy:
        assert read_tree(copy.root) == tree


def test_a_stream_with_no_schema_is_valid_only_in_a_tree_that_says_so(tmp_path):
    tree = governed(tmp_path, {"pipelines/events.yaml": "contract: c.yaml\n", "c.yaml": ""})
    assert "c.yaml" in resources_of(tree)["stream/events"]
    with pytest.raises(InvalidTree, match="missing"):
        resources_of(with_changes(tree, {".reads/stream/events": None}))


@pytest.mark.parametrize("line", ["../outside.proto", "/etc/passwd", ".reads/stream/other"])
def test_a_listing_names_no_file_outside_the_workspace(tmp_path, line):
    with pytest.raises(InvalidTree, match="outside the workspace"):
        resources_of(governed(tmp_path, {}) | {".reads/stream/events": line, line: ""})


@pytest.mark.parametrize("suffix", [".json", ".proto"])
def test_stored_trees_are_valid_with_kept_avro_schemas_and_no_others(tmp_path, suffix):
    write_stream(tmp_path)
    (tmp_path / "ops").mkdir(exist_ok=True)
    (tmp_path / "ops/policy.yaml").write_text(policy())
    tree, kept = read_tree(tmp_path), "schemas/kept/events/1.0.0"
    assert f"{kept}.AVSC" in resources_of(tree | {f"{kept}.AVSC": "{}"})["stream/events"]
    with pytest.raises(InvalidTree, match="nothing reads"):
        resources_of(tree | {kept + suffix: "{}"})


@pytest.mark.parametrize(
    ("suffix", "line"),
    [
        ("yaml", "headers: {Authorization: 'Bearer %s'}"),
        ("yaml", "url: https://example.com/items?api_key=%s"),
        ("yaml", "options: {db: 'postgres://me:%s@example.com/shop'}"),
        ("yaml", "options: {shop: {password: '%s'}}"),
        ("py", "API_TOKEN = '%s'"),
    ],
)
def test_a_secret_written_into_a_connector_is_refused_without_being_quoted(suffix, line):
    file = f"connectors/shop.{suffix}"
    with pytest.raises(InvalidFiles, match=f"{file}:2: this looks like a secret") as refusal:
        require_no_secrets({file: "#\n" + line % "s3cret-s3cret"})
    assert "s3cret" not in str(refusal.value)
    require_no_secrets({file: line % "${SECRET}"})
