"""What people say about a proposal. Each function gives its id in full.

Moving where something reads. In a governed environment that takes an authorised person.

Pauses and overrides.
"""

import getpass
from datetime import timedelta
from typing import Any, Literal

from headrace.catalog import pause
from headrace.catalog.catalog import Catalog
from headrace.config.documents import suggestion
from headrace.config.units import milliseconds
from headrace.core.clock import now_ms, show_time
from headrace.core.errors import ConfigError, Refused
from headrace.governance import events as e
from headrace.governance.audit_log import AuditLog
from headrace.governance.events import PositionSteered
from headrace.governance.files import checked_out
from headrace.governance.intervention_rules import files_of, live_overrides
from headrace.governance.signatures import Signer
from headrace.governance.state import GovernanceState, Proposal
from headrace.governance.versions import carried_by
from headrace.kafka.cluster import Cluster


def find_proposal(book: GovernanceState, name: str) -> Proposal:
    """By its id, or by six or more characters of either end of that."""
    name = name.strip().lower()
    found = [id for id in book.proposals if len(name) >= 6 and (id.startswith(name) or id.endswith(name))]
    if name not in found and len(found) > 1:
        raise ConfigError(f"{name} could be {' or '.join(found)}; give more of the id")
    return book.proposal(found[0] if len(found) == 1 else name)


def approve(log: AuditLog, name: str, signer: Signer, reason: str = "", digest: str | None = None) -> str:
    """`digest` is the one that the approver has read, if they want that held to."""
    proposal = find_proposal(book := log.governed(), name)
    if digest not in (None, proposal.digest):
        raise Refused(f"the digest of {proposal.id} is {proposal.digest}, not the one given")
    if not digest and (carried := carried_by(book, proposal)):
        raise Refused(
            f"{proposal.id} rests on {' and '.join(carried)}, which passed as a low risk and is a high "
            f"one. `headrace change show {proposal.id}` has all that would run; approve it with --digest"
        )
    policy = book.policy
    lifetimes = [policy.break_glass_lifetime, *(need.lifetime for need in (*policy.rules, policy.rollback))]
    body = e.ChangeApproved(
        proposal=proposal.id,
        digest=proposal.digest,
        base=proposal.content.base,
        expires=now_ms() + milliseconds(max(lifetimes)),
        reason=reason,
    )
    log.submit(body, signer)
    return proposal.id


def reject(log: AuditLog, name: str, signer: Signer, reason: str = "") -> str:
    proposal = find_proposal(log.governed(), name)
    log.submit(e.ChangeRejected(proposal=proposal.id, digest=proposal.digest, reason=reason), signer)
    return proposal.id


def revoke(log: AuditLog, name: str, signer: Signer, reason: str = "") -> str:
    id = find_proposal(log.governed(), name).id
    log.submit(e.ChangeRevoked(proposal=id, reason=reason), signer)
    return id


def review(log: AuditLog, name: str, signer: Signer, reason: str) -> str:
    """Takes the flag off a break-glass proposal."""
    id = find_proposal(log.governed(), name).id
    log.submit(e.ChangeReviewed(proposal=id, reason=reason), signer)
    return id


def decide(
    log: AuditLog, name: str, signer: Signer, proceed: bool, reason: str, target: str | None = None
) -> str:
    """On the step in hand, or else on whether `target` was done."""
    proposal = find_proposal(log.governed(), name)
    step = proposal.rollout.step.step if proposal.rollout and proposal.rollout.step else None
    log.submit(
        e.RolloutDecided(proposal=proposal.id, proceed=proceed, reason=reason, step=step, target=target),
        signer,
    )
    return proposal.id


def authorise(
    cluster: Cluster,
    signer: Signer | None,
    action: Literal["seek", "connector.skip", "connector.reset"],
    stream: str,
    reason: str,
    **details: Any,
) -> str:
    """Call it before the act. Gives the name of whoever acts."""
    if not (book := (log := AuditLog(cluster)).book()).governed:
        return getpass.getuser()
    if signer is None:
        raise ConfigError(f"{log.env.name} is governed; give your SSH key with --key")
    log.submit(PositionSteered(action=action, stream=stream, reason=reason, details=details), signer)
    return book.policy.owner(signer.key) or ""


def set_paused(
    catalog: Catalog,
    stream: str,
    paused: bool,
    reason: str,
    signer: Signer | None = None,
    *,
    by: str | None = None,
) -> bool:
    """False if it stood so already. A governed environment needs a signer."""
    log, action = AuditLog(catalog.cluster), "pause" if paused else "resume"
    if not (book := log.book()).governed:
        return (pause.pause_stream if paused else pause.resume_stream)(catalog, stream, reason, by=by)
    if signer is None:
        raise ConfigError(f"{log.env.name} is governed; give your SSH key with --key to {action} {stream}")
    changes = paused != (stream in book.pauses)
    log.submit((e.StreamPaused if paused else e.StreamResumed)(stream=stream, reason=reason), signer)
    return (
        pause.change_pause(catalog, stream, action, reason, book.policy.owner(signer.key) or "", signed=True)
        or changes
    )


def override(
    log: AuditLog,
    stream: str,
    rule: str,
    signer: Signer,
    *,
    duration: timedelta,
    reason: str,
    evidence: str,
    field: str | None = None,
) -> str:
    """Gives the override's id."""
    with checked_out(log.governed().tree) as running:
        contract = running.stream(stream).contract
    known = {(one.name, one.field.path) for one in contract.rules} | {
        (one.name, one.path) for one in contract.transitions
    }
    if not any(name == rule and field in (None, path) for name, path in known):
        hint = suggestion(rule, {name for name, _ in known} - {rule})
        raise ConfigError(
            f"the running contract of {stream} has no rule {rule}{f' on {field}' if field else hint}"
        )
    expires = now_ms() + milliseconds(duration)
    body = e.RuleOverridden(
        stream=stream, rule=rule, field=field, expires=expires, reason=reason, evidence=evidence
    )
    return log.submit(body, signer)


def lift(log: AuditLog, stream: str, id: str, signer: Signer, reason: str = "") -> None:
    log.submit(e.OverrideLifted(stream=stream, override=id, reason=reason), signer)


def overrides(log: AuditLog, stream: str) -> list[dict[str, Any]]:
    """Those that are live."""
    book = log.governed()
    return [
        {
            "id": one.id,
            "rule": one.terms.rule,
            "field": one.terms.field,
            "by": one.by,
            "expires": show_time(one.terms.expires),
            "reason": one.terms.reason,
            "evidence": one.terms.evidence,
        }
        for one in live_overrides(book, stream, now_ms(), files_of(book, stream))
    ]
