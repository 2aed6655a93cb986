import pytest

from headrace.errors import Refused
from headrace.governance import events as e
from headrace.governance.proposals import undoing
from tests.council import CONTRACT, HOUR, LOW_IS_FREE, ONE, Council, PassedOver, key, policy, stream

OVERRIDABLE = (
    "customProperties: [{property: overrides, value: [{rule: minimum, by: developer, longest: 2h}]}]"
)


def refused(words):
    return pytest.raises(PassedOver, match=words)


def in_canary(**more):
    council = Council()
    id = council.lease(council.approve(council.propose(changes={CONTRACT: "new"}, **more)))
    council.step(id, e.Begun, step="canary", partitions={"stream/a": (2,)})
    return council, id


def test_workers_are_told_the_verified_files_and_the_candidate_at_each_step():
    council, id = in_canary()
    now = council.standing()
    assert (now.files[CONTRACT], now.trial.files[CONTRACT], now.trial.partitions) == ("first", "new", (2,))
    assert council.standing("stream/b").trial is None
    ack = e.Acknowledged(proposal=id, step="canary", resource="stream/a", worker="w")
    council.say(None, ack)
    assert council.book.proposals[id].rollout.acks == {}
    with refused("not this executor's"):
        council.say("bob", e.Confirmed(proposal=id, lease=council.leases[id][1], acks=(ack,)))
    with refused("not at the step all"):
        council.step(
            id,
            e.Confirmed,
            acks=(ack, e.Acknowledged(proposal=id, step="all", resource="stream/a", worker="w")),
        )
    council.step(id, e.Confirmed, acks=(ack,))
    assert list(council.book.proposals[id].rollout.acks) == ["stream/a w"]
    with refused("not due"):
        council.step(id, e.Begun, step="all")
    council.judge(id, "canary")
    council.step(id, e.Begun, step="all")
    assert (council.standing().trial.step, council.standing().trial.partitions) == ("all", None)
    with refused("has not passed on all"):
        council.step(id, e.Concluded, verified=True)
    council.judge(id, "all")
    council.step(id, e.Concluded, verified=True)
    now = council.standing()
    assert (now.version, now.files[CONTRACT], now.trial, council.state(id)) == (2, "new", None, "EXECUTING")
    council.step(id, e.Finished)
    assert council.state(id) == "SUCCEEDED"


def test_a_canary_with_no_evidence_cannot_pass_and_waits_for_someone_other_than_the_author():
    council, id = in_canary()
    with refused("0 records were judged"):
        council.step(id, e.Judged, step="canary", verdict="passed")
    council.judge(id, "canary", "inconclusive", e.Evidence(3))
    with refused("not due"):
        council.step(id, e.Begun, step="all")
    go_on = e.Decided(proposal=id, proceed=True, step="canary", reason="a quiet night")
    for who, words in ("ann", "is the author"), ("dev", "`decide`"):
        with refused(words):
            council.say(who, go_on)
    council.say("bob", go_on)
    council.step(id, e.Begun, step="all")
    council.say("ann", e.Decided(proposal=id, proceed=False, reason="second thoughts"))
    assert council.standing().trial is None


def test_a_rule_that_is_too_loose_fails_unless_the_signed_proposal_expects_it():
    loose = e.Evidence(1_000, looser=60)
    council, id = in_canary()
    with refused("alone accepted 60 of 1,000"):
        council.judge(id, "canary", evidence=loose)
    council.judge(id, "canary", "failed", loose)
    council.step(id, e.Concluded, verified=False, reason="too loose")
    council.step(id, e.Finished)
    assert (council.state(id), council.standing().files[CONTRACT]) == ("FAILED", "first")
    council, id = in_canary(expect=e.Expectation(looser=5))
    council.judge(id, "canary", evidence=loose)


def test_a_lease_fences_its_last_holder_and_passes_to_another_only_once_it_has_run_out():
    council, id = in_canary()
    stale = e.Renewed(proposal=id, lease=council.leases[id][1])
    with refused("cat is executing"):
        council.lease(id, "dev")
    lease = council.say("cat", e.Leased(proposal=id, delegate=key("robot").key))
    with refused("has taken it"):
        council.say("cat", stale)
    council.now += 100_000
    council.say("robot", e.Renewed(proposal=id, lease=lease))
    with refused("belongs to no one"):
        council.say("robot", e.Paused(stream="a", reason="why not"))
    council.now += 100_000
    with refused("cat is executing"):
        council.lease(id, "dev")
    council.now += 20_000
    council.judge(council.lease(id, "dev"), "canary")


def test_a_target_runs_once_and_an_unknown_result_waits_for_a_person():
    council, id = in_canary()
    council.step(id, e.TargetRun, target="schema/a", status="begun", repeatable=False)
    council.step(id, e.TargetRun, target="schema/a", status="unknown")
    with refused("a person decides"):
        council.step(id, e.TargetRun, target="schema/a", status="begun")
    council.say("bob", e.Decided(proposal=id, target="schema/a", proceed=True, reason="it is there"))
    with refused("done already"):
        council.step(id, e.TargetRun, target="schema/a", status="begun")


def test_a_rollback_goes_one_step_back_to_a_new_version_where_old_approvals_are_void():
    council = Council()
    earlier = council.execute(council.approve(council.propose(changes={CONTRACT: "second"})))
    waiting, bad = (council.approve(council.propose()) for _ in range(2))
    council.execute(bad)
    for who, text, words in ("dev", "second", "`rollback`"), ("ann", "first", "must restore just"):
        with refused(words):
            council.propose(who, {CONTRACT: text}, undoes=bad, reason="bad")
    back = council.lease(council.propose("ann", undoing(council.book, bad), undoes=bad, reason="bad"), "ann")
    council.step(back, e.Concluded, verified=True)
    with refused("must list the offsets"):
        council.step(back, e.Finished)
    council.step(back, e.Finished, accepted={"stream/a": (e.Span("a.validated", 0, 5, 9),)})
    now = council.standing()
    assert (now.version, now.files[CONTRACT], council.state(waiting)) == (4, "second", "DRAFT")
    for id in earlier, bad, back:
        with pytest.raises(Refused):
            undoing(council.book, id)


def test_a_rollback_needs_approval_where_the_policy_says_so():
    council = Council(policy(f"{ONE}\nrollback: {{role: steward}}"))
    bad = council.execute(council.approve(council.propose()))
    back = council.propose("ann", undoing(council.book, bad), undoes=bad, reason="bad")
    assert (council.state(back), council.state(council.approve(back))) == ("PENDING_APPROVAL", "APPROVED")


def test_an_override_is_for_those_rules_people_and_hours_that_the_contract_allows():
    council = Council(contract=OVERRIDABLE)

    def override(who="dev", rule="minimum", hours=1, evidence="INC-1"):
        terms = {"expires": council.now + hours * HOUR, "reason": "refunds", "evidence": evidence}
        return council.say(who, e.Overridden(stream="a", rule=rule, field=None, **terms))

    for wrong in {"who": "ann"}, {"rule": "required"}, {"hours": 3}, {"evidence": " "}:
        with refused(r"does not let|at most|--evidence"):
            override(**wrong)
    short, long, lifted = override(), override(hours=2), override()
    council.say("bob", e.Lifted(stream="a", override=lifted, reason=""))
    assert [one.id for one in council.standing().overrides] == [short, long]
    council.now += HOUR
    assert [one.id for one in council.standing().overrides] == [long]
    council.amend(policy(people={"cat": "steward"}))
    assert not council.standing().overrides


def test_breaking_the_glass_takes_two_is_narrow_and_short_and_stays_flagged():
    glass = {"break_glass": True, "reason": "outage", "life": HOUR}
    with refused("`breakGlass`"):
        Council().propose(**glass)
    people = {"ann": "steward, oncall", "bob": "steward", "cat": "steward", "dev": "oncall"}
    council = Council(policy("rules: [{role: steward, approvals: 2}]\nmay: {breakGlass: oncall}", people))
    with refused("covers one"):
        council.propose(changes=stream("a", "x") | stream("b", "x"), **glass)
    with refused("must expire within"):
        council.propose(**glass | {"life": 2 * HOUR})
    id = council.propose(**glass)
    for who in "ann", "bob":
        with refused(r"is the author|has no say"):
            council.approve(id, who)
    council.execute(council.approve(id, "dev"))
    with refused("helped to break"):
        council.say("ann", e.Reviewed(proposal=id, reason="fine"))
    assert council.book.proposals[id].flagged
    council.say("cat", e.Reviewed(proposal=id, reason="it was needed"))
    assert not council.book.proposals[id].flagged


def test_an_override_has_no_effect_while_the_change_that_allowed_it_is_in_doubt():
    council = Council(policy(LOW_IS_FREE), contract="id: a")
    lie = council.execute(council.propose("dev", {CONTRACT: OVERRIDABLE}, risk="low"), "dev")
    terms = {"expires": council.now + HOUR, "reason": "mine", "evidence": "none"}
    council.say("dev", e.Overridden(stream="a", rule="minimum", field=None, **terms))

    def assess(*_):
        return {"stream/a": "high"}

    assert not council.standing(assess=assess).overrides
    council.approve(lie)
    assert council.standing(assess=assess).overrides
