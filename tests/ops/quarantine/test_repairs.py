"""Each repair starts from the original record."""

import json

from headrace.ops.quarantine.files import EditedFile, export_records
from headrace.ops.quarantine.repairs import Assignments
from headrace.ops.quarantine.replay import rehearse_replay, replay_records
from headrace.ops.quarantine.showing import show_record
from tests.events import event
from tests.ops.quarantine.test_on_kafka import SECRET, choose, drain, listing, replay
from tests.site import eventually


def test_a_failed_repair_is_left_out_of_every_later_replay(site):
    site.stream(id="", note="tags: [pii]")
    site.send([event(n, -n, note=SECRET) for n in range(1, 5)])
    with site.running(only=["gate"]):
        eventually(lambda: listing(site)["open"] == 4)
        for _ in range(2):
            assert replay(site, "amount=amount*100", "revision=9", where="amount > -5")["failed_again"] == 4
        for chooser in choose(site, where="id = '1'"), choose(site, ids=[show_record(choose(site))["id"]]):
            shown = show_record(chooser)
            value, failed = shown["original"], shown["value"]
            assert (value["amount"], failed["amount"]) == (-int(value["id"]), -100 * int(value["id"]))
            assert (shown["attempts"], shown["open"]) == (2, True)

        chooser = choose(site, where="id = '1'")
        tried = rehearse_replay(chooser, Assignments(["amount=-amount", "note='x'"], chooser))
        (sample,) = tried["sample"]
        assert [(sample[side]["amount"], sample[side]["note"]) for side in ("before", "after")] == [
            (-1, "***"),
            (1, "***"),
        ]
        assert (tried["would_pass"], tried["repaired_before"]) == (1, 1)
        replay(site, "amount=-amount", where="id = '1'")

        file, chooser = site.root / "fix.jsonl", choose(site, where="id = '2'")
        export_records(chooser, file)
        assert json.loads(file.read_text())["value"]["amount"] == -2
        file.write_text(file.read_text().replace('"amount": -2', '"amount": 22'))
        replay_records(chooser, EditedFile(file, chooser))

    contract = site.root / "contracts/events.odcs.yaml"
    contract.write_text(contract.read_text().replace("minimum: 0", "minimum: -1000"))
    replay(site)
    drain(site)
    assert sorted((one["amount"], one["revision"], one["note"]) for one in site.accepted()) == [
        (amount, 0, SECRET) for amount in (-4, -3, 1, 22)
    ]
    assert sum("headrace.repaired" in dict(one.headers()) for one in site.read("validated")) == 2


def test_an_expression_is_not_applied_to_a_repair_whose_original_is_gone(site):
    site.stream(id="")
    site.send([event(1, -1)])
    drain(site)
    ends = site.cluster.ends(site.cluster.topic(site.topic("quarantine")).partitions)
    replay(site, "amount=amount*100")
    drain(site)
    site.cluster.trim(ends)
    done = replay(site, "amount=-amount")
    assert done["selected"] == 0
    assert "no longer holds the original" in str(done["skipped"])
    assert show_record(choose(site))["value"]["amount"] == -100
