"""Whatever people and forgers do, in any order, a model of the rules never sees an unapproved execution."""

from contextlib import suppress

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from headrace.governance import events as e
from headrace.governance.chain import link
from headrace.governance.policy import POLICY_FILE
from tests.governance.driver import HOUR, STEWARDS, EventSkipped, GovernanceDriver, key, policy

#: The person who really holds each key.
HOLDERS = {"bob": "bob", "cat": "cat", "ann": "ann", "spare": "ann", "dev": "dev", "stranger": None}
keys, picks = st.sampled_from(list(HOLDERS)), st.integers(0, 5)


def policy_of(needed, demoted=None):
    people = {name: "" if name == demoted else role for name, role in STEWARDS.items()}
    return policy(
        f"rules: [{{role: steward, approvals: {needed}, lifetime: 2h}}]", people, ann=["ann", "spare"]
    )


class Governance(RuleBasedStateMachine):
    executions = 0

    @initialize(needed=st.integers(1, 2), author=st.sampled_from(["ann", "dev"]))
    def found(self, needed, author):
        self.driver, self.needed, self.demoted = GovernanceDriver(policy_of(needed)), needed, None
        self.authors, self.policies, self.signed, self.closed, self.began = {}, {}, [], set(), set()
        self.propose(author, None)

    def pick(self, number):
        return list(self.authors)[-1 - number % len(self.authors)]

    @rule(who=keys, demoted=st.sampled_from([None, "bob", "cat"]))
    def propose(self, who, demoted):
        with suppress(EventSkipped):
            id = self.driver.propose(who, demoted and {POLICY_FILE: policy_of(self.needed, demoted)})
            self.authors[id], self.policies[id] = HOLDERS[who], demoted

    @rule(people=st.lists(keys, min_size=1, max_size=4), which=picks, digest_of=st.none() | picks)
    def approve(self, people, which, digest_of):
        id = self.pick(which)
        digest = self.driver.state.proposals[id if digest_of is None else self.pick(digest_of)].digest
        for who in people:
            self.signed.append((HOLDERS[who], id, digest, self.driver.now))
            with suppress(EventSkipped):
                self.driver.submit(who, self.driver.approval(id, digest=digest))

    @rule(who=keys, victim=keys, which=picks)
    def forge(self, who, victim, which):
        if who != victim:
            request = self.driver.sign(who, self.driver.approval(self.pick(which)))
            self.driver.write(link(self.driver.state.head, request._replace(key=key(victim).key)))

    @rule(which=st.integers(0, 50))
    def send_again(self, which):
        old = self.driver.records[which % len(self.driver.records)].value
        start = link(self.driver.state.head, self.driver.sign("ann", e.LeaseTaken(proposal="")))
        self.driver.write(
            start.partition(b'"statement"')[0] + b'"statement"' + old.partition(b'"statement"')[2]
        )

    @rule(who=keys, which=picks)
    def revoke(self, who, which):
        with suppress(EventSkipped):
            self.driver.submit(who, e.ChangeRevoked(proposal=self.pick(which), reason=""))
            self.closed.add(self.pick(which))

    @rule(hours=st.sampled_from([1, 2, 48]))
    def wait(self, hours):
        self.driver.now += hours * HOUR

    @rule(who=keys, to_the_end=st.booleans(), approvers=st.lists(keys, max_size=3))
    def execute(self, who, to_the_end, approvers):
        self.approve(approvers, 0, None)
        for id in self.authors:
            with suppress(EventSkipped):
                self.driver.lease(id, who)
                self.only_independent_approval_of_the_digest_leads_to_execution()
                if to_the_end:
                    self.driver.execute(id, who)
                    self.demoted = self.policies[id] or self.demoted

    @invariant()
    def only_independent_approval_of_the_digest_leads_to_execution(self):
        for id, proposal in self.driver.state.proposals.items():
            if proposal.state in ("EXECUTING", "SUCCEEDED", "FAILED") and id not in self.began:
                fresh = {
                    who
                    for who, *signed, time in self.signed
                    if signed == [id, proposal.digest] and self.driver.now - time < 2 * HOUR
                }
                assert len(fresh & {"ann", "bob", "cat"} - {self.authors[id], self.demoted}) >= self.needed
                assert id not in self.closed
                self.began.add(id)
                Governance.executions += 1


def test_there_is_no_way_to_executing_without_independent_approval_of_that_digest():
    quick = settings(
        max_examples=15,
        stateful_step_count=15,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Governance, settings=quick)
    assert Governance.executions
