import json
import logging

import msgspec
import pytest
from click.testing import CliRunner

from headrace.cli.main import main
from headrace.client import Producer, Rejected
from headrace.client.audit import Audit
from headrace.client.rejections import topic_of
from headrace.errors import discreet_traceback
from headrace.pipelines.gate import stages
from tests.events import event
from tests.site import eventually

MAIL = "ada@planted.example"
JSON = ("content-type", "application/json")
WHY = "--reason", "ticket 7"


@pytest.fixture
def headrace(site, monkeypatch):
    monkeypatch.chdir(site.root)
    monkeypatch.setattr("sys.excepthook", None)  # The command sets its own.

    def invoke(*arguments):
        invoke.said += (
            said := CliRunner().invoke(main, [*arguments, "--env", "test"], catch_exceptions=False).output
        )
        assert "Usage:" not in said
        return said

    invoke.said = ""
    return invoke


def plant(site, headrace):
    rules = "tags: [pii], logicalTypeOptions: {maxLength: 20}"
    site.stream("geohash: {lat: lat, lon: lon}", note=rules)
    here = {"lat": 1.0, "lon": 1.0}
    records = [
        event(1, note=MAIL, **here),
        event(1, 2, note=MAIL, **here),
        event(2, -1, note=MAIL),
        event(3, note=MAIL * 2),
        MAIL.encode(),
        b"\0" + site.catalog.get("events").schema_id.to_bytes(4) + MAIL.encode(),
    ]
    site.send(records, partition=0, key=lambda _: MAIL, headers=[("from", MAIL)])
    misfits = f'{{"note": "{MAIL}', json.dumps(event(4, note=[MAIL])), json.dumps(event(5, MAIL))
    site.send(misfits, key=lambda _: MAIL, headers=[JSON])
    (site.root / "rows.csv").write_text(f"id,amount,note\n6,{MAIL},x\n7,1,x,{MAIL}\n8,1,{MAIL}\n")
    headrace("publish", "events", "rows.csv")
    with Producer("events", name="shop", env="test") as producer, pytest.raises(Rejected) as rejected:
        producer.send(event(9, MAIL, note=MAIL * 2), key=MAIL)
    headrace.said += str(rejected.value)


def test_a_planted_address_appears_only_after_a_recorded_reveal(site, headrace, caplog):
    caplog.set_level(logging.DEBUG, "headrace")
    plant(site, headrace)
    nearby = "nearby", "events", "--lat", "1", "--lon", "1", "--radius", "1km"
    looks = [
        ("tail", "events"),
        nearby,
        ("trace", "events", "--key", MAIL),
        ("quarantine", "show", "events", "--all"),
    ]
    with site.running():
        eventually(lambda: site.books() == (12, 2, 10, 0))
        for form in (), ("--json",):
            for command in *looks, ("status",), ("apply",), ("quarantine", "list", "events"):
                headrace(*command, *form)
            for held in site.read("quarantine"):
                headrace(
                    "quarantine",
                    "show",
                    "events",
                    "--id",
                    dict(held.headers())["headrace.replay-key"].decode(),
                    *form,
                )
            for options in (
                (),
                ("--set", "amount=note"),
                ("--set", "account=note"),
                ("--where", f"note = '{MAIL}'"),
            ):
                headrace("quarantine", "replay", "events", "--all", "--dry-run", *options, *form)
        headrace("quarantine", "export", "events", "held.jsonl", "--all")
        headrace("quarantine", "replay", "events", "--all")
        headrace("quarantine", "classify", "events", "--all", "--as", "producer-bug")
        headrace("ack", "events")
        assert "say why" in headrace("tail", "events", "--reveal")
        masked = headrace.said + "".join(path.read_text() for path in site.root.glob("held.jsonl"))
        assert all(MAIL in headrace(*command, "--reveal", *WHY) for command in looks[:3])
        headrace.said = ""
        headrace("quarantine", "discard", "events", "--key", MAIL, "--reveal", *WHY)
        headrace("quarantine", "erase", "events", "--all", *WHY)
    audit = list(Audit(site.cluster).events())
    assert [one.details["command"] for one in audit if one.action == "reveal"][:3] == [
        "tail",
        "nearby",
        "trace",
    ]
    kept = site.read("ledger") + site.read_topic(topic_of(site.env.prefix, "events"))
    stored = msgspec.json.encode(audit) + b"".join(one.value() for one in kept)
    assert "***" in masked
    for text in masked, headrace.said, caplog.text, stored.decode():
        assert [line for line in text.splitlines() if "planted" in line] == []


def test_an_unexpected_error_is_logged_without_its_text(site, monkeypatch, caplog):
    def fail(*_):
        raise ValueError(MAIL)

    site.stream()
    site.send([event(1)])
    monkeypatch.setattr(stages, "apply_rules", fail)
    with site.running():
        eventually(lambda: "ValueError" in caplog.text)
    with pytest.raises(ValueError) as failure:
        site.drain(only=["gate"])
    told = caplog.text + discreet_traceback(failure.value) + json.dumps(site.status())
    assert "in fail" in told
    assert MAIL not in told
