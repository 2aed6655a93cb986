import pytest

from headrace.core.errors import Refused
from headrace.governance import events as e
from headrace.governance.proposal_rules import rollback_changes
from tests.governance.driver import (
    CONTRACT,
    HOUR,
    LOW_IS_FREE,
    ONE,
    EventSkipped,
    GovernanceDriver,
    key,
    policy,
    stream,
)

OVERRIDABLE = (
    "customProperties: [{property: overrides, value: [{rule: minimum, by: developer, longest: 2h}]}]"
)


def refused(words):
    return pytest.raises(EventSkipped, match=words)


def in_canary(**more):
    driver = GovernanceDriver()
    id = driver.lease(driver.approve(driver.propose(changes={CONTRACT: "new"}, **more)))
    driver.step(id, e.StepBegun, step="canary", partitions={"stream/a": (2,)})
    return driver, id


def test_workers_are_told_the_verified_files_and_the_candidate_at_each_step():
    driver, id = in_canary()
    now = driver.version()
    assert (now.files[CONTRACT], now.canary.files[CONTRACT], now.canary.partitions) == ("first", "new", (2,))
    assert driver.version("stream/b").canary is None
    ack = e.WorkerAck(proposal=id, step="canary", resource="stream/a", worker="w")
    driver.submit(None, ack)
    assert driver.state.proposals[id].rollout.acks == {}
    with refused("not this executor's"):
        driver.submit("bob", e.AcksConfirmed(proposal=id, lease=driver.leases[id][1], acks=(ack,)))
    with refused("not at the step all"):
        driver.step(
            id,
            e.AcksConfirmed,
            acks=(ack, e.WorkerAck(proposal=id, step="all", resource="stream/a", worker="w")),
        )
    driver.step(id, e.AcksConfirmed, acks=(ack,))
    assert list(driver.state.proposals[id].rollout.acks) == ["stream/a w"]
    with refused("not due"):
        driver.step(id, e.StepBegun, step="all")
    driver.evaluate(id, "canary")
    driver.step(id, e.StepBegun, step="all")
    assert (driver.version().canary.step, driver.version().canary.partitions) == ("all", None)
    with refused("has not passed on all"):
        driver.step(id, e.RolloutConcluded, verified=True)
    driver.evaluate(id, "all")
    driver.step(id, e.RolloutConcluded, verified=True)
    now = driver.version()
    assert (now.version, now.files[CONTRACT], now.canary, driver.state_of(id)) == (
        2,
        "new",
        None,
        "EXECUTING",
    )
    driver.step(id, e.RolloutFinished)
    assert driver.state_of(id) == "SUCCEEDED"


def test_a_canary_with_no_evidence_cannot_pass_and_waits_for_someone_other_than_the_author():
    driver, id = in_canary()
    with refused("0 records were judged"):
        driver.step(id, e.StepEvaluated, step="canary", verdict="passed")
    driver.evaluate(id, "canary", "inconclusive", e.CanaryEvidence(3))
    with refused("not due"):
        driver.step(id, e.StepBegun, step="all")
    go_on = e.RolloutDecided(proposal=id, proceed=True, step="canary", reason="a quiet night")
    for who, words in ("ann", "is the author"), ("dev", "`decide`"):
        with refused(words):
            driver.submit(who, go_on)
    driver.submit("bob", go_on)
    driver.step(id, e.StepBegun, step="all")
    driver.submit("ann", e.RolloutDecided(proposal=id, proceed=False, reason="second thoughts"))
    assert driver.version().canary is None


def test_a_rule_that_is_too_loose_fails_unless_the_signed_proposal_expects_it():
    loose = e.CanaryEvidence(1_000, looser=60)
    driver, id = in_canary()
    with refused("alone accepted 60 of 1,000"):
        driver.evaluate(id, "canary", evidence=loose)
    driver.evaluate(id, "canary", "failed", loose)
    driver.step(id, e.RolloutConcluded, verified=False, reason="too loose")
    driver.step(id, e.RolloutFinished)
    assert (driver.state_of(id), driver.version().files[CONTRACT]) == ("FAILED", "first")
    driver, id = in_canary(expect=e.ExpectedDifference(looser=5))
    driver.evaluate(id, "canary", evidence=loose)


def test_a_lease_fences_its_last_holder_and_passes_to_another_only_once_it_has_run_out():
    driver, id = in_canary()
    stale = e.LeaseRenewed(proposal=id, lease=driver.leases[id][1])
    with refused("cat is executing"):
        driver.lease(id, "dev")
    lease = driver.submit("cat", e.LeaseTaken(proposal=id, delegate=key("robot").key))
    with refused("has taken it"):
        driver.submit("cat", stale)
    driver.now += 100_000
    driver.submit("robot", e.LeaseRenewed(proposal=id, lease=lease))
    with refused("belongs to no one"):
        driver.submit("robot", e.StreamPaused(stream="a", reason="why not"))
    driver.now += 100_000
    with refused("cat is executing"):
        driver.lease(id, "dev")
    driver.now += 20_000
    driver.evaluate(driver.lease(id, "dev"), "canary")


def test_a_target_runs_once_and_an_unknown_result_waits_for_a_person():
    driver, id = in_canary()
    driver.step(id, e.TargetRun, target="schema/a", status="begun", repeatable=False)
    driver.step(id, e.TargetRun, target="schema/a", status="unknown")
    with refused("a person decides"):
        driver.step(id, e.TargetRun, target="schema/a", status="begun")
    driver.submit("bob", e.RolloutDecided(proposal=id, target="schema/a", proceed=True, reason="it is there"))
    with refused("done already"):
        driver.step(id, e.TargetRun, target="schema/a", status="begun")


def test_a_rollback_goes_one_step_back_to_a_new_version_where_old_approvals_are_void():
    driver = GovernanceDriver()
    earlier = driver.execute(driver.approve(driver.propose(changes={CONTRACT: "second"})))
    waiting, bad = (driver.approve(driver.propose()) for _ in range(2))
    driver.execute(bad)
    for who, text, words in ("dev", "second", "`rollback`"), ("ann", "first", "must restore just"):
        with refused(words):
            driver.propose(who, {CONTRACT: text}, undoes=bad, reason="bad")
    back = driver.lease(
        driver.propose("ann", rollback_changes(driver.state, bad), undoes=bad, reason="bad"), "ann"
    )
    driver.step(back, e.RolloutConcluded, verified=True)
    with refused("must list the offsets"):
        driver.step(back, e.RolloutFinished)
    driver.step(back, e.RolloutFinished, accepted={"stream/a": (e.AcceptedRange("a.validated", 0, 5, 9),)})
    now = driver.version()
    assert (now.version, now.files[CONTRACT], driver.state_of(waiting)) == (4, "second", "DRAFT")
    for id in earlier, bad, back:
        with pytest.raises(Refused):
            rollback_changes(driver.state, id)


def test_a_rollback_needs_approval_where_the_policy_says_so():
    driver = GovernanceDriver(policy(f"{ONE}\nrollback: {{role: steward}}"))
    bad = driver.execute(driver.approve(driver.propose()))
    back = driver.propose("ann", rollback_changes(driver.state, bad), undoes=bad, reason="bad")
    assert (driver.state_of(back), driver.state_of(driver.approve(back))) == ("PENDING_APPROVAL", "APPROVED")


def test_an_override_is_for_those_rules_people_and_hours_that_the_contract_allows():
    driver = GovernanceDriver(contract=OVERRIDABLE)

    def override(who="dev", rule="minimum", hours=1, evidence="INC-1"):
        terms = {"expires": driver.now + hours * HOUR, "reason": "refunds", "evidence": evidence}
        return driver.submit(who, e.RuleOverridden(stream="a", rule=rule, field=None, **terms))

    for wrong in {"who": "ann"}, {"rule": "required"}, {"hours": 3}, {"evidence": " "}:
        with refused(r"does not let|at most|--evidence"):
            override(**wrong)
    short, long, lifted = override(), override(hours=2), override()
    driver.submit("bob", e.OverrideLifted(stream="a", override=lifted, reason=""))
    assert [one.id for one in driver.version().overrides] == [short, long]
    driver.now += HOUR
    assert [one.id for one in driver.version().overrides] == [long]
    driver.amend(policy(people={"cat": "steward"}))
    assert not driver.version().overrides


def test_breaking_the_glass_takes_two_is_narrow_and_short_and_stays_flagged():
    glass = {"break_glass": True, "reason": "outage", "life": HOUR}
    with refused("`breakGlass`"):
        GovernanceDriver().propose(**glass)
    people = {"ann": "steward, oncall", "bob": "steward", "cat": "steward", "dev": "oncall"}
    driver = GovernanceDriver(
        policy("rules: [{role: steward, approvals: 2}]\nmay: {breakGlass: oncall}", people)
    )
    with refused("covers one"):
        driver.propose(changes=stream("a", "x") | stream("b", "x"), **glass)
    with refused("must expire within"):
        driver.propose(**glass | {"life": 2 * HOUR})
    id = driver.propose(**glass)
    for who in "ann", "bob":
        with refused(r"is the author|has no say"):
            driver.approve(id, who)
    driver.execute(driver.approve(id, "dev"))
    with refused("helped to break"):
        driver.submit("ann", e.ChangeReviewed(proposal=id, reason="fine"))
    assert driver.state.proposals[id].flagged
    driver.submit("cat", e.ChangeReviewed(proposal=id, reason="it was needed"))
    assert not driver.state.proposals[id].flagged


def test_an_override_has_no_effect_while_the_change_that_allowed_it_is_in_doubt():
    driver = GovernanceDriver(policy(LOW_IS_FREE), contract="id: a")
    lie = driver.execute(driver.propose("dev", {CONTRACT: OVERRIDABLE}, risk="low"), "dev")
    terms = {"expires": driver.now + HOUR, "reason": "mine", "evidence": "none"}
    driver.submit("dev", e.RuleOverridden(stream="a", rule="minimum", field=None, **terms))

    def assess(*_):
        return {"stream/a": "high"}

    assert not driver.version(assess=assess).overrides
    driver.approve(lie)
    assert driver.version(assess=assess).overrides
