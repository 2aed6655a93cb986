"""The rules of proposing, approving and withdrawing."""

from headrace.config.units import milliseconds
from headrace.core.errors import Refused
from headrace.governance import events as e
from headrace.governance.policy import POLICY, POLICY_FILE, parse_policy
from headrace.governance.quorum import (
    missing_approvals,
    refresh_state,
    require_covered,
    required_approvals,
    state_at,
)
from headrace.governance.resources import affected, resources_of, with_changes
from headrace.governance.state import (
    OPEN,
    Approval,
    EventContext,
    GovernanceState,
    Proposal,
    ProposalState,
    SignedReason,
    Transition,
    require_reason,
)

#: How far a signer's clock may be ahead of the broker's.
SKEW_MS = 300_000


def propose(book: GovernanceState, act: EventContext, body: e.ChangeProposed) -> Transition:
    book.require(act.by, "rollback" if body.undoes else "breakGlass" if body.break_glass else "propose")
    if not (after := affected(book.tree, body.changes)):
        raise Refused(f"the files are what {book.environment} runs already; there is nothing to propose")
    if body.base != {name: book.version(name) for name in after} or body.risks.keys() != after.keys():
        raise Refused("its base is not what is running now; propose it again")
    if POLICY in after:
        parse_policy(with_changes(book.tree, body.changes).get(POLICY_FILE, ""), book.environment)
    life = book.policy.break_glass_lifetime if body.break_glass else book.policy.proposal_lifetime
    if not act.time < body.expires <= act.time + milliseconds(life) + SKEW_MS:
        raise Refused(f"it must expire within {life}; check this machine's clock")
    if not all(0 <= share <= 100 for share in (body.expect.stricter, body.expect.looser)):
        raise Refused("an expected difference is a percentage, from 0 to 100")
    if body.undoes or body.break_glass:
        require_reason(body.reason)
    if body.undoes and (body.break_glass or body.changes != rollback_changes(book, body.undoes)):
        raise Refused(f"a rollback must restore just what {body.undoes} replaced")
    if body.break_glass and (len(after) > 1 or POLICY in after):
        raise Refused(f"break-glass covers one stream, join or connector, and this has {', '.join(after)}")
    require_covered(book, body)
    yield
    proposal = Proposal(act.id, act.digest, act.by, act.time, body, after, len(book.verified))
    book.proposals[act.id] = proposal
    proposal.move(ProposalState.PENDING_APPROVAL)
    refresh_state(book, proposal, act.time)


def rollback_changes(book: GovernanceState, id: str) -> e.Changes:
    """The changes that withdraw a proposal. It goes one step back, so no one walks the history alone."""
    proposal = book.proposal(id)
    if proposal.state != ProposalState.SUCCEEDED or any(
        book.history[name][-1] != id for name in proposal.after
    ):
        raise Refused(f"{id} is not the version that is running, so it cannot be rolled back")
    if proposal.content.undoes or POLICY in proposal.after:
        raise Refused("a rollback, or a change of policy, is undone by a new proposal")
    before = book.tree_at(book.verified.index(id))
    changes = {path: before.get(path) for path in proposal.content.changes}
    old = resources_of(before)
    if affected(book.tree, changes) != {name: old.get(name, {}) for name in proposal.after}:
        raise Refused(f"later changes share files with {id}; undo it by a new proposal")
    return changes


def approve(book: GovernanceState, act: EventContext, body: e.ChangeApproved) -> Transition:
    """One that has succeeded as a low risk can still be vouched for, as a high one."""
    proposal = book.proposal(body.proposal)
    late = proposal.state == ProposalState.SUCCEEDED and not proposal.vouched
    if not late:
        require_state(book, proposal, act.time, *OPEN)
    if (body.digest, body.base) != (proposal.digest, proposal.content.base):
        raise Refused(f"the signature is for other content than that of {proposal.id}")
    if act.by in book.aliases(proposal.author):
        raise Refused(f"{act.by} is the author of {proposal.id}, and cannot approve it; ask someone else")
    _require_approver(book, proposal, act.by)
    if body.expires <= act.time:
        raise Refused("the approval has expired already; check this machine's clock")
    yield
    proposal.approvals[act.by] = Approval(act.by, act.key, act.time, body.expires)
    if late:
        proposal.vouched = not missing_approvals(book, proposal, act.time, "high")
    refresh_state(book, proposal, act.time)


def reject(book: GovernanceState, act: EventContext, body: e.ChangeRejected) -> Transition:
    proposal = book.proposal(body.proposal)
    if body.digest != proposal.digest:
        raise Refused(f"the signature is for other content than that of {proposal.id}")
    _require_approver(book, proposal, act.by)
    yield from _close(book, act, proposal, body.reason, "rejected")


def revoke(book: GovernanceState, act: EventContext, body: e.ChangeRevoked) -> Transition:
    proposal = book.proposal(body.proposal)
    if act.by != proposal.author:
        _require_approver(book, proposal, act.by)
    yield from _close(book, act, proposal, body.reason, "revoked")


def _close(book: GovernanceState, act: EventContext, proposal: Proposal, reason: str, how: str) -> Transition:
    require_state(book, proposal, act.time, *OPEN, ProposalState.DRAFT)
    yield
    proposal.closing = SignedReason(act.by, act.time, f"{how}: {reason}" if reason else how)
    proposal.move(ProposalState.REVOKED)


def require_state(book: GovernanceState, proposal: Proposal, time: int, *states: ProposalState) -> None:
    if (state := state_at(book, proposal, time)) not in states:
        why = f" ({proposal.closing.reason})" if proposal.closing else ""
        raise Refused(f"{proposal.id} is {state}{why}, and this needs it {' or '.join(states)}")


def _require_approver(book: GovernanceState, proposal: Proposal, name: str) -> None:
    wanted = required_approvals(book, proposal.content) + required_approvals(book, proposal.content, "high")
    roles = {role for seat in wanted for role in seat.roles}
    if not book.policy.roles(name) & roles:
        raise Refused(f"{name} has no say on {proposal.id}: that takes one of the roles {sorted(roles)}")
