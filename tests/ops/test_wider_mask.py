"""A stream whose mask is narrower than its files now ask for."""

import re

import pytest

from headrace.contracts import privacy_labels
from headrace.errors import Blocked, ConfigError
from headrace.pipelines.gate.applied import AppliedVersions
from tests.events import event
from tests.governed import Governed
from tests.site import eventually

MAIL = "ada@planted.example"


@pytest.fixture
def narrow(site, monkeypatch, request):
    """Applied while `gdpr` was no privacy tag, with one record in the masked topic."""
    monkeypatch.setenv("HEADRACE_MASK_KEY", "0123456789abcdef")
    with monkeypatch.context() as before:
        before.setattr(privacy_labels, "_PRIVACY_TERM", re.compile("pii"))
        site.stream(
            "partitions: 1\nmasked: true", account="tags: [pii]", id="tags: [gdpr]", note="tags: [gdpr]"
        )
        site.send([event(1)], partition=0)
        site.drain(only=["gate"])
        if getattr(request, "param", None) == "governed":
            Governed(site)
        return AppliedVersions(site.workspace.stream("events"), site.catalog)


def masked_after_sending(site):
    site.send([event(MAIL, note=MAIL)], partition=0)
    site.drain(only=["gate"])
    return [one.value() for one in site.read_topic(site.catalog.get("events").masked.topic)]


def test_no_worker_judges_by_the_narrower_mask(site, narrow):
    with pytest.raises(ConfigError, match="what it masks has changed; run `headrace apply`"):
        site.drain(only=["gate"])
    applied = site.apply()["events"]
    assert applied.personal == ["account", "id", "note"]
    assert any("may show id, note" in note for note in applied.notes)
    with pytest.raises(Blocked, match="restart this worker"):
        narrow.require_current()
    _, masked = masked_after_sending(site)
    assert MAIL.encode() not in masked


@pytest.mark.parametrize("narrow", ["governed"], indirect=True)
def test_a_governed_apply_widens_the_mask_and_keeps_unread_raw_records(site, narrow):
    raw = site.topic("raw")
    site.cluster.configure(raw, {"retention.ms": None})
    eventually(lambda: site.cluster.config(raw)["retention.ms"] != "-1")
    changes = site.apply()["events"].changes
    assert changes[-2:] == [
        f"mask id, note in {site.env.prefix}events.masked",
        f"keep the records of {raw} until they have been read",
    ]
    _, masked = masked_after_sending(site)
    assert MAIL.encode() not in masked
    assert site.apply()["events"].changes == []
