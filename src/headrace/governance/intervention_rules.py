"""The rules of pauses, seeks, overrides and the review of broken glass."""

from headrace.config.documents import parse_document
from headrace.config.units import milliseconds
from headrace.contracts.overrides import OverrideAllowance, allowances
from headrace.core.errors import Refused
from headrace.governance import events as e
from headrace.governance.proposal_rules import SKEW_MS
from headrace.governance.quorum import state_at
from headrace.governance.resources import contract_of, resources_of
from headrace.governance.state import (
    OPEN,
    EventContext,
    GovernanceState,
    ProposalState,
    RuleOverride,
    SignedReason,
    Transition,
    require_reason,
)


def pause(book: GovernanceState, act: EventContext, body: e.StreamPaused) -> Transition:
    book.require(act.by, "pause")
    require_reason(body.reason)
    files_of(book, body.stream)
    yield
    book.pauses.setdefault(body.stream, SignedReason(act.by, act.time, body.reason))


def resume(book: GovernanceState, act: EventContext, body: e.StreamResumed) -> Transition:
    book.require(act.by, "resume")
    require_reason(body.reason)
    yield
    book.pauses.pop(body.stream, None)


def steer(book: GovernanceState, act: EventContext, body: e.PositionSteered) -> Transition:
    book.require(act.by, "steer")
    yield


def override(book: GovernanceState, act: EventContext, body: e.RuleOverridden) -> Transition:
    require_reason(body.reason)
    if not body.evidence.strip():
        raise Refused("an override needs --evidence, such as a link to the incident")
    if not (allowed := allowed_to(book, act.by, body, files_of(book, body.stream))):
        raise Refused(
            f"the running contract of {body.stream} does not let {act.by} override {body.rule} "
            f"{f'on {body.field}' if body.field else 'with no --field'}; see its custom property `overrides`"
        )
    longest = max(one.longest for one in allowed)
    if not act.time < body.expires <= act.time + milliseconds(longest) + SKEW_MS:
        raise Refused(f"{body.rule} may be overridden for at most {longest}")
    yield
    book.overrides = {id: one for id, one in book.overrides.items() if one.terms.expires > act.time}
    book.overrides[act.id] = RuleOverride(act.id, act.by, act.time, body)


def lift(book: GovernanceState, act: EventContext, body: e.OverrideLifted) -> Transition:
    """Anyone in the policy may put a rule back in force."""
    if body.override not in book.overrides or book.overrides[body.override].terms.stream != body.stream:
        raise Refused(f"{body.stream} has no override {body.override}")
    yield
    del book.overrides[body.override]


def live_overrides(book: GovernanceState, stream: str, now: int, files: e.Files) -> list[RuleOverride]:
    """`files` are those that the stream runs. One ends early when its giver loses the right to it."""
    return [
        one
        for one in book.overrides.values()
        if one.terms.stream == stream
        and now < one.terms.expires
        and any(now < one.time + milliseconds(a.longest) for a in allowed_to(book, one.by, one.terms, files))
    ]


def allowed_to(
    book: GovernanceState, name: str, terms: e.RuleOverridden, files: e.Files
) -> list[OverrideAllowance]:
    return [
        one
        for path, text in contract_of(files)
        for one in allowances(parse_document(text, path))
        if one.rule == terms.rule and one.field in (None, terms.field) and book.policy.roles(name) & {*one.by}
    ]


def review(book: GovernanceState, act: EventContext, body: e.ChangeReviewed) -> Transition:
    proposal = book.proposal(body.proposal)
    book.require(act.by, "review")
    require_reason(body.reason)
    if not proposal.flagged:
        raise Refused(f"{proposal.id} awaits no review")
    if book.aliases(act.by) & {proposal.author, *proposal.approvals}:
        raise Refused(f"{act.by} helped to break the glass; someone else must review it")
    if state_at(book, proposal, act.time) in (*OPEN, ProposalState.EXECUTING):
        raise Refused(f"{proposal.id} can still take effect; review it afterwards")
    yield
    proposal.review = SignedReason(act.by, act.time, body.reason)


def files_of(book: GovernanceState, stream: str) -> e.Files:
    if not (files := resources_of(book.tree).get(f"stream/{stream}")):
        raise Refused(f"{book.environment} runs no stream {stream}")
    return files
