import re
from pathlib import Path

import pytest

from headrace.contracts.pipeline import Pipeline
from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError
from tests.events import write_stream


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("partitons: 4", "did you mean partitions"),
        ("dedupe: {windw: 1h}", "did you mean window"),
        ("dedupe: {window: 24}", "not a length of time"),
        ("dedupe: {ignore: [nite]}", "did you mean note"),
        ("partitions: 0", "greater than or equal to 1"),
        ("start: 2026", "not earliest, latest or a time"),
        ("eventTime: amount", "must be a timestamp"),
        ("geohash: {lat: note, lon: lon}", "must be a number"),
        ("geohash: {lat: lat, lon: lon, precision: 13}", "less than or equal to 12"),
        ("rateLimits: [{per: acount, limit: 1, window: 1m}]", "did you mean account"),
        ("rateLimits: [{limit: 0, window: 1m}]", "greater than or equal to 1"),
        ("rateLimits: [{per: account, limit: 1, window: 1m, action: throttle}]", "use per: stream"),
        ("rateLimits: [{limit: 1, window: 1m}, {per: stream, limit: 2, window: 60s}]", "keep one"),
        ("rateLimits: [{limit: 1, window: 1m}, {limit: 2, window: 1h, onOutage: allow}]", "same onOutage"),
    ],
)
def test_a_fault_in_a_pipeline_is_reported_by_file_and_line(tmp_path, line, complaint):
    write_stream(tmp_path, pipeline=line)
    with pytest.raises(ConfigError, match=f"^pipelines/events.yaml:3: .*{complaint}"):
        Workspace(tmp_path).streams()


def test_what_cannot_be_enforced_is_not_ignored(tmp_path):
    write_stream(tmp_path, "a", "dedupe: {window: 1h}", id="")
    write_stream(tmp_path, "b", "tombstones: pass", account="partitioned: true")
    with pytest.raises(ConfigError, match=r"a.yaml:3: dedupe needs a primary key.*\n.*b.yaml:3: a tombstone"):
        Workspace(tmp_path).streams()


def test_a_missing_or_broken_schema_is_reported_where_it_is(tmp_path):
    write_stream(tmp_path)
    schema = tmp_path / "schemas/events.avsc"
    schema.write_text('{\n"type": "record",\n}')
    with pytest.raises(ConfigError, match=r"schemas/events.avsc:\d: not valid JSON"):
        Workspace(tmp_path).streams()
    schema.unlink()
    with pytest.raises(ConfigError, match=r"pipelines/events.yaml:2: there is no file"):
        Workspace(tmp_path).streams()


def test_files_saved_on_windows_load(tmp_path):
    write_stream(tmp_path, pipeline="start: 2026-01-31")
    for path in tmp_path.glob("*/*"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Workspace(tmp_path).stream("events").pipeline.start == "2026-01-31"


def test_the_reference_lists_every_key_and_no_other():
    page = (Path(__file__).parents[2] / "docs/pipelines.md").read_text()
    table = page.split("## Keys")[1].split("\n## ")[0]
    schema = Pipeline.model_json_schema()

    def keys(model, stem=""):
        for name, part in model["properties"].items():
            inner = re.search(r"#/\$defs/(\w+)", str(part))
            yield from keys(schema["$defs"][inner[1]], f"{stem}{name}.") if inner else [stem + name]

    assert sorted(re.findall(r"^\| `([\w.]+)`", table, re.MULTILINE)) == sorted(keys(schema))
