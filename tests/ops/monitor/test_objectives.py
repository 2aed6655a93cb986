"""The monitor's plain functions, with no broker."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import polars as pl
import pytest

from headrace.catalog.health import HEALTH_TTL_MS, Health
from headrace.catalog.ledger import LedgerEntry, LedgerTotals
from headrace.catalog.manifest import TopicOffset
from headrace.contracts.rules.objectives import HOUR_MS
from headrace.ops.monitor.alerts import payload
from headrace.ops.monitor.app import _RoundScheduler
from headrace.ops.monitor.evidence import LedgerWindow, ObjectiveEvidence, result_of
from headrace.ops.monitor.ledger_objectives import measure
from headrace.ops.monitor.sample_objectives import reconcile, threshold
from headrace.ops.monitor.state import MonitorState
from tests.contracts.rules.test_objectives import contract, headrace_rule
from tests.contracts.yaml_contracts import load

NOW, MINUTE = 1_000 * HOUR_MS, 60_000
COMPLETE = contract("team: {name: <!channel>}\nslaProperties: [{property: completeness, value: 99.5%}]")


def entry(slot=0, offset=0, newest=None, builds=None, **counts):
    totals = LedgerTotals(counts, {"build": builds or {}}, newest or {})
    return LedgerEntry(positions=(TopicOffset("raw", slot, offset),), totals=totals)


def evidence(after, before=None, since=0, **more):
    window = LedgerWindow(NOW - HOUR_MS, dict(enumerate(before or ())), dict(enumerate(after)))
    return ObjectiveEvidence(NOW, since, "raw", window.after, {HOUR_MS: window}, **more)


def met(rule, seen):
    return measure(contract(quality=headrace_rule(rule)).objectives[0], seen).met


def completeness(**counts):
    seen, (objective,) = evidence([entry(**counts)]), COMPLETE.objectives
    return result_of(objective, COMPLETE.label, measure(objective, seen), seen)


@pytest.mark.parametrize(
    ("received", "missing", "verdict"), [(1_000, 6, "breached"), (1_000, 5, "met"), (10, 6, "unknown")]
)
def test_six_missing_in_a_thousand_breach_99_5_percent(received, missing, verdict):
    assert completeness(received=received, incomplete=missing).verdict == verdict


def test_a_result_keeps_contract_build_partition_window_and_rule_of_its_own_window():
    old, new = {"shop@1": {"quarantined": 50}}, {"shop@1": {"quarantined": 50}, "shop@2": {"quarantined": 6}}
    before = [entry(received=50, incomplete=50, builds=old), entry(1)]
    after = [entry(received=550, incomplete=50, builds=old), entry(1, received=500, incomplete=6, builds=new)]
    seen, (objective,) = evidence(after, [before[0], entry(1, builds=old)]), COMPLETE.objectives
    result = result_of(objective, COMPLETE.label, measure(objective, seen), seen)
    assert (result.rule, result.contract, result.value) == ("completeness", "orders@1.0.0", 99.4)
    assert (result.partitions, result.builds, result.window) == ((1,), ("shop@2",), (NOW - HOUR_MS, NOW))


@pytest.mark.parametrize("rule", ["freshness: {maxAge: 15m}", "frequency: {maxGap: 15m}"])
def test_a_producer_that_stops_or_never_starts_is_late(rule):
    def last(minutes):
        return evidence(
            [entry(newest=dict.fromkeys(("accepted", "arrival", "event"), NOW - minutes * MINUTE))]
        )

    assert (met(rule, last(14)), met(rule, last(16))) == (True, False)
    assert (met(rule, evidence([], since=NOW - MINUTE)), met(rule, evidence([]))) == (None, False)


def test_old_events_that_arrive_now_are_not_fresh():
    seen = evidence([entry(newest={"accepted": NOW, "event": NOW - HOUR_MS})])
    assert met("freshness: {maxAge: 15m}", seen) is False


def test_records_with_no_event_time_show_that_a_stream_is_stale_but_not_that_it_is_fresh():
    seen = (evidence([entry(newest={"accepted": time})]) for time in (NOW, NOW - HOUR_MS))
    assert [met("freshness: {maxAge: 15m}", one) for one in seen] == [None, False]


def test_a_pipeline_that_has_lost_its_event_time_is_fresh_by_arrival():
    seen = evidence([entry(newest={"accepted": NOW, "event": NOW - HOUR_MS})], has_event_time=False)
    assert met("freshness: {maxAge: 15m}", seen) is True


def test_an_unexpected_error_in_a_round_ends_no_app_and_is_logged_without_its_text(caplog):
    rounds = _RoundScheduler(SimpleNamespace(name="orders", run_round=lambda: int("planted")))
    with ThreadPoolExecutor() as threads:
        rounds.tick(threads, assigned=True)
    assert rounds.busy and "ValueError" in caplog.text and "'planted'" not in caplog.text


def test_a_partition_that_stops_is_named_and_one_never_used_is_not():
    (objective,) = contract(quality=headrace_rule("silentPartition: {maxGap: 1h}")).objectives
    before = [entry(0, 10), entry(1, 10), entry(2, 0)]
    measured = measure(objective, evidence([entry(0, 20), entry(1, 10, accepted=5), entry(2, 0)], before))
    assert (measured.met, measured.partitions) == (False, (1,))
    assert measure(objective, evidence([entry(0, 20), entry(1, 11), entry(2, 0)], before)).met
    assert measure(objective, evidence(before, before)).met is None


def test_a_young_stream_can_have_too_many_records_but_not_too_few():
    def verdicts(since):
        seen = (evidence([entry(accepted=count)], since=since) for count in (5, 50, 500))
        return [met("volume: {min: 10, max: 100}", one) for one in seen]

    assert (verdicts(0), verdicts(NOW - MINUTE)) == ([False, True, False], [None, None, False])


def test_replays_that_fail_again_do_not_raise_the_violation_rate():
    rule = "violationRate: {maxPercent: 1}"
    assert met(rule, evidence([entry(received=100, quarantined=4, failed_again=3)])) is True
    assert met(rule, evidence([entry(received=100, quarantined=2)])) is False


def test_records_that_pass_with_a_broken_rule_raise_the_violation_rate():
    assert met("violationRate: {maxPercent: 1}", evidence([entry(received=100, waived=2)])) is False


def test_quarantine_age_is_that_of_the_oldest_open_record():
    seen = (evidence([], oldest_quarantined=time) for time in (None, NOW - MINUTE, NOW - 2 * HOUR_MS))
    assert [met("quarantineAge: {maxAge: 1h}", one) for one in seen] == [True, True, False]


def test_availability_is_breached_once_outages_use_up_the_window_s_allowance():
    loaded = contract(quality=headrace_rule("availability: {minPercent: 99, window: 1h}"))

    def after(ups):
        state = MonitorState()
        for number, up in enumerate(ups, 1 - len(ups)):
            state = state.with_observation(loaded, NOW + number * 15_000, {}, up=up)
        seen = evidence([], watched_ms=state.watched_ms, outages=state.outages)
        return measure(loaded.objectives[0], seen).met

    assert after([True] * 240 + [False] * 2) is True
    assert after([True, False, False, False]) is False
    assert after([False] * 9 + [True] * 250) is True
    assert after([True] * 4) is None


@pytest.mark.parametrize(("minutes", "rounds", "verdict"), [(3, 1, True), (50, 1, None), (50, 61, True)])
def test_availability_is_unknown_while_time_without_a_monitor_could_breach_it(minutes, rounds, verdict):
    loaded, state = (
        contract(quality=headrace_rule("availability: {minPercent: 90, window: 1h}")),
        MonitorState(),
    )
    back = 1 - rounds
    for minute in *range(back - minutes - 70, back - minutes + 1), *range(back, 1):
        state = state.with_observation(loaded, NOW + minute * MINUTE, {}, up=True)
    seen = evidence([], watched_ms=state.watched_ms, unwatched=state.unwatched)
    assert measure(loaded.objectives[0], seen).met is verdict


def test_a_window_longer_than_the_ledger_s_hour_starts_at_a_stored_snapshot():
    loaded, state = contract(quality=headrace_rule("volume: {min: 1, window: 1d}")), MonitorState()
    for hour in range(100):
        entries = {0: entry(accepted=10 * hour)}
        state = state.with_observation(loaded, hour * HOUR_MS, entries, up=True)
    assert state.window(24 * HOUR_MS, 99 * HOUR_MS, entries).count("accepted") == 240
    assert len(state.marks[24 * HOUR_MS]) < 30
    assert state.window(24 * HOUR_MS, 200 * HOUR_MS, entries) is None


def test_a_breach_alerts_once_and_again_at_its_end_and_scant_evidence_ends_nothing():
    state, states = MonitorState(), []
    for now, (received, missing) in enumerate([(1_000, 6), (1_000, 9), (3, 0), (1_000, 0), (1_000, 0)]):
        state = state.with_results(
            "orders", COMPLETE, [completeness(received=received, incomplete=missing)], now
        )
        states.append(Health(time=now, breaches=state.breaches).at(now, paused=False).state)
    assert states == ["degraded", "degraded", "degraded", "ok", "ok"]
    began, ended = state.outbox
    assert (began.event, ended.event, began.breach.id) == ("breach", "end", ended.breach.id)
    assert "&lt;!channel&gt;" in payload("orders", began)["text"]


def test_health_expires_without_a_monitor_and_a_pause_still_counts():
    said, later = Health(state="ok", time=NOW), NOW + HEALTH_TTL_MS + 1
    assert (said.at(later, paused=False).state, said.at(later, paused=True).state) == ("unknown", "paused")


def test_a_threshold_of_the_standard_is_evaluated_on_the_sample():
    sample = pl.DataFrame({"note": [None] * 3 + ["x"] * 197})
    rules = (
        "[{metric: nullValues, mustBeLessThan: 1, unit: percent}, {metric: nullValues, mustBeLessThan: 9}]"
    )
    share, rows = load(f"properties: [{{name: note, quality: {rules}}}]", sample.schema).objectives
    assert (share.name, rows.name) == ("nullValues", "nullValues-2")
    assert threshold(share, sample, 200)[:2] == (False, 1.5)
    assert (threshold(rows, sample, 200).met, threshold(rows, sample, 2_000)[:2]) == (True, (False, 30))


def test_the_sum_of_a_personal_field_is_compared_and_not_shown():
    rule = headrace_rule("reconciliation: {with: books, field: total, maxPercent: 1}")
    (objective,) = contract(quality=rule).objectives
    measured = reconcile(objective, objective.counterpart, (100, 4_321), (100, 5_000), personal=True)
    assert measured[:3] == (False, None, "the sum of total does not agree with books")
