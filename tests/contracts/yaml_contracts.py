"""Builds contracts from the YAML that a user would write."""

import textwrap

import polars as pl
import pytest

from headrace.config.documents import parse_document
from headrace.contracts.loader import load_contract
from headrace.contracts.rules.rule import RuleSet
from headrace.core.errors import InvalidFiles

HEAD = "apiVersion: v3.2.0\nkind: DataContract\nid: orders\nversion: 1.0.0\n"
UTC_MS = pl.Datetime("ms", "UTC")


def load_file(text, columns):
    return load_contract(parse_document(text, "orders.yaml"), "shop.Order", pl.Schema(columns))


def load(body, columns):
    """`body` is the inside of the schema object, and starts on line 7."""
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return load_file(f"{HEAD}schema:\n  - name: Order\n{body}\n", columns)


def findings(body, columns, loader=load):
    with pytest.raises(InvalidFiles) as caught:
        loader(body, columns)
    return [(finding.line, finding.message) for finding in caught.value.findings]


def validate(body, frame):
    contract = load(body, frame.schema)
    assert contract.unenforced == ()
    return RuleSet(contract.rules).validate(frame)


def broken(body, frame):
    """For each row, the rules that it broke as `rule field`."""
    errors = validate(body, frame).errors
    return [
        [f"{each.rule} {each.field}".strip() for each in errors.get(row, [])] for row in range(len(frame))
    ]


def check(sql, more=""):
    sql = sql.replace("'", "''")
    return f"quality: [{{id: c, type: custom, engine: headrace, implementation: {{check: '{sql}'}}{more}}}]"
