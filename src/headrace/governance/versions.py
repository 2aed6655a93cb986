"""The worker's question: what is to be run now?

Changes that passed as a low risk and are a high one, on which a later proposal may rest.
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

#: Works out each changed resource's risk from the trees before and after, as of the time of proposing.
#: It should remember its answers.
RiskAssessor = Callable[[Files, Files, int], Mapping[str, Risk]]


@dataclass(frozen=True)
class CanarySpec:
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
    trial: CanarySpec | None
    overrides: tuple[RuleOverride, ...]
    pause: SignedReason | None
    #: Proposals that passed as a low risk, which this release finds high. They wait for approval.
    doubts: tuple[str, ...]
    #: The proposal that is being executed on it, whether or not it is on trial.
    executing: str | None
    #: How far that has come.
    due: Stage | None
    #: `files`, or else the last version before any that is in doubt.
    sound: Files


def resource_versions(book: GovernanceState, now: int, assess: RiskAssessor) -> dict[str, ResourceVersion]:
    """For every resource that is running, being added, or in doubt. `now` is the caller's own clock."""
    running = resources_of(book.tree)
    active = {
        name: one
        for one in book.proposals.values()
        if one.state == ProposalState.EXECUTING
        for name in one.after
    }
    found = {}
    for name in sorted({*book.history, *active}):
        stream, proposal = (
            name.removeprefix("stream/") if name.startswith("stream/") else "",
            active.get(name),
        )
        doubts = tuple(doubts_about(book, name, assess))
        if not (doubts or proposal or name in running):
            continue
        trial = _trial(book, proposal, name) if proposal and (proposal.vouched or not doubts) else None
        files = sound = running.get(name, {})
        if doubts:
            files, sound = {}, resources_of(book.tree_at(book.verified.index(doubts[-1]))).get(name, {})
        if trial and proposal and is_understated(book, proposal, assess):
            trial, doubts = None, (proposal.id,)
        overrides, pause = tuple(live_overrides(book, stream, now, sound)), book.pauses.get(stream)
        id, due = (proposal.id, proposal.rollout.due) if proposal and proposal.rollout else (None, None)
        found[name] = ResourceVersion(
            book.version(name), files, trial, overrides, pause, doubts, id, due, sound
        )
    return found


def doubts_about(book: GovernanceState, resource: str, assess: RiskAssessor) -> Iterator[str]:
    """Goes back to the last version that had full approval, so that a true low risk hides no false one."""
    undone = set()
    for id in reversed(book.history.get(resource, ())):
        if not id or id in undone:
            continue
        proposal = book.proposals[id]
        if proposal.content.undoes:
            undone.add(proposal.content.undoes)
        elif proposal.vouched:
            return
        elif is_understated(book, proposal, assess):
            yield id


def is_understated(book: GovernanceState, proposal: Proposal, assess: RiskAssessor) -> bool:
    claims = [name for name, risk in proposal.content.risks.items() if risk == "low"]
    if proposal.vouched or not claims:
        return False
    before = book.tree_at(proposal.at)
    risks = assess(before, with_changes(before, proposal.content.changes), proposal.time)
    return any(risks.get(name) != "low" for name in claims)


def _trial(book: GovernanceState, proposal: Proposal, resource: str) -> CanarySpec | None:
    rollout = proposal.rollout
    if not rollout or not rollout.step or rollout.outcome or rollout.verdict == "failed":
        return None
    step = rollout.step
    partitions = step.partitions.get(resource, ()) if step.step == "canary" else None
    tree = with_changes(book.tree, proposal.content.changes)
    return CanarySpec(proposal.id, step.step, partitions, proposal.after[resource], tree)


def doubts_of(book: GovernanceState, resources: Iterable[str]) -> list[str]:
    """Oldest first."""
    found = {id for name in resources for id in doubts_about(book, name, _assess)}
    return [id for id in book.verified if id in found]


def carried_by(book: GovernanceState, proposal: Proposal) -> list[str]:
    """Those that would begin to run along with it, once it has full approval."""
    is_open = proposal.state in OPEN and not proposal.content.undoes
    return doubts_of(book, proposal.after) if is_open else []


def _assess(before: Files, after: Files, time: int) -> Mapping[str, Risk]:
    from headrace.ops.risk import assess_risk

    return assess_risk(before, after, time)


CANDIDATE, RUNNING = "candidate", "running"
#: The ledger's dimension for trials. A label is a `stage_of`.
CANARY_DIMENSION = "trial"


def canary_label(proposal: str, step: str) -> str:
    return f"{proposal}/{step}"


#: In place of the step, in the ledger: the worker cannot run the candidate.
BROKEN = "broken"
