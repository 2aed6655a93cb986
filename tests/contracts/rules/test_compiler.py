"""A new kind of rule takes one function and one line in KINDS."""

import polars as pl
import pytest

from headrace.contracts.rules.compiler import KINDS
from headrace.contracts.rules.rule import Rule, value_message
from tests.contracts.yaml_contracts import broken
from tests.edits import MINOR, c, checked, errors


def compile_prefix(rule):
    rule.settings.check_keys(("field", "text"))
    if prop := rule.subject():
        text = rule.settings["text"].text
        message = value_message(prop.field, rule.layout.personal, f"does not start with {text}")
        yield Rule(rule.name, prop.field, ~prop.field.column.str.starts_with(text), message, rule.severity)


@pytest.fixture(autouse=True)
def prefix_kind(monkeypatch):
    monkeypatch.setitem(KINDS, "prefix", compile_prefix)


def prefix(text):
    settings = f"{{field: order_id, text: {text}}}"
    return f"{{type: custom, engine: headrace, implementation: {{prefix: {settings}}}}}"


def test_a_new_kind_of_rule_validates_records():
    body = f"properties: [{{name: order_id}}]\nquality: [{prefix('A')}]"
    assert broken(body, pl.DataFrame({"order_id": ["A1", "B1"]})) == [[], ["prefix order_id"]]


def test_a_change_to_a_new_kind_of_rule_is_breaking(tmp_path):
    shared = [c("      - id: plaus", f"      - {prefix('A')}\n      - id: plaus")]
    report = checked(tmp_path, [c("text: A", "text: B"), MINOR], shared)
    assert {one.kind for one in errors(report)} == {"tightened", "loosened", "version"}
