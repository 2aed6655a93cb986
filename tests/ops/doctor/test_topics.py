import pytest

from headrace.catalog import topic_configs
from headrace.ops.doctor.topics import ReplicaCounts, TopicUse, check_replication, check_settings

DEFAULTS = {"cleanup.policy": "delete", "retention.ms": "604800000", "max.message.bytes": "1048588"}


@pytest.mark.parametrize(
    ("copies", "brokers", "expected"),
    [
        (ReplicaCounts(3, 3, 2), 3, []),
        (ReplicaCounts(3, 2, 2), 2, [("warning", "2 of 3 replicas in sync")]),
        (ReplicaCounts(3, 1, 2), 3, [("error", "writes are refused")]),
        (ReplicaCounts(3, 3, 1), 3, [("error", "one disk")]),
        (ReplicaCounts(3, 3, 3), 3, [("warning", "spares no broker")]),
        (ReplicaCounts(2, 2, 1), 5, [("error", "the cluster has 5 brokers")]),
        (ReplicaCounts(1, 1, 1), 1, [("warning", "replication 1")]),
        (ReplicaCounts(1, 0, 1), 1, [("warning", "replication 1"), ("error", "0 of 1")]),
    ],
)
def test_replication_is_checked_against_what_the_cluster_allows(copies, brokers, expected):
    notes = list(check_replication({"a": copies, "b": copies}, brokers))
    assert [note.level for note in notes] == [level for level, _ in expected]
    for note, (_, words) in zip(notes, expected, strict=True):
        assert note.message.startswith("a, b: ") and words in note.message


@pytest.mark.parametrize(
    ("role", "use", "changed", "levels"),
    [
        *((role, {}, {}, []) for role in topic_configs.configs_by_role(0)),
        ("journal", {}, {"retention.bytes": "1000"}, ["error"]),
        ("ledger", {}, {"cleanup.policy": "delete"}, ["error"]),
        ("ledger", {}, {"unclean.leader.election.enable": "true"}, ["error"]),
        ("inbox", {}, {"message.timestamp.after.max.ms": "3600000"}, ["error"]),
        ("quarantine", {}, {"retention.ms": "1"}, ["error"]),
        ("quarantine", {"ours": False}, {"retention.ms": "1"}, ["warning"]),
        ("validated", {}, {"retention.ms": "1"}, ["warning"]),
        ("validated", {"ours": False}, {"cleanup.policy": "compact", "retention.ms": "1"}, []),
        ("masked", {"expires": True}, {"retention.ms": "1"}, []),
        ("raw", {}, {"retention.ms": "3600000"}, ["warning"]),
        ("raw", {"ours": False}, {"message.timestamp.type": "CreateTime"}, ["warning"]),
    ],
)
def test_a_setting_is_an_error_where_it_loses_what_only_we_keep(role, use, changed, levels):
    wanted = topic_configs.configs_by_role(0)[role]
    notes = check_settings("t", TopicUse(role, wanted, **use), {**DEFAULTS, **wanted, **changed})
    assert [note.level for note in notes] == levels
