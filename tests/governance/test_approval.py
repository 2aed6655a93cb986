import uuid

import pytest

from headrace.errors import InvalidFiles
from headrace.governance import events as e
from headrace.governance.policy import FILE, parse_policy
from tests.council import CONTRACT, HOUR, LOW_IS_FREE, ONE, STEWARDS, Council, PassedOver, key, policy, stream
from tests.site import REPOSITORY

TWO = "rules: [{role: steward, approvals: 2}]"


def refused(words):
    return pytest.raises(PassedOver, match=words)


def test_an_edit_after_approval_is_a_new_digest_with_no_approvals():
    council = Council()
    first, edited = council.approve(council.propose()), council.propose()
    assert uuid.UUID(first).version == 7
    assert (council.state(first), council.state(edited)) == ("APPROVED", "PENDING_APPROVAL")
    with refused("other content"):
        council.say("bob", council.approval(edited, digest=council.book.proposals[first].digest))
    with refused("still needs approval: 1 of the role steward"):
        council.lease(edited)


def test_the_author_counts_under_no_role_key_or_later_name():
    council = Council(policy(people={**STEWARDS, "ann": "steward, admin"}, ann=["ann", "spare"]))
    id = council.propose("ann")
    for one in "ann", "spare":
        with refused("is the author"):
            council.approve(id, one)
    council.amend(policy(people={"anne": "steward", "cat": "steward", "dev": ""}, anne=["spare", "new"]))
    with refused("is the author"):
        council.approve(id, "new")
    with refused("has no say"):
        council.approve(id, "dev")


def test_one_person_takes_one_seat_whatever_their_keys_and_roles():
    rules = "rules: [{role: steward}, {role: security, resource: a}]"
    council = Council(policy(rules, {**STEWARDS, "bob": "steward, security"}, bob=["bob", "spare"]))
    id = council.approve(council.propose(), "bob", "spare")
    assert council.state(id) == "PENDING_APPROVAL"
    assert council.state(council.approve(id, "cat")) == "APPROVED"
    assert council.state(council.approve(council.propose(changes=stream("b", "new")), "cat")) == "APPROVED"


def test_a_name_that_is_a_wildcard_is_only_a_name():
    council = Council(policy(people={"ann": "steward", "'*'": "steward"}))
    with refused("belongs to no one"):
        council.approve(council.propose(), "stranger")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (lambda: policy(bob=["ann"]), ":3: bob has the key of ann"),
        (lambda: policy("rules: [{role: stewart}]"), ":6: .*did you mean steward"),
        (lambda: policy("rules: [{role: steward, aprovals: 2}]"), "did you mean approvals"),
        (lambda: policy("rules: [{approvals: 0}]"), "approval of the policy itself"),
        (lambda: policy().replace(key("ann").key, key("ann").key[:-8]), ":2: .*whole line of a .pub file"),
    ],
)
def test_a_faulty_policy_is_refused_at_its_line(text, said):
    with pytest.raises(InvalidFiles, match=said):
        parse_policy(text(), "prod")


def test_the_example_policy_is_valid():
    assert len(parse_policy((REPOSITORY / FILE).read_text(), "prod").people) == 3


def test_a_removed_approver_stops_counting_and_an_author_who_left_voids_nothing():
    council = Council()
    by_bob, by_cat = council.approve(council.propose(), "bob"), council.approve(council.propose(), "cat")
    running = council.lease(council.approve(council.propose(changes=stream("b", "new")), "bob"))
    held_back = council.sign("cat", council.approval(by_bob))
    council.amend(policy(people={"cat": "steward", "dev": ""}))
    with refused("policy has changed since"):
        council.send(held_back)
    with refused("belongs to no one"):
        council.approve(by_bob, "bob")
    with refused("still needs approval"):
        council.lease(by_bob)
    with refused("now lacks approval"):
        council.step(running, e.Begun, step="canary")
    assert council.state(council.execute(by_cat)) == "SUCCEEDED"


def test_the_policy_changes_only_by_its_own_rules_whatever_risk_is_claimed():
    council = Council(policy(LOW_IS_FREE))
    id = council.propose("dev", {FILE: policy(people={"dev": "steward"})}, "low")
    assert council.state(id) == "PENDING_APPROVAL"
    with refused("approval of the policy itself"):
        council.propose("dev", {FILE: policy("rules: [{approvals: 0}]")})
    with refused("another first policy"):
        council.say("dev", e.Initialised(files={FILE: policy(people={"dev": "steward"})}))


def test_what_no_rule_covers_cannot_be_proposed():
    council = Council(policy("rules: [{role: steward, resource: policy}, {approvals: 0, environment: dev}]"))
    with refused("no rule"):
        council.propose()


def test_approvals_and_proposals_expire_by_the_brokers_clock_whatever_the_signer_says():
    council = Council(policy("rules: [{role: steward, lifetime: 1h}]"))
    id = council.approve(council.propose())
    held_back = council.sign("cat", e.Leased(proposal=id))
    council.now += HOUR
    with refused("too long after"):
        council.send(held_back)
    with refused("still needs approval"):
        council.lease(id)
    assert council.state(council.approve(id)) == "APPROVED"
    council.now += 47 * HOUR
    with refused("is EXPIRED"):
        council.approve(id)
    with refused("must expire within"):
        council.propose(life=999 * HOUR)


def test_a_repeated_request_counts_once():
    council = Council(policy(TWO))
    id = council.propose()
    request = council.sign("bob", council.approval(id))
    assert council.send(request) == council.send(request)
    assert council.state(id) == "PENDING_APPROVAL"
    pause = council.sign("bob", e.Paused(stream="a", reason="incident"))
    council.send(pause)
    council.say("bob", e.Resumed(stream="a", reason="over"))
    council.send(pause)
    assert council.standing().pause is None


def test_a_rejection_is_final_and_an_outsider_cannot_revoke():
    council = Council()
    id = council.approve(council.propose())
    with refused("has no say"):
        council.say("dev", e.Revoked(proposal=id, reason=""))
    council.say("cat", e.Rejected(proposal=id, digest=council.book.proposals[id].digest, reason="too strict"))
    with refused(r"REVOKED \(rejected: too strict"):
        council.lease(id)


def test_of_two_proposals_for_one_resource_the_second_waits_and_is_then_sent_back():
    council = Council()
    first, second = (council.approve(council.propose()) for _ in range(2))
    other = council.approve(council.propose(changes=stream("b", "new")))
    council.lease(first)
    with refused("same resource"):
        council.lease(second)
    council.execute(first)
    with refused("DRAFT .*moved its base"):
        council.lease(second)
    assert council.state(other) == "APPROVED"


def test_a_shared_file_cannot_change_under_a_stream_that_its_approvers_never_saw():
    council = Council()
    schema = council.approve(council.propose(changes={"schemas/shared.avsc": "[]"}))
    assert list(council.book.proposals[schema].after) == ["stream/a", "stream/b"]
    council.execute(council.approve(council.propose(changes=stream("c"))))
    assert council.state(schema) == "DRAFT"


@pytest.mark.parametrize("path", ["../outside", "/absolute", ".headrace/x", "unread.py"])
def test_a_proposal_holds_only_files_that_a_resource_reads_inside_the_workspace(path):
    council = Council()
    pipeline = {} if path == "unread.py" else {"pipelines/a.yaml": f"contract: {path}\nschema: {CONTRACT}"}
    body = e.Proposed(changes={path: "x", **pipeline}, base={}, risks={}, expires=council.now + HOUR)
    with refused(r"cannot be governed|nothing reads"):
        council.say("ann", body)


def test_a_risk_that_is_only_claimed_to_be_low_is_not_run_until_it_is_approved():
    def assess(before, after, time):
        return {"stream/a": "high" if before[CONTRACT] == "first" else "low"}

    council = Council(policy(LOW_IS_FREE))
    lie = council.lease(council.propose(risk="low"))
    council.step(lie, e.Begun, step="canary")
    assert council.standing().trial
    standing = council.standing(assess=assess)
    assert (standing.trial, standing.files[CONTRACT], standing.doubts) == (None, "first", (lie,))
    council.judge(lie, "canary")
    council.step(lie, e.Begun, step="all")
    council.judge(lie, "all")
    council.step(lie, e.Concluded, verified=True)
    council.step(lie, e.Finished)
    council.execute(council.propose(changes={CONTRACT: "harmless"}, risk="low"))
    standing = council.standing(assess=assess)
    assert (standing.files, standing.doubts) == ({}, (lie,))
    council.approve(lie)
    assert council.standing(assess=assess).files[CONTRACT] == "harmless"


@pytest.mark.parametrize(
    ("people", "rules", "is_stuck"),
    [
        ({"ann": "steward"}, ONE, True),
        ({"ann": "steward", "dev": "developer"}, ONE, False),
        ({"ann": "steward", "dev": "developer"}, f"{ONE}\nmay: {{propose: steward}}", True),
        ({"ann": "steward", "bob": "steward"}, "rules: [{role: steward, approvals: 2}]", True),
    ],
)
def test_a_policy_that_could_never_be_changed_draws_a_warning(people, rules, is_stuck):
    assert bool(parse_policy(policy(rules, people), "prod").caution("prod")) == is_stuck
