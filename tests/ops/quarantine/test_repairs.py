"""Each repair starts from the original record."""

import json

from headrace.ops.quarantine.export import EditedFile, export_records, show_record
from headrace.ops.quarantine.repair import Assignments
from headrace.ops.quarantine.replay import dry_run_replay, replay_records
from tests.events import event
from tests.kafka_workspace import eventually
from tests.ops.quarantine.test_on_kafka import SECRET, choose, drain, listing, replay


def test_a_failed_repair_is_left_out_of_every_later_replay(deployment):
    deployment.stream(id="", note="tags: [pii]")
    deployment.send([event(n, -n, note=SECRET) for n in range(1, 5)])
    with deployment.running(only=["gate"]):
        eventually(lambda: listing(deployment)["open"] == 4)
        for _ in range(2):
            assert (
                replay(deployment, "amount=amount*100", "revision=9", where="amount > -5")["failed_again"]
                == 4
            )
        for selector in (
            choose(deployment, where="id = '1'"),
            choose(deployment, ids=[show_record(choose(deployment))["id"]]),
        ):
            shown = show_record(selector)
            value, failed = shown["original"], shown["value"]
            assert (value["amount"], failed["amount"]) == (-int(value["id"]), -100 * int(value["id"]))
            assert (shown["attempts"], shown["open"]) == (2, True)

        selector = choose(deployment, where="id = '1'")
        tried = dry_run_replay(selector, Assignments(["amount=-amount", "note='x'"], selector))
        (sample,) = tried["sample"]
        assert [(sample[side]["amount"], sample[side]["note"]) for side in ("before", "after")] == [
            (-1, "***"),
            (1, "***"),
        ]
        assert (tried["would_pass"], tried["repaired_before"]) == (1, 1)
        replay(deployment, "amount=-amount", where="id = '1'")

        file, selector = deployment.root / "fix.jsonl", choose(deployment, where="id = '2'")
        export_records(selector, file)
        assert json.loads(file.read_text())["value"]["amount"] == -2
        file.write_text(file.read_text().replace('"amount": -2', '"amount": 22'))
        replay_records(selector, EditedFile(file, selector))

    contract = deployment.root / "contracts/events.odcs.yaml"
    contract.write_text(contract.read_text().replace("minimum: 0", "minimum: -1000"))
    replay(deployment)
    drain(deployment)
    assert sorted((one["amount"], one["revision"], one["note"]) for one in deployment.accepted()) == [
        (amount, 0, SECRET) for amount in (-4, -3, 1, 22)
    ]
    assert sum("headrace.repaired" in dict(one.headers()) for one in deployment.read("validated")) == 2


def test_an_expression_is_not_applied_to_a_repair_whose_original_is_gone(deployment):
    deployment.stream(id="")
    deployment.send([event(1, -1)])
    drain(deployment)
    ends = deployment.cluster.ends(deployment.cluster.topic(deployment.topic("quarantine")).partitions)
    replay(deployment, "amount=amount*100")
    drain(deployment)
    deployment.cluster.trim(ends)
    done = replay(deployment, "amount=-amount")
    assert done["selected"] == 0
    assert "no longer holds the original" in str(done["skipped"])
    assert show_record(choose(deployment))["value"]["amount"] == -100
