"""Whose approval a proposal needs, and whether it has that."""

from typing import NamedTuple

from headrace.config.units import milliseconds
from headrace.core.errors import Refused
from headrace.governance.events import ChangeProposed, Risk
from headrace.governance.policy import POLICY, POLICY_FILE, ApprovalRequirement
from headrace.governance.state import OPEN, Approval, GovernanceState, Proposal, ProposalState


class RequiredApproval(NamedTuple):
    """One approval that is needed, by someone with any of these roles."""

    roles: tuple[str, ...]
    lifetime_ms: int


def required_approvals(
    book: GovernanceState, content: ChangeProposed, risk: Risk | None = None
) -> list[RequiredApproval]:
    """Every rule that covers a resource counts. `risk` stands in for the ones that the author gave."""
    policy = book.policy
    if content.break_glass:
        return [RequiredApproval(policy.may.get("breakGlass", ()), milliseconds(policy.break_glass_lifetime))]
    needs: list[ApprovalRequirement] = [policy.rollback] if content.undoes else []
    for resource in () if content.undoes else content.base:
        level = "high" if resource == POLICY else risk or content.risks[resource]
        rules = [rule for rule in policy.rules if rule.covers(resource, book.environment, level)]
        needs += rules or [ApprovalRequirement()]  # A seat that no one can take.
    found = []
    for role in dict.fromkeys(need.role for need in needs if need.approvals):
        alike = [need for need in needs if need.role == role and need.approvals]
        seat = RequiredApproval((role,) if role else (), min(milliseconds(need.lifetime) for need in alike))
        found += [seat] * max(need.approvals for need in alike)
    return found


def require_covered(book: GovernanceState, content: ChangeProposed) -> None:
    if not all(seat.roles for seat in required_approvals(book, content)):
        raise Refused(f"no rule of {POLICY_FILE} covers all of {', '.join(content.base)}; add one first")


def missing_approvals(
    book: GovernanceState, proposal: Proposal, time: int, risk: Risk | None = None
) -> list[RequiredApproval]:
    """By today's policy. A person takes one seat, and the author none."""
    wanted, voters = required_approvals(book, proposal.content, risk), _voters(book, proposal)
    taken: dict[Approval, int] = {}

    def fill(number: int, asked: set[Approval]) -> bool:
        seat = wanted[number]
        for one in voters:
            lives = time < min(one.expires, one.time + seat.lifetime_ms)
            if one not in asked and lives and book.policy.roles(one.by) & set(seat.roles):
                asked.add(one)
                if one not in taken or fill(taken[one], asked):
                    taken[one] = number
                    return True
        return False

    return [seat for number, seat in enumerate(wanted) if not fill(number, set())]


def _voters(book: GovernanceState, proposal: Proposal) -> list[Approval]:
    counted, voters = book.aliases(proposal.author), []
    for approval in proposal.approvals.values():
        if book.policy.owner(approval.key) == approval.by and approval.by not in counted:
            counted |= book.aliases(approval.by)
            voters.append(approval)
    return voters


def state_at(book: GovernanceState, proposal: Proposal, time: int) -> ProposalState:
    """Its state once the clock is taken into account, which no event announces."""
    if proposal.state in (*OPEN, ProposalState.DRAFT) and time >= proposal.content.expires:
        return ProposalState.EXPIRED
    if proposal.state in OPEN:
        return (
            ProposalState.PENDING_APPROVAL
            if missing_approvals(book, proposal, time)
            else ProposalState.APPROVED
        )
    return proposal.state


def refresh_state(book: GovernanceState, proposal: Proposal, time: int) -> None:
    if (state := state_at(book, proposal, time)) != proposal.state:
        proposal.move(state)


def describe_approvals(wanted: list[RequiredApproval]) -> str:
    return ", ".join(
        f"{wanted.count(seat)} of the role {' or '.join(seat.roles) or '(no rule covers it)'}"
        for seat in dict.fromkeys(wanted)
    )
