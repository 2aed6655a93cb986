import json

import pytest
from confluent_kafka import murmur2

from headrace.errors import Refused
from headrace.ops.quarantine import Quarantine
from headrace.ops.quarantine.repairs import Assignments
from headrace.ops.quarantine.replay import replay_records
from headrace.ops.quarantine.selection import Chooser, Selection
from headrace.ops.trace import trace
from tests.events import event


def traced(site, key, **options):
    return trace(Quarantine(site.workspace, site.catalog, "events"), key, **options)


def outcomes(site, key, **options):
    return [(one["outcome"], one.get("open")) for one in traced(site, key, **options)["records"]]


def test_each_record_of_a_key_is_accounted_for_and_nothing_is_guessed(site):
    site.stream(account="partitioned: true")
    home = murmur2(b"ann", 4)
    away, ann = (home + 1) % 4, {"account": "ann"}
    site.send(
        [event(1, **ann), event(1, **ann), event(2, -1, **ann), event(3, account="bob")], partition=away
    )
    site.send([json.dumps(event(4, **ann))], partition=away, headers=[("content-type", "application/json")])
    site.send([b"junk"], partition=away, key=lambda _: b"ann")
    site.drain(only=["gate"])
    site.send([event(5, **ann)], partition=away)
    accepted, held, unread = ("accepted", None), ("quarantined", True), ("not yet read", None)
    assert outcomes(site, b"ann") == [accepted, ("duplicate", None), held, accepted, held, unread]
    records = traced(site, b"ann")["records"]
    places = [
        f"{one.topic()}:{home}:{one.offset()}" for one in site.read("validated") if b"ann" in one.value()
    ]
    assert [records[0]["at"], records[3]["at"]] == places
    assert records[2]["violations"][0]["rule"] == "minimum"
    assert outcomes(site, b"ann", since=records[-1]["timestamp"]) == [unread]

    with site.running():
        site.command("quarantine", "replay", "events", "--rule", "minimum", "--set", "amount=1")
        site.command("quarantine", "discard", "events", "--rule", "framing", "--reason", "junk")
    site.drain(only=["gate"])
    assert outcomes(site, b"ann")[2:] == [accepted, accepted, ("quarantined", False), accepted]
    assert traced(site, b"ann")["records"][4]["why"] == "discarded"

    site.send([event(5, -1, **ann)], partition=away)
    site.drain(only=["gate"])
    chooser = Chooser(Quarantine(site.workspace, site.catalog, "events"), Selection())
    replay_records(chooser, Assignments(["amount=1"], chooser))
    assert traced(site, b"ann")["records"][-1]["open"]
    site.drain(only=["gate"])
    last = traced(site, b"ann")["records"][-1]
    assert (last["outcome"], last["why"]) == ("duplicate", "on a replay")

    site.cluster.trim(site.cluster.ends(site.cluster.topic(site.topic("validated")).partitions))
    site.cluster.trim({(site.topic("raw"), away): 1})
    assert outcomes(site, b"ann")[0] == ("cannot tell", None)
    assert "before offset 1: those records have expired" in traced(site, b"ann")["notes"][0]


def test_without_a_reveal_only_a_home_key_that_is_not_personal_is_searched(site):
    site.stream(account="partitioned: true", note="tags: [pii]")
    site.send([event(1, account="ann", note="secret")], key=lambda _: b"secret")
    assert outcomes(site, b"secret") == []
    assert traced(site, b"ann")["records"][0]["value"]["note"] == "***"
    site.stream(account="partitioned: true, tags: [pii]")
    with pytest.raises(Refused, match="is a reveal"):
        traced(site, b"ann")
