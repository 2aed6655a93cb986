import msgspec
import pytest

from headrace.catalog.manifest import Manifest, StreamKeys, StreamTopics
from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError
from headrace.ops.apply.stream import _home_notes
from tests.edits import c, checked, errors, p
from tests.events import SCHEMA, write_stream

DATE = {"type": "int", "logicalType": "date"}
TIMESTAMP = {"type": "long", "logicalType": "timestamp-millis"}


def stream_with(root, name, kind, terms="", pipeline=""):
    """With one more field, which is `partitioned`."""
    schema = {**SCHEMA, "fields": [*SCHEMA["fields"], {"name": name, "type": kind}]}
    write_stream(root, pipeline=pipeline, schema=schema)
    file, line = (
        root / "contracts/events.odcs.yaml",
        f"      - {{name: {name}, partitioned: true, {terms}}}\n",
    )
    file.write_text(file.read_text().replace("    quality:", f"{line}    quality:"))
    return Workspace(root).stream("events")


@pytest.mark.parametrize(
    ("name", "kind", "terms", "is_home"),
    [
        ("placed", DATE, "", False),
        ("placed", TIMESTAMP, "", False),
        ("placed", "string", "logicalType: date", False),
        ("dt", "string", "", False),
        ("o_orderdate", "string", "", False),
        ("yyyymmdd", "int", "", False),
        ("orderYear", "int", "", False),
        ("region", {"type": "enum", "name": "Region", "symbols": ["EU", "US"]}, "", False),
        ("region", "string", "enum: [{value: EU}, {value: US}]", False),
        ("paid", "boolean", "", False),
        ("candidate", "string", "", True),
        ("customer_id", "long", "", True),
    ],
)
def test_a_storage_partition_is_not_a_home_key_and_apply_reports_that(tmp_path, name, kind, terms, is_home):
    stream = stream_with(tmp_path, name, kind, terms)
    keys = StreamKeys.of(stream)
    assert (keys.partitioned, keys.infers_home) == (((name,), False) if is_home else ((), True))
    assert ["describe storage" in note for note in _home_notes(keys, stream)] == [True] * (not is_home)


def test_a_stream_that_was_applied_with_a_date_as_its_home_keeps_it(tmp_path):
    stream = stream_with(tmp_path, "day", DATE)
    keys = msgspec.json.decode(
        b'{"partitioned": ["day"], "primary": ["id"], "keeps_state": true}', type=StreamKeys
    )
    manifest = Manifest(stream="events", partitions=4, topics=StreamTopics.of(stream, ""), keys=keys)
    for same in stream, stream_with(tmp_path, "day", DATE, pipeline="home: day"):
        manifest.require_fixed_parts(same, "")
        assert keys.updated(same) == keys
    assert "the home stays day" in next(_home_notes(keys, stream))
    for other in "key", "primaryKey", "account":
        with pytest.raises(ConfigError, match=r"fixed the home as day.*set `home: \[day\]`"):
            manifest.require_fixed_parts(stream_with(tmp_path, "day", DATE, pipeline=f"home: {other}"), "")


@pytest.mark.parametrize(
    ("lines", "id", "complaint"),
    [
        ("home: acount", "primaryKey: true", "no field acount.*account"),
        ("home: []", "primaryKey: true", "key, primaryKey, a field"),
        ("home: 3", "primaryKey: true", "key, primaryKey, a field"),
        ("home: primaryKey", "", "there is no primary key"),
        ("home: note\ndedupe: {ignore: [note]}", "primaryKey: true", "note is in dedupe.ignore"),
        ("tombstones: pass\nhome: note", "primaryKey: true", "home must be the primary key"),
    ],
)
def test_a_home_that_cannot_work_is_reported_by_line(tmp_path, lines, id, complaint):
    write_stream(tmp_path, pipeline=lines, id=id)
    with pytest.raises(ConfigError, match=f"^pipelines/events.yaml:3: .*{complaint}"):
        Workspace(tmp_path).streams()


@pytest.mark.parametrize(
    ("before", "after", "kinds"),
    [
        ([], [p("home: order_id\n")], set()),
        ([], [p("home: customer_id\n")], {"partitioning"}),
        ([p("home: key\n")], [p("home: customer_id\n")], {"partitioning"}),
        ([c("partitioned: true", "")], [c("partitioned: true", ""), p("home: order_id\n")], set()),
    ],
)
def test_check_fails_a_change_of_home_but_not_its_first_declaration(tmp_path, before, after, kinds):
    assert {one.kind for one in errors(checked(tmp_path, after, before=before))} - {"version"} == kinds
