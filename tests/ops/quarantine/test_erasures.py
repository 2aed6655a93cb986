"""An erased record does not come back when a seek has the gate read it again."""

from contextlib import closing

import pytest

from headrace.catalog.erasures import pack
from headrace.core.errors import Unreachable
from headrace.governance.audit_log import AuditNotes
from headrace.ops.quarantine import erase
from headrace.ops.quarantine.erase import erase_records
from headrace.ops.quarantine.unlisted_erasures import prepare_seek
from headrace.ops.seek import seek
from headrace.pipelines.gate.quarantine_deletion import QuarantineDeleter
from tests.events import event, unframed
from tests.gate_driver import NOW, GateDriver
from tests.ops.quarantine.test_on_kafka import choose, drain


def quarantined_ids(deployment):
    return sorted(unframed(one.value())["id"] for one in deployment.read("quarantine"))


def unlist(patch):
    """Makes `erase` act as the releases that did not list erased records in the catalog."""
    record = AuditNotes.record
    patch.setattr(erase, "_publish_erasures", lambda *_: None)
    patch.setattr(AuditNotes, "record", lambda *given, listed, **details: record(*given, **details))


@pytest.mark.parametrize("most", [1, 100])
def test_only_the_very_record_is_dropped_and_it_counts_as_a_duplicate(tmp_path, most):
    driver = GateDriver(tmp_path, id="")
    driver.gate.erasures.take_in(pack(driver.gate.manifest, [(0, NOW), (1, NOW), (2, NOW - 1)]))
    driver.send(event(0, -1), event(1), event(2), event(3)).send(event(4), partition=1).drain(most=most)
    assert sorted(one["id"] for one in driver.accepted) == ["2", "3", "4"]
    assert driver.outcome_counts == (5, 3, 0, 2)
    assert driver.totals.by["contract"]["events@1.0.0"] == {"accepted": 3, "duplicates": 2}


@pytest.mark.parametrize("listed", [True, False])
def test_an_erased_record_is_neither_quarantined_nor_passed_after_a_seek(deployment, monkeypatch, listed):
    deployment.stream()
    deployment.send([event("ok"), event("ok"), event("kept", -9), event("mild", -1), event("bad", -9)])
    drain(deployment)
    with monkeypatch.context() as patch:
        if not listed:
            unlist(patch)
        for id in "mild", "bad":
            erase_records(choose(deployment, where=f"id = '{id}'"), "asked to")
    drain(deployment)
    contract = deployment.root / "contracts/events.odcs.yaml"
    contract.write_text(contract.read_text().replace("minimum: 0", "minimum: -5"))
    deployment.delete_topic(deployment.topic("journal"))
    deployment.apply()
    prepare_seek(deployment.workspace, deployment.catalog, "events", "earliest")
    seek(deployment.catalog, "events", "earliest")
    drain(deployment)
    assert (quarantined_ids(deployment), deployment.accepted_ids()) == (["kept", "kept"], ["ok", "ok"])
    assert deployment.outcome_counts() == (10, 2, 4, 4)


def test_a_deletion_fails_if_another_has_moved_its_records(deployment):
    deployment.stream()
    deployment.send([event(1, -1)])
    drain(deployment)
    manifest = deployment.catalog.get("events")
    cuts = {p: span.stop for p, span in choose(deployment).quarantine.spans().items() if span}
    with (
        closing(QuarantineDeleter(deployment.cluster, manifest)) as first,
        closing(QuarantineDeleter(deployment.cluster, manifest)) as second,
    ):
        second.cut(cuts, lambda _: False)
        with pytest.raises(Unreachable):
            first.cut(cuts, lambda _: True)
    assert quarantined_ids(deployment) == ["1"]


def test_a_record_that_was_skipped_is_not_taken_for_an_erased_one(deployment, monkeypatch, caplog):
    deployment.stream()
    deployment.send([event("erased", -1)], partition=0)
    drain(deployment)
    with monkeypatch.context() as patch:
        unlist(patch)
        erase_records(choose(deployment), "asked to")
    deployment.cluster.trim(
        deployment.cluster.ends(deployment.cluster.topic(deployment.topic("raw")).partitions)
    )
    seek(deployment.catalog, "events", "latest")
    deployment.send([event("skipped")], partition=0)
    seek(deployment.catalog, "events", "latest")
    deployment.send([event("later")], partition=0)
    drain(deployment)
    prepare_seek(deployment.workspace, deployment.catalog, "events", "earliest")
    seek(deployment.catalog, "events", "earliest")
    drain(deployment)
    assert sorted(quarantined_ids(deployment) + deployment.accepted_ids()) == ["later", "skipped"]
    assert "1 records were erased without being listed" in caplog.text
