"""The rules of docs/architecture.md that import-linter cannot hold."""

import ast
import re
from collections import Counter
from pathlib import Path
from pkgutil import resolve_name

import pytest

REPOSITORY = Path(__file__).parents[1]
SOURCE = REPOSITORY / "src/headrace"
#: What the manual of a release has shown. Users' programs import these.
PUBLIC = {
    "client": "Consumer Producer Record Rejected Undelivered",
    "client.agents": "faust_app validated_topic",
    "client.catalog": "Catalog",
    "client.health": "read_health",
    "client.nearby": "nearby",
    "client.workspace": "Workspace",
    "cluster": "Cluster",
    "connectors": "ItemIterator Page PageRequest read_connector",
    "connectors.errors": "PermanentError TransientError",
    "errors": "Blocked ConfigError Refused Unreachable",
    "ops.check": "check",
    "ops.monitor.watch": "judge_once",
    "settings": "load_environment",
}


def definitions(*kinds):
    trees = (ast.parse(path.read_text()) for path in SOURCE.rglob("*.py"))
    return [node.name for tree in trees for node in ast.walk(tree) if isinstance(node, kinds)]


@pytest.mark.parametrize("module", PUBLIC)
def test_a_documented_import_keeps_working(module):
    assert all(callable(resolve_name(f"headrace.{module}:{name}")) for name in PUBLIC[module].split())


def test_no_two_classes_share_a_name():
    counts = Counter(name.lstrip("_") for name in definitions(ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_architecture_pages_name_only_files_and_classes_that_exist():
    pages = "".join((REPOSITORY / f"docs/{page}.md").read_text() for page in ("architecture", "internals"))
    quoted = re.findall(r"`([^`\n]+)`", pages)
    files = [path.as_posix() for root in (SOURCE, REPOSITORY / "tests") for path in root.rglob("*.py")]
    paths = [one for one in quoted if re.fullmatch(r"[a-z_/]+\.py", one)]
    assert [one for one in paths if not any(file.endswith(f"/{one}") for file in files)] == []
    classes = {one.split(".")[0] for one in quoted if re.fullmatch(r"([A-Z][a-z]+)+(\.\w+)?", one)}
    assert classes - {"GateDriver", "GovernanceDriver", "KafkaWorkspace"} <= set(definitions(ast.ClassDef))
