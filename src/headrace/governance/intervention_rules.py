"""The fold's rules for pauses, seeks, overrides and break-glass reviews. Each is a `Transition`."""

from collections.abc import Iterator
from datetime import timedelta

from headrace.config.units import milliseconds
from headrace.core.errors import Refused
from headrace.governance import events as e
from headrace.governance.proposal_rules import SKEW_MS
from headrace.governance.quorum import state_at
from headrace.governance.resources import override_allowances, resources_of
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
    if (longest := _longest_allowed(state, ctx.by, body, stream_files(state, body.stream))) is None:
        raise Refused(
            f"the running contract of {body.stream} does not let {ctx.by} override {body.rule} "
            f"{f'on {body.field}' if body.field else 'with no --field'}; see its custom property `overrides`"
        )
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


def live_overrides(state: GovernanceState, stream: str, now: int, files: e.Files) -> Iterator[RuleOverride]:
    """`files` are what the stream runs. An override ends early if its author loses the right to it."""
    for one in state.overrides.values():
        if one.terms.stream == stream and now < one.terms.expires:
            longest = _longest_allowed(state, one.by, one.terms, files)
            if longest is not None and now < one.time + milliseconds(longest):
                yield one


def _longest_allowed(
    state: GovernanceState, by: str, terms: e.RuleOverridden, files: e.Files
) -> timedelta | None:
    """None if the contract does not let that person override the rule."""
    roles, on_rule = state.policy.roles(by), (a for a in override_allowances(files) if a.rule == terms.rule)
    allowed = (one for one in on_rule if one.field in (None, terms.field) and roles & {*one.by})
    return max((one.longest for one in allowed), default=None)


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
