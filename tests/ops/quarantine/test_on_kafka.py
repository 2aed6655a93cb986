"""The quarantine's commands on the real stack."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace.client.audit import Audit
from headrace.client.display import Display
from headrace.cluster import Cluster
from headrace.errors import ConfigError, Refused, Unreachable
from headrace.ops.quarantine import Quarantine, depth
from headrace.ops.quarantine.closing import classify_records, discard_records
from headrace.ops.quarantine.erasing import erase_records
from headrace.ops.quarantine.files import EditedFile, export_records
from headrace.ops.quarantine.listing import list_quarantine
from headrace.ops.quarantine.repairs import Assignments
from headrace.ops.quarantine.replay import rehearse_replay, replay_records
from headrace.ops.quarantine.selection import Chooser, Selection
from headrace.ops.quarantine.showing import show_record
from tests.events import event
from tests.pipelines.gate.test_transitions import HOME, life, step
from tests.site import eventually

SECRET = "ada@example.com"
JSON = [("content-type", b"application/json")]


def choose(site, **criteria):
    return Chooser(Quarantine(site.workspace, site.catalog, "events"), Selection(**criteria))


def listing(site):
    return list_quarantine(choose(site).quarantine)


def replay(site, *sets, **criteria):
    chooser = choose(site, **criteria)
    return replay_records(chooser, Assignments(sets, chooser) if sets else None)


def drain(site):
    site.drain(only=["gate"])


def test_replays_queued_with_no_worker_recover_each_key_in_order(site):
    site.stream(account=HOME, more=life().replace("10s", "1h"))
    for account in "abcdef":
        states = [step(1, "NEW", account, amount=-3), step(2, "PAID", account), step(3, "SENT", account)]
        site.send(states, partition=1)
    drain(site)
    chooser = choose(site)
    assert rehearse_replay(chooser)["would_fail"] == 18
    assert rehearse_replay(chooser, Assignments(["amount=ABS(amount)"], chooser))["would_pass"] == 18
    for _ in range(2):
        assert "headrace run" in replay(site, "amount=ABS(amount)")["waiting"]
    drain(site)
    for account in "abcdef":
        assert [one["note"] for one in site.accepted() if one["account"] == account] == [
            "NEW",
            "PAID",
            "SENT",
        ]
    assert site.books() == (18, 18, 18, 0)
    assert site.status()["replayed"] == 18
    assert (listing(site)["open"], depth(site.catalog, "events")) == (0, (0, None))


def test_records_are_grouped_classed_discarded_and_accepted_once_from_two_terminals(site):
    site.stream(id="")
    site.send([event(n, -n) for n in range(1, 41)], headers=[("headrace.producer", b"till")])
    site.send([b"junk"])
    with site.running():
        eventually(lambda: listing(site)["open"] == 41)
        first = listing(site)["groups"][0]
        assert (first["count"], first["field"], first["producer"]) == (
            40,
            "amount",
            "till",
        )  # Forty messages.
        classify_records(choose(site, producer="till"), "producer-bug")
        assert replay(site, where="amount > -11")["failed_again"] == 10
        again = listing(site)["groups"][0]
        assert (again["count"], again["oldest"], again["classes"]) == (
            40,
            first["oldest"],
            {"producer-bug": 40},
        )
        assert show_record(choose(site, where="id = '1'"))["attempts"] == 1
        with pytest.raises(ConfigError, match="--reason"):
            discard_records(choose(site), " ")
        assert discard_records(choose(site, rule="framing"), "a test")["discarded"] == 1
        assert depth(site.catalog, "events").open == 40
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda _: replay(site, "amount=-amount"), range(2)))
    assert sorted(one["amount"] for one in site.accepted()) == list(range(1, 41))
    assert listing(site) == {"open": 0, "missing": 0, "groups": []}


def test_a_selection_is_frozen_when_the_search_begins(site):
    site.stream(id="")
    site.send([event(1, -1)])
    with site.running():
        eventually(lambda: listing(site)["open"])
        search = choose(site).chosen()
        found = next(search)
        site.send([event(n, -1) for n in range(8)])
        eventually(lambda: listing(site)["open"] == 9)
    assert (len(found), list(search)) == (1, [])


def test_masked_values_are_not_found_shown_or_lost_in_a_repair_by_hand(site):
    site.stream(note="tags: [pii]")
    site.send([event(1, -1, note=SECRET)], key=lambda _: SECRET)
    site.send([json.dumps(event(2, "two", note=SECRET)).encode(), SECRET.encode()], headers=JSON)
    drain(site)
    with pytest.raises(ConfigError, match="--reveal"):
        choose(site, where="note LIKE 'a%'")
    assert list(choose(site, keys=[SECRET]).chosen()) == []
    chooser = choose(site)
    revealed = Chooser(chooser.quarantine, Selection(keys=[SECRET]), Display(chooser.quarantine.stream, True))
    assert show_record(revealed)["value"]["note"] == SECRET
    with pytest.raises(ConfigError, match="not personal"):
        Assignments(["account=UPPER(note)"], revealed)
    assert len(rehearse_replay(chooser, Assignments(["amount=-amount"], chooser))["skipped"]) == 2

    file = site.root / "fix.jsonl"
    assert export_records(chooser, file) == 3
    told = file.read_text() + site.command("quarantine", "show", "events", "--key", "1").stdout
    assert '"two"' not in told  # What does not fit its field may have slipped from a personal one.
    edited = file.read_text().replace('"amount": -1', '"amount": 7').replace('"amount": "***"', '"amount": 2')
    file.write_text(edited.replace('"amount": 7', '"amuont": 7'))
    with pytest.raises(ConfigError, match=r"fix.jsonl:\d: amount is missing"):
        replay_records(chooser, EditedFile(file, chooser))
    file.write_text(edited, encoding="utf-8-sig", newline="\r\n")
    assert site.json("quarantine", "replay", "events", "--file", file)["selected"] == 3
    replay_records(revealed)
    drain(site)
    assert sorted((one["amount"], one["note"]) for one in site.accepted()) == [(2, SECRET), (7, SECRET)]
    told += str(listing(site)) + str(list(Audit(site.cluster).events()))
    assert SECRET not in told
    assert all(SECRET.encode() not in one.read_bytes() for one in site.root.glob(".headrace/quarantine/*"))


def test_a_record_quarantined_by_reference_is_read_from_its_source(site):
    small = site.create_topic("small", 4, {"max.message.bytes": str(2**17)})
    site.stream(f"topics: {{quarantine: {small}}}")
    site.send([event(1, -1, note="x" * 2**18)])
    drain(site)
    replay(site, "amount=1")
    drain(site)
    assert [len(one["note"]) for one in site.accepted()] == [2**18]
    with pytest.raises(Refused, match="not ours"):
        erase_records(choose(site), "a test")


def test_erasing_removes_every_attempt_and_spares_the_rest_even_if_interrupted(site, monkeypatch):
    site.stream(id="")
    site.send([event(n, -1, note=SECRET if n == 5 else None) for n in range(12)])
    drain(site)
    replay(site)
    with pytest.raises(Refused, match="queued"):
        erase_records(choose(site, where="id = '5'"), "asked to")
    drain(site)

    def fail(*_):
        raise Unreachable("cut off")

    with monkeypatch.context() as patch:
        patch.setattr(Cluster, "trim", fail)
        with pytest.raises(Unreachable):
            erase_records(choose(site, where="id = '5'"), "asked to")
    assert listing(site)["open"] == 12
    assert erase_records(choose(site, where="id = '5'"), "asked to")["erased"] == 1
    kept = [message.value() for message in site.read("quarantine")]
    assert len(kept) == 22
    assert not any(SECRET.encode() in value for value in kept)
    assert listing(site)["open"] == 11
    assert replay(site, "amount=1")["selected"] == 11
    drain(site)
    assert site.accepted_ids() == sorted(str(n) for n in range(12) if n != 5)
    assert depth(site.catalog, "events").open == 0
