"""Who may carry a proposal out, and what its conclusion does to the versions.

The rules inside a rollout: its steps, their verdicts, its targets, and a person's decision.
"""

from msgspec.structs import replace

from headrace.config.units import milliseconds
from headrace.core.clock import show_time
from headrace.core.errors import ConfigError, Refused
from headrace.governance import events as e
from headrace.governance.policy import POLICY, RolloutThresholds
from headrace.governance.proposal_rules import require_state
from headrace.governance.quorum import describe_approvals, missing_approvals, refresh_state
from headrace.governance.resources import affected, resources_of, with_changes
from headrace.governance.signatures import public_key
from headrace.governance.state import (
    OPEN,
    EventContext,
    GovernanceState,
    Lease,
    Proposal,
    ProposalState,
    RolloutState,
    SignedReason,
    Transition,
    require_reason,
)


def lease(book: GovernanceState, act: EventContext, body: e.LeaseTaken) -> Transition:
    """Its holder may take it again at once, which fences the process that had it. Others wait."""
    proposal = book.proposal(body.proposal)
    book.require(act.by, "rollback" if proposal.content.undoes else "execute")
    if proposal.state in OPEN and (lacking := missing_approvals(book, proposal, act.time)):
        raise Refused(f"{proposal.id} still needs approval: {describe_approvals(lacking)}")
    require_state(book, proposal, act.time, ProposalState.APPROVED, ProposalState.EXECUTING)
    if (rollout := proposal.rollout) and rollout.lease.by != act.by and act.time < rollout.lease.expires:
        until = show_time(rollout.lease.expires)
        raise Refused(
            f"{rollout.lease.by} is executing {proposal.id}, under a lease that lasts until {until}"
        )
    for other in book.proposals.values():
        if other.state == ProposalState.EXECUTING and other is not proposal and _overlap(other, proposal):
            raise Refused(f"{other.id} is being executed on the same resource; finish that first")
    try:
        delegate = public_key(body.delegate) if body.delegate else None
    except ValueError:
        raise Refused("the lease's delegate is not a public key") from None
    yield
    taken = Lease(act.id, act.by, act.key, delegate, act.time + milliseconds(book.policy.rollout.lease))
    if rollout:
        rollout.lease = taken
        return
    refresh_state(book, proposal, act.time)
    proposal.move(ProposalState.EXECUTING)
    proposal.vouched = not missing_approvals(book, proposal, act.time, "high")
    proposal.rollout = RolloutState(taken, act.time)


def _overlap(first: Proposal, second: Proposal) -> bool:
    """Whether they share a resource, or one changes a file that the other's resources read."""
    return bool(first.after.keys() & second.after.keys()) or any(
        one.content.changes.keys() & files.keys()
        for one, other in ((first, second), (second, first))
        for files in other.after.values()
    )


def executing(book: GovernanceState, id: str) -> tuple[Proposal, RolloutState]:
    proposal = book.proposal(id)
    if proposal.state != ProposalState.EXECUTING or not proposal.rollout:
        raise Refused(f"{id} is not being executed")
    return proposal, proposal.rollout


def lease_holder(book: GovernanceState, body: e.LeaseEvent, key: str) -> str:
    """The person behind a key that signs under a lease. A lease that has run out holds until it is taken."""
    held = executing(book, body.proposal)[1].lease
    if body.lease != held.id or key not in (held.key, held.delegate):
        raise Refused(f"the lease on {body.proposal} is not this executor's; {held.by} has taken it")
    if book.policy.owner(held.key) != held.by and book.verified[-1:] != [body.proposal]:
        raise Refused(f"{held.by} is no longer in the policy; someone else must resume {body.proposal}")
    return held.by


def require_rights(book: GovernanceState, proposal: Proposal, rollout: RolloutState) -> None:
    """Approvals need only have been alive at the start, but their givers must still have their roles."""
    book.require(rollout.lease.by, "rollback" if proposal.content.undoes else "execute")
    if lacking := missing_approvals(book, proposal, rollout.began):
        raise Refused(
            f"the policy has changed, and {proposal.id} now lacks approval: {describe_approvals(lacking)}"
        )


def canary_streams(book: GovernanceState, proposal: Proposal) -> list[str]:
    """The streams that need evidence: those that it changes, and neither adds nor removes."""
    if proposal.content.undoes or proposal.content.break_glass:
        return []
    running = resources_of(book.tree_at(proposal.at))
    return [n for n, files in proposal.after.items() if n.startswith("stream/") and files and n in running]


def conclude(book: GovernanceState, act: EventContext, body: e.RolloutConcluded) -> Transition:
    proposal, rollout = executing(book, body.proposal)
    if rollout.outcome:
        raise Refused(f"{proposal.id} has been concluded already")
    if body.verified:
        require_rights(book, proposal, rollout)
        step = rollout.step and rollout.step.step
        if (step or rollout.verdict or canary_streams(book, proposal)) and (step, rollout.verdict) != (
            "all",
            "passed",
        ):
            raise Refused(f"{proposal.id} has not passed on all partitions")
        if unsettled := [name for name, run in rollout.targets.items() if run.status != "done"]:
            raise Refused(f"the target {unsettled[0]} is not done")
        if _has_moved(book, proposal):
            raise Refused(f"the base of {proposal.id} has moved")
    yield
    rollout.outcome, rollout.concluded, rollout.acks = (
        "verified" if body.verified else "withdrawn",
        act.time,
        {},
    )
    if body.verified:
        _adopt(book, act, proposal)
    else:
        proposal.closing = proposal.closing or SignedReason(act.by, act.time, body.reason)


def _adopt(book: GovernanceState, act: EventContext, proposal: Proposal) -> None:
    book.tree = with_changes(book.tree, proposal.content.changes)
    book.verified.append(proposal.id)
    for resource in proposal.after:
        book.history.setdefault(resource, []).append(proposal.id)
    if POLICY in proposal.after:
        book.note_people()
    for other in book.proposals.values():
        refresh_state(book, other, act.time)
        if other.state in OPEN and _has_moved(book, other):
            other.closing = SignedReason(act.by, act.time, f"{proposal.id} moved its base; propose it again")
            other.move(ProposalState.DRAFT)


def _has_moved(book: GovernanceState, proposal: Proposal) -> bool:
    """Also when a file that it shares has changed, or has gained a reader."""
    if any(book.version(name) != version for name, version in proposal.content.base.items()):
        return True
    try:
        return affected(book.tree, proposal.content.changes) != proposal.after
    except ConfigError:
        return True


def finish(book: GovernanceState, act: EventContext, body: e.RolloutFinished) -> Transition:
    proposal, rollout = executing(book, body.proposal)
    if not rollout.outcome:
        raise Refused(f"{proposal.id} has not been concluded")
    if unsettled := [name for name, run in rollout.targets.items() if run.status in ("begun", "unknown")]:
        raise Refused(f"the target {unsettled[0]} has no result")
    withdrawn = proposal.after if proposal.content.undoes and rollout.outcome == "verified" else ()
    if unlisted := [name for name in withdrawn if name.startswith("stream/") and name not in body.accepted]:
        raise Refused(
            f"a rollback must list the offsets that the withdrawn version of {unlisted[0]} accepted"
        )
    yield
    rollout.accepted = body.accepted
    proposal.move(ProposalState.SUCCEEDED if rollout.outcome == "verified" else ProposalState.FAILED)


def evaluate_evidence(
    evidence: e.CanaryEvidence, expect: e.ExpectedDifference, limits: RolloutThresholds
) -> tuple[e.StepVerdict, str]:
    """The best verdict that a stream's evidence allows, and why."""
    if evidence.lag > limits.max_lag:
        return "failed", f"the lag is {evidence.lag:,}, and the most is {limits.max_lag:,}"
    if evidence.records < limits.min_records:
        return "inconclusive", f"{evidence.records:,} records were judged, of {limits.min_records:,} needed"
    for verb, count, expected in (
        ("refused", evidence.stricter, expect.stricter),
        ("accepted", evidence.looser, expect.looser),
    ):
        if 100 * count > (most := expected + limits.differ_percent) * evidence.records:
            return "failed", f"it alone {verb} {count:,} of {evidence.records:,} records, over {most:g}%"
    return "passed", ""


def renew(book: GovernanceState, act: EventContext, body: e.LeaseRenewed) -> Transition:
    yield


def begin(book: GovernanceState, act: EventContext, body: e.StepBegun) -> Transition:
    proposal, rollout = executing(book, body.proposal)
    require_rights(book, proposal, rollout)
    last = rollout.step and rollout.step.step, rollout.verdict
    if rollout.outcome or last != ((None, None) if body.step == "canary" else ("canary", "passed")):
        raise Refused(f"the step {body.step} of {proposal.id} is not due")
    yield
    rollout.step, rollout.since, rollout.verdict, rollout.acks = body, act.time, None, {}


def acknowledge(book: GovernanceState, act: EventContext, body: e.WorkerAck) -> Transition:
    """Anyone who may write the audit topic could have written it, so it changes nothing."""
    _require_due(book, body.proposal, body)
    yield


def confirm(book: GovernanceState, act: EventContext, body: e.AcksConfirmed) -> Transition:
    rollout = executing(book, body.proposal)[1]
    for ack in body.acks:
        _require_due(book, body.proposal, ack)
    yield
    rollout.acks |= {f"{ack.resource} {ack.worker}": ack for ack in body.acks}


def _require_due(book: GovernanceState, id: str, ack: e.WorkerAck) -> None:
    proposal, rollout = executing(book, id)
    if (ack.proposal, ack.step) != (id, rollout.due) or ack.resource not in proposal.after:
        raise Refused(f"{proposal.id} is not at the step {ack.step} for {ack.resource}")


def evaluate(book: GovernanceState, act: EventContext, body: e.StepEvaluated) -> Transition:
    """An inconclusive step may be judged again, once more records have come."""
    proposal, rollout = executing(book, body.proposal)
    in_hand = rollout.step and rollout.step.step == body.step and not rollout.outcome
    if not in_hand or rollout.verdict in ("passed", "failed"):
        raise Refused(f"the step {body.step} of {proposal.id} awaits no verdict")
    for stream in canary_streams(book, proposal) if body.verdict == "passed" else ():
        evidence = body.evidence.get(stream, e.CanaryEvidence(0))
        verdict, why = evaluate_evidence(evidence, proposal.content.expect, book.policy.rollout)
        if verdict != "passed":
            raise Refused(f"{stream} has not passed: {why}")
    yield
    rollout.verdict = body.verdict
    rollout.judgements.append(body)


def run_target(book: GovernanceState, act: EventContext, body: e.TargetRun) -> Transition:
    rollout = executing(book, body.proposal)[1]
    last = rollout.targets.get(body.target)
    if last and last.status == "done":
        raise Refused(f"the target {body.target} is done already")
    if body.status != "begun" and not (last and last.status == "begun"):
        raise Refused(f"the target {body.target} has not been begun")
    if body.status == "begun" and last and last.status != "failed" and not last.repeatable:
        raise Refused(f"the result of {body.target} is unknown, and it cannot be repeated; a person decides")
    yield
    repeatable = last.repeatable if last and body.status != "begun" else body.repeatable
    rollout.targets[body.target] = replace(body, repeatable=repeatable)


def decide(book: GovernanceState, act: EventContext, body: e.RolloutDecided) -> Transition:
    """The author may stop a rollout, but never wave it on."""
    proposal, rollout = executing(book, body.proposal)
    require_reason(body.reason)
    if body.proceed and act.by in book.aliases(proposal.author):
        raise Refused(f"{act.by} is the author of {proposal.id}; someone else must decide that it goes on")
    if body.target or act.by != proposal.author:
        book.require(act.by, "decide")
    if body.target:
        if not (run := rollout.targets.get(body.target)) or run.status != "unknown":
            raise Refused(f"the target {body.target} awaits no decision")
        yield
        rollout.targets[body.target] = replace(run, status="done" if body.proceed else "failed")
        return
    waiting = rollout.verdict == "inconclusive" and rollout.step and rollout.step.step == body.step
    if rollout.outcome or (body.proceed and not waiting):
        raise Refused(f"{proposal.id} awaits no such decision")
    yield
    rollout.verdict = "passed" if body.proceed else "failed"
    if not body.proceed:
        proposal.closing = proposal.closing or SignedReason(act.by, act.time, f"stopped: {body.reason}")
