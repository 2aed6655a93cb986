"""The quarantine's commands on the real stack."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace.catalog.quarantine import quarantine_depth
from headrace.contracts.display import RecordDisplay
from headrace.core.errors import ConfigError, Refused, Unreachable
from headrace.governance.audit_log import AuditNotes
from headrace.kafka.cluster import Cluster
from headrace.ops.quarantine.commands import classify_records, discard_records
from headrace.ops.quarantine.erase import erase_records
from headrace.ops.quarantine.export import EditedFile, export_records, show_record
from headrace.ops.quarantine.listing import list_quarantine
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.quarantine.repair import Assignments
from headrace.ops.quarantine.replay import dry_run_replay, replay_records
from headrace.ops.quarantine.selection import RecordSelector, Selection
from tests.events import event
from tests.kafka_workspace import eventually
from tests.pipelines.gate.stages.test_transitions import HOME, life, step

SECRET = "ada@example.com"
JSON = [("content-type", b"application/json")]


def choose(deployment, **criteria):
    return RecordSelector(
        Quarantine(deployment.workspace, deployment.catalog, "events"), Selection(**criteria)
    )


def listing(deployment):
    return list_quarantine(choose(deployment).quarantine)


def replay(deployment, *sets, **criteria):
    selector = choose(deployment, **criteria)
    return replay_records(selector, Assignments(sets, selector) if sets else None)


def drain(deployment):
    deployment.drain(only=["gate"])


def test_replays_queued_with_no_worker_recover_each_key_in_order(deployment):
    deployment.stream(account=HOME, more=life().replace("10s", "1h"))
    for account in "abcdef":
        states = [step(1, "NEW", account, amount=-3), step(2, "PAID", account), step(3, "SENT", account)]
        deployment.send(states, partition=1)
    drain(deployment)
    selector = choose(deployment)
    assert dry_run_replay(selector)["would_fail"] == 18
    assert dry_run_replay(selector, Assignments(["amount=ABS(amount)"], selector))["would_pass"] == 18
    for _ in range(2):
        assert "headrace run" in replay(deployment, "amount=ABS(amount)")["waiting"]
    drain(deployment)
    for account in "abcdef":
        assert [one["note"] for one in deployment.accepted() if one["account"] == account] == [
            "NEW",
            "PAID",
            "SENT",
        ]
    assert deployment.outcome_counts() == (18, 18, 18, 0)
    assert deployment.status()["replayed"] == 18
    assert (listing(deployment)["open"], quarantine_depth(deployment.catalog, "events")) == (0, (0, None))


def test_records_are_grouped_classified_discarded_and_accepted_once_from_two_terminals(deployment):
    deployment.stream(id="")
    deployment.send([event(n, -n) for n in range(1, 41)], headers=[("headrace.producer", b"till")])
    deployment.send([b"junk"])
    with deployment.running():
        eventually(lambda: listing(deployment)["open"] == 41)
        first = listing(deployment)["groups"][0]
        # Each record has a message of its own, yet they are one group.
        assert (first["count"], first["field"], first["producer"]) == (40, "amount", "till")
        classify_records(choose(deployment, producer="till"), "producer-bug")
        assert replay(deployment, where="amount > -11")["failed_again"] == 10
        again = listing(deployment)["groups"][0]
        assert (again["count"], again["oldest"], again["classes"]) == (
            40,
            first["oldest"],
            {"producer-bug": 40},
        )
        assert show_record(choose(deployment, where="id = '1'"))["attempts"] == 1
        with pytest.raises(ConfigError, match="--reason"):
            discard_records(choose(deployment), " ")
        assert discard_records(choose(deployment, rule="framing"), "a test")["discarded"] == 1
        assert quarantine_depth(deployment.catalog, "events").open == 40
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda _: replay(deployment, "amount=-amount"), range(2)))
    assert sorted(one["amount"] for one in deployment.accepted()) == list(range(1, 41))
    assert listing(deployment) == {"open": 0, "missing": 0, "groups": []}


def test_a_selection_is_frozen_when_the_search_begins(deployment):
    deployment.stream(id="")
    deployment.send([event(1, -1)])
    with deployment.running():
        eventually(lambda: listing(deployment)["open"])
        search = choose(deployment).selected()
        found = next(search)
        deployment.send([event(n, -1) for n in range(8)])
        eventually(lambda: listing(deployment)["open"] == 9)
    assert (len(found), list(search)) == (1, [])


def test_masked_values_are_not_found_shown_or_lost_in_a_repair_by_hand(deployment):
    deployment.stream(note="tags: [pii]")
    deployment.send([event(1, -1, note=SECRET)], key=lambda _: SECRET)
    deployment.send([json.dumps(event(2, "two", note=SECRET)).encode(), SECRET.encode()], headers=JSON)
    drain(deployment)
    with pytest.raises(ConfigError, match="--reveal"):
        choose(deployment, where="note LIKE 'a%'")
    assert list(choose(deployment, keys=[SECRET]).selected()) == []
    selector = choose(deployment)
    revealed = RecordSelector(
        selector.quarantine, Selection(keys=[SECRET]), RecordDisplay(selector.quarantine.stream, True)
    )
    assert show_record(revealed)["value"]["note"] == SECRET
    with pytest.raises(ConfigError, match="not personal"):
        Assignments(["account=UPPER(note)"], revealed)
    assert len(dry_run_replay(selector, Assignments(["amount=-amount"], selector))["skipped"]) == 2

    file = deployment.root / "fix.jsonl"
    assert export_records(selector, file) == 3
    output = file.read_text() + deployment.command("quarantine", "show", "events", "--key", "1").stdout
    assert '"two"' not in output  # A value of the wrong type may belong to a personal field.
    edited = file.read_text().replace('"amount": -1', '"amount": 7').replace('"amount": "***"', '"amount": 2')
    file.write_text(edited.replace('"amount": 7', '"amuont": 7'))
    with pytest.raises(ConfigError, match=r"fix.jsonl:\d: amount is missing"):
        replay_records(selector, EditedFile(file, selector))
    file.write_text(edited, encoding="utf-8-sig", newline="\r\n")
    assert deployment.json("quarantine", "replay", "events", "--file", file)["selected"] == 3
    replay_records(revealed)
    drain(deployment)
    assert sorted((one["amount"], one["note"]) for one in deployment.accepted()) == [(2, SECRET), (7, SECRET)]
    output += str(listing(deployment)) + str(list(AuditNotes(deployment.cluster).events()))
    assert SECRET not in output
    assert all(
        SECRET.encode() not in one.read_bytes() for one in deployment.root.glob(".headrace/quarantine/*")
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"id": "primaryKey: true, tags: [pii]"},
        {"id": "", "account": "partitioned: true, tags: [pii]"},
        {"id": "", "note": "tags: [pii]"},
    ],
    ids=["primary key", "home key", "only a Kafka key"],
)
def test_a_key_that_may_be_personal_is_searched_only_with_a_reveal(deployment, fields):
    deployment.stream(**fields)
    with pytest.raises(ConfigError, match="keys may hold personal data"):
        choose(deployment, keys=[SECRET])
    quarantine = choose(deployment).quarantine
    revealed = RecordSelector(quarantine, Selection(keys=[SECRET]), RecordDisplay(quarantine.current, True))
    assert list(revealed.selected()) == []


def test_a_record_quarantined_by_reference_is_read_from_its_source(deployment):
    small = deployment.create_topic("small", 4, {"max.message.bytes": str(2**17)})
    deployment.stream(f"topics: {{quarantine: {small}}}")
    deployment.send([event(1, -1, note="x" * 2**18)])
    drain(deployment)
    replay(deployment, "amount=1")
    drain(deployment)
    assert [len(one["note"]) for one in deployment.accepted()] == [2**18]
    with pytest.raises(Refused, match="not ours"):
        erase_records(choose(deployment), "a test")


def test_erasing_removes_every_attempt_and_spares_the_rest_even_if_interrupted(deployment, monkeypatch):
    deployment.stream(id="")
    deployment.send([event(n, -1, note=SECRET if n == 5 else None) for n in range(12)])
    drain(deployment)
    replay(deployment)
    with pytest.raises(Refused, match="queued"):
        erase_records(choose(deployment, where="id = '5'"), "asked to")
    drain(deployment)

    def fail(*_):
        raise Unreachable("cut off")

    with monkeypatch.context() as patch:
        patch.setattr(Cluster, "trim", fail)
        with pytest.raises(Unreachable):
            erase_records(choose(deployment, where="id = '5'"), "asked to")
    assert listing(deployment)["open"] == 12
    assert erase_records(choose(deployment, where="id = '5'"), "asked to")["erased"] == 1
    kept = [message.value() for message in deployment.read("quarantine")]
    assert len(kept) == 22
    assert not any(SECRET.encode() in value for value in kept)
    assert listing(deployment)["open"] == 11
    assert replay(deployment, "amount=1")["selected"] == 11
    drain(deployment)
    assert deployment.accepted_ids() == sorted(str(n) for n in range(12) if n != 5)
    assert quarantine_depth(deployment.catalog, "events").open == 0
