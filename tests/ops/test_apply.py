import json

import pytest
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient

from headrace.cluster import Cluster
from headrace.errors import ConfigError, Refused, Unreachable
from headrace.ops.subjects import Subjects
from tests.events import SCHEMA, event, write_stream


@pytest.fixture
def registry(site):
    return SchemaRegistryClient({"url": site.env.registry.url})


def made(site, registry):
    names = [*site.admin.list_topics(timeout=10).topics, *registry.get_subjects()]
    return sorted(name.removeprefix(site.env.prefix) for name in names if name.startswith(site.env.prefix))


def with_field(field):
    return {**SCHEMA, "fields": [*SCHEMA["fields"], field]}


def test_a_dry_run_says_what_apply_then_does_and_a_second_apply_does_nothing(site, registry):
    write_stream(site.root)
    planned = site.apply(dry_run=True)
    assert made(site, registry) == []
    assert site.apply() == planned
    roles = [
        "inbox",
        "journal",
        "ledger",
        "open",
        "quarantine",
        "raw",
        "raw-value",
        "validated",
        "validated-value",
    ]
    assert made(site, registry) == [
        *(f"events.{role}" for role in roles),
        *(f"headrace.{name}" for name in ("acks", "audit", "catalog", "health", "monitor")),
        "headrace.rejections.events",
    ]
    manifest = site.catalog.get("events")
    assert site.apply()["events"].changes == []
    assert site.catalog.get("events") == manifest


def test_nothing_that_remembers_forgets_by_time_and_raw_records_get_the_brokers_time(site):
    site.stream()
    configs = {
        role: site.cluster.config(name) for role, name in site.catalog.get("events").topics.by_role().items()
    }
    assert {configs[role]["retention.ms"] for role in ("inbox", "journal", "quarantine")} == {"-1"}
    assert configs["ledger"]["cleanup.policy"] == "compact"
    assert configs["raw"]["message.timestamp.type"] == "LogAppendTime"


def test_topics_and_subjects_that_others_made_are_never_altered(site, registry):
    raw, validated = site.create_topic("in", 3), site.create_topic("out", 3)
    older = {**SCHEMA, "fields": SCHEMA["fields"][:3]}
    registry.register_schema(f"{raw}-value", Schema(json.dumps(older)))
    before = [site.cluster.config(name) for name in (raw, validated)]
    notes = site.stream(f"topics: {{raw: {raw}, validated: {validated}}}")["events"].notes
    assert [site.cluster.config(name) for name in (raw, validated)] == before
    assert registry.get_versions(f"{raw}-value") == [1]
    assert site.catalog.get("events").partitions == 3
    assert "approximate" in notes[0]


def test_someone_elses_validated_subject_must_hold_the_schema_already(site, registry):
    subject = f"{site.env.prefix}events.validated-value"
    registry.register_schema(subject, Schema(json.dumps({**SCHEMA, "fields": SCHEMA["fields"][:3]})))
    with pytest.raises(Refused, match="not ours to alter"):
        site.stream()
    registry.register_schema(subject, Schema(json.dumps(SCHEMA)))
    site.apply()
    assert site.catalog.get("events").own_subjects == {f"{site.env.prefix}events.raw-value"}


@pytest.mark.parametrize(
    ("kind", "text", "name"),
    [
        ("PROTOBUF", 'syntax = "proto3"; message A {}', "Protobuf"),
        ("JSON", '{"type": "object"}', "JSON Schema"),
    ],
)
def test_protobuf_and_json_schema_subjects_are_refused_before_anything_is_made(
    site, registry, kind, text, name
):
    registry.register_schema(f"{site.env.prefix}events.raw-value", Schema(text, kind))
    write_stream(site.root, "a-fine-one")
    with pytest.raises(ConfigError, match=f"{name}, which is not supported yet"):
        site.stream()
    assert made(site, registry) == ["events.raw-value"]


def test_a_changed_schema_needs_an_apply_and_must_be_compatible(site):
    site.stream()
    site.send([event(1)])
    with pytest.raises(Refused, match="incompatible"):
        site.stream(schema=with_field({"name": "tag", "type": "string"}))
    write_stream(site.root, schema=with_field({"name": "tag", "type": "string", "default": ""}))
    with pytest.raises(ConfigError, match="headrace apply"):
        site.drain()
    site.apply()
    site.drain()
    assert site.books() == (1, 1, 0, 0)


@pytest.mark.parametrize(
    ("change", "what"),
    [
        ({"pipeline": "partitions: 8"}, "partitions"),
        ({"pipeline": "topics: {validated: elsewhere}"}, "topics"),
        ({"account": "primaryKey: true"}, "primary key"),
        ({"account": "partitioned: true"}, "partitioned field"),
    ],
)
def test_what_places_a_record_is_fixed_at_the_first_apply(site, change, what):
    site.stream()
    with pytest.raises(ConfigError, match=f"fixed the {what}"):
        site.stream(**change)


@pytest.mark.parametrize(("owner", "step"), [(Cluster, "create"), (Subjects, "register")])
def test_an_interrupted_apply_is_finished_by_the_next(site, monkeypatch, owner, step):
    site.stream(name="first")
    original = getattr(owner, step)

    def interrupted(*arguments):
        result = original(*arguments)
        if owner is Cluster or arguments[0].lacking:
            raise Unreachable("cut off")
        return result

    with monkeypatch.context() as patch, pytest.raises(Unreachable):
        patch.setattr(owner, step, interrupted)
        site.stream(name="second")
    site.apply()
    manifest = site.catalog.get("second")
    assert (len(manifest.own_topics), len(manifest.own_subjects)) == (7, 2)


@pytest.mark.parametrize(
    ("role", "partitions", "config", "complaint"),
    [
        ("journal", 4, {}, "does not know it as ours"),
        ("validated", 2, {}, "needs 4"),
        ("quarantine", 4, {"cleanup.policy": "compact"}, "would forget"),
        ("quarantine", 4, {"max.message.bytes": "1000"}, "raise it"),
    ],
)
def test_an_existing_topic_that_cannot_keep_the_promises_is_refused(
    site, role, partitions, config, complaint
):
    site.create_topic(f"events.{role}", partitions, config)
    with pytest.raises(ConfigError, match=complaint):
        site.stream()


@pytest.mark.parametrize(
    ("topics", "complaint"),
    [("{raw: misspelt}", "no such topic"), ("{raw: same, validated: same}", "two uses")],
)
def test_topic_names_that_make_no_sense_are_refused(site, topics, complaint):
    with pytest.raises(ConfigError, match=complaint):
        site.stream(f"topics: {topics}")


def test_an_existing_topic_whose_schema_the_pipeline_cannot_read_is_refused(site, registry):
    raw = site.create_topic("in", 1)
    registry.register_schema(f"{raw}-value", Schema(json.dumps({**SCHEMA, "name": "Account"})))
    with pytest.raises(Refused, match="cannot read the latest schema"):
        site.stream(f"topics: {{raw: {raw}}}")


def test_a_raw_topic_with_no_real_limit_on_size_works(site):
    site.create_topic("events.raw", 4, {"max.message.bytes": str(2**31 - 1)})
    site.stream()
    site.send([event(1)])
    site.drain()
    assert site.books() == (1, 1, 0, 0)


def test_an_objective_that_would_stop_the_monitor_is_refused(site, registry):
    rule = "{type: custom, engine: headrace, implementation: {reconciliation: {with: evnts, maxPercent: 1}}}"
    write_stream(site.root, more=f"      - {rule}")
    with pytest.raises(ConfigError, match="there is no stream evnts; did you mean events"):
        site.apply()
    assert made(site, registry) == []
