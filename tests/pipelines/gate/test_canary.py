from collections import defaultdict
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import msgspec
import pytest

from headrace.contracts.pipeline import AutoPause
from headrace.contracts.workspace import Workspace
from headrace.kafka import headers as h
from headrace.pipelines.gate.canary import CanaryStep, candidate_of
from headrace.pipelines.gate.pause import RejectionRate
from headrace.pipelines.gate.pipeline import Gate
from tests.change_events import UNAVAILABLE, account
from tests.events import event, rules_of, write_stream
from tests.gate_driver import GateDriver
from tests.pipelines.gate.table_driver import BAD, TableDriver

BY_ACCOUNT = "partitioned: true"


def life(moves):
    rule = f"{{transitions: {{first: [new], moves: {moves}}}}}"
    return f"quality: [{{id: life, type: custom, engine: headrace, implementation: {rule}}}]"


def start_canary(driver, root, pipeline="", *, edit=("", ""), slots=range(4), charge=None, **contract):
    """Runs a canary of the driver's stream with those other files."""
    write_stream(root := root / "candidate", pipeline=pipeline, **contract)
    (file := root / "contracts/events.odcs.yaml").write_text(file.read_text().replace(*edit))
    running, canary_step = driver.gate, CanaryStep("p", "canary", slots, 4)

    def gate_of(stream):
        manifest = msgspec.structs.replace(running.manifest, keys=running.manifest.keys.updated(stream))
        return Gate.create(stream, manifest, driver.schemas.get, charge=charge)

    def process(batch, states, canary=None):
        return running.process(batch, states, canary)[0] if batch else running.idle(states, batch.time)

    def process_step(batch, states):
        result = canary_step.process(SimpleNamespace(process=process), batch, states)
        return replace(result, outputs=defaultdict(list, result.outputs)), []

    canary_step.candidate = candidate_of(
        running.stream, Workspace(root).stream("events"), "p", "canary", gate_of
    )
    driver.gate = SimpleNamespace(manifest=running.manifest, process=process_step)
    return canary_step


def refusals(driver):
    return [(rules_of(one.headers)[0][0], h.text_of(one.headers, h.REFUSED_BY)) for one in driver.quarantine]


def counts(driver):
    return driver.totals.by["trial"]["p/canary"]


def test_a_record_passes_only_if_both_versions_accept_it_and_a_lone_rejection_is_marked(tmp_path):
    driver = GateDriver(tmp_path, id="")
    start_canary(driver, tmp_path, id="", edit=("minimum: 0", "minimum: -5, maximum: 9"), slots=[1])
    for partition in 0, 1:
        driver.send(*(event(amount, amount) for amount in (1, 10, -1, -6)), partition=partition)
    driver.drain()
    assert sorted(
        (one.partition, r["amount"]) for one, r in zip(driver.validated, driver.accepted, strict=True)
    ) == [
        (0, 1),
        (0, 10),
        (1, 1),
    ]
    assert [mark for _, mark in refusals(driver)] == ["candidate:p", "running:p", None, None, None]
    assert counts(driver) == {"records": 4, "stricter": 1, "looser": 1}


def test_a_forwarded_record_is_validated_and_counted_by_what_holds_at_its_home(tmp_path):
    driver = GateDriver(tmp_path)
    records = [event(number, 10) for number in range(40)]
    homes = {
        r["id"]: one.partition
        for one, r in zip(driver.send(*records).drain().validated, driver.accepted, strict=True)
    }
    driver.clear()
    start_canary(driver, tmp_path, edit=("minimum: 0", "maximum: 9"), slots=[1])
    driver.send(*records[:20], partition=1).send(*records[20:], partition=2).drain()
    assert {one["id"] for one in driver.accepted} == {id for id, home in homes.items() if home != 1}
    at_home = list(homes.values()).count(1)
    assert counts(driver) == {"records": at_home, "stricter": at_home}


def test_a_move_needs_both_versions_and_one_that_is_rejected_leaves_no_state(tmp_path):
    driver = GateDriver(
        tmp_path, account=BY_ACCOUNT, note=life("{new: [paid, void], paid: [sent], void: [sent]}")
    )
    start_canary(
        driver, tmp_path, account=BY_ACCOUNT, note=life("{new: [paid, free], paid: [sent], free: [sent]}")
    )
    states = "new", "void", "free", "sent", "paid", "sent"
    driver.send(*(event(number, account="a", note=state) for number, state in enumerate(states))).drain()
    assert [one["note"] for one in driver.accepted] == ["new", "paid", "sent"]
    assert refusals(driver) == [("life", "candidate:p"), ("life", "running:p"), ("life", None)]


@pytest.mark.parametrize(
    ("running", "candidate", "mark"),
    [("mode: observe", "", "candidate:p"), ("", "mode: observe", "running:p")],
)
def test_a_version_that_enforces_still_rejects_beside_one_that_observes(tmp_path, running, candidate, mark):
    contract = {"account": BY_ACCOUNT, "note": life("{new: [paid]}")}
    driver = GateDriver(tmp_path, running, **contract)
    start_canary(driver, tmp_path, candidate, **contract)
    driver.send(
        event(1, -1, account="a"), event(2, account="a", note="paid"), event(3, account="a", note="new")
    )
    assert [one["id"] for one in driver.drain().accepted] == ["3"]
    assert refusals(driver) == [("minimum", mark), ("life", mark)]


def test_transitions_are_tried_on_a_stream_that_kept_no_state(tmp_path):
    driver = GateDriver(tmp_path, id="")
    start_canary(driver, tmp_path, id="", account=BY_ACCOUNT, note=life("{new: [paid]}"))
    for partition, state in enumerate(["paid", "new", "paid"]):
        driver.send(event(partition, account="a", note=state), partition=partition).drain()
    assert ([one["id"] for one in driver.accepted], refusals(driver)) == (
        ["1", "2"],
        [("life", "candidate:p")],
    )


@pytest.mark.parametrize(("pipeline", "mark"), [("", None), ("dedupe: {updates: accept}", "running:p")])
def test_the_running_dedupe_holds_and_a_conflict_differs_only_if_the_candidate_spares_it(
    tmp_path, pipeline, mark
):
    driver = GateDriver(tmp_path)
    start_canary(driver, tmp_path, pipeline)
    driver.send(event(1), event(1), event(1, 2)).drain()
    assert (driver.outcome_counts, refusals(driver)) == ((3, 1, 1, 1), [("id_conflict", mark)])


def test_a_candidate_that_raises_is_dropped_and_the_stream_goes_on(tmp_path):
    driver = GateDriver(tmp_path)
    canary_step = start_canary(
        driver, tmp_path, "rateLimits: [{limit: 1, window: 1h}]", charge=lambda *claims: 1 / 0
    )
    driver.send(*map(event, range(9))).drain()
    assert (driver.outcome_counts, canary_step.candidate, counts(driver).keys()) == (
        (9, 9, 0, 0),
        None,
        {"broken"},
    )
    assert "ZeroDivisionError" in canary_step.fault


def test_what_only_the_candidate_rejects_does_not_pause_the_stream(tmp_path):
    driver, rate = (
        GateDriver(tmp_path),
        RejectionRate(AutoPause.model_validate({"percent": 10, "minRecords": 5})),
    )
    driver.gate = replace(driver.gate, rejection_rate=rate)
    start_canary(driver, tmp_path, edit=("minimum: 0", "minimum: 5"))
    driver.send(*map(event, range(9))).drain()
    assert (len(driver.quarantine), rate.alarm()) == (9, None)


def test_an_override_lets_through_and_marks_only_what_breaks_its_rule(tmp_path):
    driver = GateDriver(tmp_path, account=f"required: true, {BY_ACCOUNT}", note=life("{new: [paid]}"))
    driver.gate = replace(
        driver.gate, waivers=frozenset({("required", "account"), ("life", None), ("minimum", "lat")})
    )
    driver.send(event(1), event(2, account="a", note="paid"), event(3, -1), event(4, account="a")).drain()
    marks = {
        r["id"]: h.text_of(one.headers, h.OVERRIDDEN)
        for one, r in zip(driver.validated, driver.accepted, strict=True)
    }
    assert marks == {"1": "required", "2": "life", "4": None}
    assert (refusals(driver), driver.totals.counts["overridden"]) == ([("minimum", None)], 2)


def test_an_update_that_waits_behind_a_refused_value_is_no_difference_between_the_versions(tmp_path):
    driver = TableDriver(tmp_path)
    strict, running, table = driver.gate, driver.mend().gate, driver.table
    canary = candidate_of(running.stream, strict.stream, "p", "canary", lambda _: strict).run_stages
    driver.gate = SimpleNamespace(manifest=running.manifest, process=partial(running.process, canary=canary))
    events = table.insert(account(1, BAD, notes="new")) + table.update(1, balance=1, notes=UNAVAILABLE)
    driver.emit(events).drain()
    assert refusals(driver) == [("minimum", "candidate:p"), ("placeholder", None)]
    assert (counts(driver), driver.stale_rows) == ({"records": 2, "stricter": 1}, 1)
    driver.gate = running
    assert (driver.replay().passed, driver.stale_rows) == (events, 0)
