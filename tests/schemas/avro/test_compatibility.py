import json
import unittest

import pytest
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType
from avro.test import test_compatibility as tables

from headrace.schemas.avro.format import mismatches
from headrace.schemas.avro.parsing import parse_type
from headrace.schemas.model.resolution import level_checks
from headrace.schemas.model.types import Type


def tree(schema):
    """No stream's schema may hold an empty union, but the tables do."""
    return Type("union", "") if schema == [] else parse_type(schema)


def test_compatibility_agrees_with_every_case_of_the_tables_in_the_avro_wheel(monkeypatch):
    cases = []

    class Outermost:
        def get_compatibility(self, reader, writer):
            result = ReaderWriterCompatibilityChecker().get_compatibility(reader, writer)
            cases.append((reader, writer, result.compatibility is SchemaCompatibilityType.compatible))
            return result

    monkeypatch.setattr(tables, "ReaderWriterCompatibilityChecker", Outermost)
    outcome = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromModule(tables).run(outcome)
    assert outcome.wasSuccessful() and len(cases) > 100
    for reader, writer, compatible in cases:
        found = mismatches(*(tree(json.loads(str(one))) for one in (reader, writer)))
        assert (not found) == compatible, (str(reader), str(writer), found)


def logical(kind, name, **more):
    return {"type": kind, "logicalType": name, **more}


@pytest.mark.parametrize(
    ("reader", "writer", "compatible"),
    [
        (logical("long", "timestamp-micros"), logical("long", "timestamp-millis"), False),
        (logical("long", "local-timestamp-millis"), logical("long", "timestamp-millis"), False),
        (logical("long", "timestamp-millis"), logical("int", "date"), False),
        (logical("long", "timestamp-millis"), "long", False),
        (["null", logical("long", "timestamp-millis")], logical("long", "timestamp-millis"), True),
        (
            logical("bytes", "decimal", precision=9, scale=4),
            logical("bytes", "decimal", precision=9, scale=2),
            False,
        ),
        (
            logical("bytes", "decimal", precision=8, scale=2),
            logical("bytes", "decimal", precision=9, scale=2),
            False,
        ),
        (
            logical("bytes", "decimal", precision=10, scale=2),
            logical("bytes", "decimal", precision=9, scale=2),
            True,
        ),
        ("string", logical("bytes", "decimal", precision=9), False),
        ("string", logical("string", "uuid"), True),
        (logical("string", "uuid"), "string", False),
        ({"type": "string"}, "string", True),
    ],
)
def test_logical_types_count(reader, writer, compatible):
    assert (not mismatches(tree(reader), tree(writer))) == compatible


def test_a_recursive_type_is_compared_to_its_end():
    def chain(kind):
        fields = [{"name": "value", "type": kind}, {"name": "next", "type": ["null", "Link"]}]
        return tree({"type": "record", "name": "Link", "fields": fields})

    assert mismatches(chain("long"), chain("int")) == []
    assert [one.path for one in mismatches(chain("int"), chain("long"))] == ["value"]


def test_full_asks_for_both_directions():
    assert level_checks("FULL_TRANSITIVE") == {"BACKWARD", "FORWARD", "TRANSITIVE"}
    assert level_checks("NONE") == set()
