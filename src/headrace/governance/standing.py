"""The worker's question: what is to be run now?"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from headrace.governance.book import Book, Override, Proposal, Word
from headrace.governance.events import Files, Risk, Stage, Step
from headrace.governance.exceptions import live_overrides
from headrace.governance.resources import changed, resources_of
from headrace.governance.states import State

#: Works out each changed resource's risk from the trees before and after, as of the time of proposing.
#: It should remember its answers.
Assess = Callable[[Files, Files, int], Mapping[str, Risk]]


@dataclass(frozen=True)
class Trial:
    proposal: str
    step: Step
    #: None for all.
    partitions: tuple[int, ...] | None
    #: The resource's own files, and the whole tree that they are loaded in.
    files: Files
    tree: Files


@dataclass(frozen=True)
class Standing:
    version: int
    #: The verified version. Empty if the resource is yet to come, was removed, or is in doubt.
    files: Files
    trial: Trial | None
    overrides: tuple[Override, ...]
    pause: Word | None
    #: Proposals that passed as a low risk, which this release finds high. They wait for approval.
    doubts: tuple[str, ...]
    #: The proposal that is being executed on it, whether or not it is on trial.
    executing: str | None
    #: How far that has come.
    due: Stage | None
    #: `files`, or else the last version before any that is in doubt.
    sound: Files


def standings(book: Book, now: int, assess: Assess) -> dict[str, Standing]:
    """For every resource that is running, being added, or in doubt. `now` is the caller's own clock."""
    running = resources_of(book.tree)
    active = {
        name: one for one in book.proposals.values() if one.state == State.EXECUTING for name in one.after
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
        found[name] = Standing(book.version(name), files, trial, overrides, pause, doubts, id, due, sound)
    return found


def doubts_about(book: Book, resource: str, assess: Assess) -> Iterator[str]:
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


def is_understated(book: Book, proposal: Proposal, assess: Assess) -> bool:
    claims = [name for name, risk in proposal.content.risks.items() if risk == "low"]
    if proposal.vouched or not claims:
        return False
    before = book.tree_at(proposal.at)
    risks = assess(before, changed(before, proposal.content.changes), proposal.time)
    return any(risks.get(name) != "low" for name in claims)


def _trial(book: Book, proposal: Proposal, resource: str) -> Trial | None:
    rollout = proposal.rollout
    if not rollout or not rollout.step or rollout.outcome or rollout.verdict == "failed":
        return None
    step = rollout.step
    partitions = step.partitions.get(resource, ()) if step.step == "canary" else None
    tree = changed(book.tree, proposal.content.changes)
    return Trial(proposal.id, step.step, partitions, proposal.after[resource], tree)
