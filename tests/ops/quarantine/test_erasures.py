"""An erased record does not come back when a seek has the gate read it again."""

from contextlib import closing

import pytest

from headrace.client.audit import Audit
from headrace.errors import Unreachable
from headrace.ops.quarantine import erasing
from headrace.ops.quarantine.erasing import erase_records
from headrace.ops.quarantine.unlisted import prepare_seek
from headrace.ops.seek import seek
from headrace.pipelines.gate.erasures import pack
from headrace.pipelines.gate.mover import Mover
from tests.desk import NOW, Desk
from tests.events import event, unframed
from tests.ops.quarantine.test_on_kafka import choose, drain


def held_ids(site):
    return sorted(unframed(one.value())["id"] for one in site.read("quarantine"))


def unlist(patch):
    """Has `erase` leave no list of its records."""
    record = Audit.record
    patch.setattr(erasing, "_list", lambda *_: None)
    patch.setattr(Audit, "record", lambda *given, listed, **details: record(*given, **details))


@pytest.mark.parametrize("most", [1, 100])
def test_only_the_very_record_is_dropped_and_it_counts_as_a_duplicate(tmp_path, most):
    desk = Desk(tmp_path, id="")
    desk.gate.erasures.take_in(pack(desk.gate.manifest, [(0, NOW), (1, NOW), (2, NOW - 1)]))
    desk.send(event(0, -1), event(1), event(2), event(3)).send(event(4), partition=1).drain(most=most)
    assert sorted(one["id"] for one in desk.accepted) == ["2", "3", "4"]
    assert desk.books == (5, 3, 0, 2)
    assert desk.totals.by["contract"]["events@1.0.0"] == {"accepted": 3, "duplicates": 2}


@pytest.mark.parametrize("listed", [True, False])
def test_an_erased_record_is_neither_quarantined_nor_passed_after_a_seek(site, monkeypatch, listed):
    site.stream()
    site.send([event("ok"), event("ok"), event("kept", -9), event("mild", -1), event("bad", -9)])
    drain(site)
    with monkeypatch.context() as patch:
        if not listed:
            unlist(patch)
        for id in "mild", "bad":
            erase_records(choose(site, where=f"id = '{id}'"), "asked to")
    drain(site)
    contract = site.root / "contracts/events.odcs.yaml"
    contract.write_text(contract.read_text().replace("minimum: 0", "minimum: -5"))
    site.delete_topic(site.topic("journal"))
    site.apply()
    prepare_seek(site.workspace, site.catalog, "events", "earliest")
    seek(site.catalog, "events", "earliest")
    drain(site)
    assert (held_ids(site), site.accepted_ids()) == (["kept", "kept"], ["ok", "ok"])
    assert site.books() == (10, 2, 4, 4)


def test_a_deletion_fails_if_another_has_moved_its_records(site):
    site.stream()
    site.send([event(1, -1)])
    drain(site)
    manifest = site.catalog.get("events")
    cuts = {p: span.stop for p, span in choose(site).quarantine.spans().items() if span}
    with closing(Mover(site.cluster, manifest)) as first, closing(Mover(site.cluster, manifest)) as second:
        second.cut(cuts, lambda _: False)
        with pytest.raises(Unreachable):
            first.cut(cuts, lambda _: True)
    assert held_ids(site) == ["1"]


def test_a_record_that_was_skipped_is_not_taken_for_an_erased_one(site, monkeypatch, caplog):
    site.stream()
    site.send([event("erased", -1)], partition=0)
    drain(site)
    with monkeypatch.context() as patch:
        unlist(patch)
        erase_records(choose(site), "asked to")
    site.cluster.trim(site.cluster.ends(site.cluster.topic(site.topic("raw")).partitions))
    seek(site.catalog, "events", "latest")
    site.send([event("skipped")], partition=0)
    seek(site.catalog, "events", "latest")
    site.send([event("later")], partition=0)
    drain(site)
    prepare_seek(site.workspace, site.catalog, "events", "earliest")
    seek(site.catalog, "events", "earliest")
    drain(site)
    assert sorted(held_ids(site) + site.accepted_ids()) == ["later", "skipped"]
    assert "1 records were erased without being listed" in caplog.text
