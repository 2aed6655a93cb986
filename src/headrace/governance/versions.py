"""Which version of each resource workers must run now, according to a `GovernanceState`.

An author's declared risk is not trusted. A change that was approved as a low risk, and that this release
assesses as high, is *in doubt*: workers do not run it until it has the approvals of a high risk.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from headrace.governance.events import Files, Risk, Stage, Step
from headrace.governance.intervention_rules import live_overrides
from headrace.governance.resources import resources_of, with_changes
from headrace.governance.state import (
    OPEN,
    GovernanceState,
    Proposal,
    ProposalState,
    RuleOverride,
    SignedReason,
)

#: Gives each changed resource's risk from the trees before and after, and the time of proposing.
#: It is called often, so it should cache.
RiskAssessor = Callable[[Files, Files, int], Mapping[str, Risk]]

#: The two versions of a stream in a canary, as the header `headrace.refused-by` names them.
CANDIDATE, RUNNING = "candidate", "running"
#: The ledger's dimension that counts a canary's records, by `canary_label`.
CANARY_DIMENSION = "trial"
#: The step in the label of a worker that cannot run the candidate.
BROKEN = "broken"


def canary_label(proposal: str, step: str) -> str:
    """How the ledger names a stage of a rollout."""
    return f"{proposal}/{step}"


@dataclass(frozen=True)
class CanarySpec:
    """A candidate that workers must run beside the verified version."""

    proposal: str
    step: Step
    #: None for all.
    partitions: tuple[int, ...] | None
    #: The resource's own files, and the whole tree that they are loaded in.
    files: Files
    tree: Files


@dataclass(frozen=True)
class ResourceVersion:
    version: int
    #: The verified version. Empty if the resource is yet to come, was removed, or is in doubt.
    files: Files
    #: `files`, or else the last version before any that is in doubt.
    trusted: Files
    #: The ids of its proposals that are in doubt.
    doubts: tuple[str, ...]
    canary: CanarySpec | None
    overrides: tuple[RuleOverride, ...]
    pause: SignedReason | None
    #: The proposal that is being rolled out on it, with or without a canary, and that rollout's stage.
    executing: str | None
    due: Stage | None


def resource_versions(state: GovernanceState, now: int, assess: RiskAssessor) -> dict[str, ResourceVersion]:
    """For every resource that is running, being added, or in doubt. `now` is the caller's own clock."""
    running = resources_of(state.tree)
    executing = (one for one in state.proposals.values() if one.state == ProposalState.EXECUTING)
    active = {name: one for one in executing for name in one.after}
    found = {}
    for name in sorted({*state.history, *active}):
        proposal, doubts = active.get(name), tuple(doubts_about(state, name, assess))
        if not (doubts or proposal or name in running):
            continue
        canary = _canary(state, proposal, name) if proposal and (proposal.vouched or not doubts) else None
        files = trusted = running.get(name, {})
        if doubts:
            files, trusted = {}, resources_of(state.tree_before(doubts[-1])).get(name, {})
        if canary and proposal and is_understated(state, proposal, assess):
            canary, doubts = None, (proposal.id,)
        stream = name.removeprefix("stream/") if name.startswith("stream/") else ""
        overrides, pause = tuple(live_overrides(state, stream, now, trusted)), state.pauses.get(stream)
        id, due = (proposal.id, proposal.rollout.due) if proposal and proposal.rollout else (None, None)
        version = state.version(name)
        found[name] = ResourceVersion(version, files, trusted, doubts, canary, overrides, pause, id, due)
    return found


def _canary(state: GovernanceState, proposal: Proposal, resource: str) -> CanarySpec | None:
    rollout = proposal.rollout
    if not rollout or not (step := rollout.step) or rollout.outcome or rollout.verdict == "failed":
        return None
    partitions = step.partitions.get(resource, ()) if step.step == "canary" else None
    tree = with_changes(state.tree, proposal.content.changes)
    return CanarySpec(proposal.id, step.step, partitions, proposal.after[resource], tree)


def is_understated(state: GovernanceState, proposal: Proposal, assess: RiskAssessor) -> bool:
    """Whether it declares a low risk that is not, and lacks the approvals of a high one."""
    claims = [name for name, risk in proposal.content.risks.items() if risk == "low"]
    if proposal.vouched or not claims:
        return False
    before = state.tree_at(proposal.at)
    risks = assess(before, with_changes(before, proposal.content.changes), proposal.time)
    return any(risks.get(name) != "low" for name in claims)


def doubts_about(state: GovernanceState, resource: str, assess: RiskAssessor) -> Iterator[str]:
    """Newest first, back to the last fully approved version, so that a true low risk hides no false one."""
    undone = set()
    for id in reversed(state.history.get(resource, ())):
        if not id or id in undone:
            continue
        proposal = state.proposals[id]
        if proposal.content.undoes:
            undone.add(proposal.content.undoes)
        elif proposal.vouched:
            return
        elif is_understated(state, proposal, assess):
            yield id


def doubts_of(state: GovernanceState, resources: Iterable[str], assess: RiskAssessor) -> list[str]:
    """The proposals in doubt for any of these resources, oldest first."""
    found = {id for name in resources for id in doubts_about(state, name, assess)}
    return [id for id in state.verified if id in found]


def carried_by(state: GovernanceState, proposal: Proposal, assess: RiskAssessor) -> list[str]:
    """The proposals in doubt that would begin to run with this one, once it has full approval."""
    is_open = proposal.state in OPEN and not proposal.content.undoes
    return doubts_of(state, proposal.after, assess) if is_open else []
