"""What people say about a proposal. Each function gives its id in full."""

from headrace.client.audit_log import AuditLog
from headrace.clock import now_ms
from headrace.durations import milliseconds
from headrace.errors import ConfigError, Refused
from headrace.governance import events as e
from headrace.governance.book import Book, Proposal
from headrace.governance.signatures import Signer
from headrace.ops.change.doubts import carried_by


def find(book: Book, name: str) -> Proposal:
    """By its id, or by six or more characters of either end of that."""
    name = name.strip().lower()
    found = [id for id in book.proposals if len(name) >= 6 and (id.startswith(name) or id.endswith(name))]
    if name not in found and len(found) > 1:
        raise ConfigError(f"{name} could be {' or '.join(found)}; give more of the id")
    return book.proposal(found[0] if len(found) == 1 else name)


def approve(log: AuditLog, name: str, signer: Signer, reason: str = "", digest: str | None = None) -> str:
    """`digest` is the one that the approver has read, if they want that held to."""
    proposal = find(book := log.governed(), name)
    if digest not in (None, proposal.digest):
        raise Refused(f"the digest of {proposal.id} is {proposal.digest}, not the one given")
    if not digest and (carried := carried_by(book, proposal)):
        raise Refused(
            f"{proposal.id} rests on {' and '.join(carried)}, which passed as a low risk and is a high "
            f"one. `headrace change show {proposal.id}` has all that would run; approve it with --digest"
        )
    policy = book.policy
    lifetimes = [policy.break_glass_lifetime, *(need.lifetime for need in (*policy.rules, policy.rollback))]
    body = e.Approved(
        proposal=proposal.id,
        digest=proposal.digest,
        base=proposal.content.base,
        expires=now_ms() + milliseconds(max(lifetimes)),
        reason=reason,
    )
    log.submit(body, signer)
    return proposal.id


def reject(log: AuditLog, name: str, signer: Signer, reason: str = "") -> str:
    proposal = find(log.governed(), name)
    log.submit(e.Rejected(proposal=proposal.id, digest=proposal.digest, reason=reason), signer)
    return proposal.id


def revoke(log: AuditLog, name: str, signer: Signer, reason: str = "") -> str:
    id = find(log.governed(), name).id
    log.submit(e.Revoked(proposal=id, reason=reason), signer)
    return id


def review(log: AuditLog, name: str, signer: Signer, reason: str) -> str:
    """Takes the flag off a break-glass proposal."""
    id = find(log.governed(), name).id
    log.submit(e.Reviewed(proposal=id, reason=reason), signer)
    return id


def decide(
    log: AuditLog, name: str, signer: Signer, proceed: bool, reason: str, target: str | None = None
) -> str:
    """On the step in hand, or else on whether `target` was done."""
    proposal = find(log.governed(), name)
    step = proposal.rollout.step.step if proposal.rollout and proposal.rollout.step else None
    log.submit(
        e.Decided(proposal=proposal.id, proceed=proceed, reason=reason, step=step, target=target), signer
    )
    return proposal.id
