"""The fold's rules for pauses, seeks, overrides and break-glass reviews. Each is a `Transition`."""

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
    Transition,
    require_reason,
)


def pause(state: GovernanceState, ctx: EventContext, body: e.StreamPaused) -> Transition:
    state.require(ctx.by, "pause")
    require_reason(body.reason)
    stream_files(state, body.stream)
    yield
    state.pauses.setdefault(body.stream, ctx.because(body.reason))


def resume(state: GovernanceState, ctx: EventContext, body: e.StreamResumed) -> Transition:
    state.require(ctx.by, "resume")
    require_reason(body.reason)
    yield
    state.pauses.pop(body.stream, None)


def steer(state: GovernanceState, ctx: EventContext, body: e.PositionSteered) -> Transition:
    state.require(ctx.by, "steer")
    yield


def override(state: GovernanceState, ctx: EventContext, body: e.RuleOverridden) -> Transition:
    require_reason(body.reason)
    if not body.evidence.strip():
        raise Refused("an override needs --evidence, such as a link to the incident")
    if not (allowed := _allowances(state, ctx.by, body, stream_files(state, body.stream))):
        raise Refused(
            f"the running contract of {body.stream} does not let {ctx.by} override {body.rule} "
            f"{f'on {body.field}' if body.field else 'with no --field'}; see its custom property `overrides`"
        )
    longest = max(one.longest for one in allowed)
    if not ctx.time < body.expires <= ctx.time + milliseconds(longest) + SKEW_MS:
        raise Refused(f"{body.rule} may be overridden for at most {longest}")
    yield
    state.overrides = {id: one for id, one in state.overrides.items() if one.terms.expires > ctx.time}
    state.overrides[ctx.id] = RuleOverride(ctx.id, ctx.by, ctx.time, body)


def lift(state: GovernanceState, ctx: EventContext, body: e.OverrideLifted) -> Transition:
    """Anyone in the policy may put a rule back in force."""
    if body.override not in state.overrides or state.overrides[body.override].terms.stream != body.stream:
        raise Refused(f"{body.stream} has no override {body.override}")
    yield
    del state.overrides[body.override]


def live_overrides(state: GovernanceState, stream: str, now: int, files: e.Files) -> list[RuleOverride]:
    """`files` are what the stream runs. An override ends early if its author loses the right to it."""
    return [
        one
        for one in state.overrides.values()
        if one.terms.stream == stream
        and now < one.terms.expires
        and any(
            now < one.time + milliseconds(a.longest) for a in _allowances(state, one.by, one.terms, files)
        )
    ]


def _allowances(
    state: GovernanceState, name: str, terms: e.RuleOverridden, files: e.Files
) -> list[OverrideAllowance]:
    return [
        one
        for path, text in contract_of(files)
        for one in allowances(parse_document(text, path))
        if one.rule == terms.rule
        and one.field in (None, terms.field)
        and state.policy.roles(name) & {*one.by}
    ]


def review(state: GovernanceState, ctx: EventContext, body: e.ChangeReviewed) -> Transition:
    proposal = state.proposal(body.proposal)
    state.require(ctx.by, "review")
    require_reason(body.reason)
    if not proposal.flagged:
        raise Refused(f"{proposal.id} awaits no review")
    if state.aliases(ctx.by) & {proposal.author, *proposal.approvals}:
        raise Refused(f"{ctx.by} helped to break the glass; someone else must review it")
    if state_at(state, proposal, ctx.time) in (*OPEN, ProposalState.EXECUTING):
        raise Refused(f"{proposal.id} can still take effect; review it afterwards")
    yield
    proposal.review = ctx.because(body.reason)


def stream_files(state: GovernanceState, stream: str) -> e.Files:
    if not (files := resources_of(state.tree).get(f"stream/{stream}")):
        raise Refused(f"{state.environment} runs no stream {stream}")
    return files
