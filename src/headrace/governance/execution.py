"""Who may carry a proposal out, and what its conclusion does to the versions."""

from headrace.clock import show_time
from headrace.durations import milliseconds
from headrace.errors import ConfigError, Refused
from headrace.governance import events as e
from headrace.governance.book import Act, Book, Handling, Lease, Proposal, Rollout, Word
from headrace.governance.policy import POLICY
from headrace.governance.proposals import require_state
from headrace.governance.quorum import empty_seats, in_words, settle
from headrace.governance.resources import affected, changed, resources_of
from headrace.governance.signatures import public_key
from headrace.governance.states import OPEN, State


def lease(book: Book, act: Act, body: e.Leased) -> Handling:
    """Its holder may take it again at once, which fences the process that had it. Others wait."""
    proposal = book.proposal(body.proposal)
    book.require(act.by, "rollback" if proposal.content.undoes else "execute")
    if proposal.state in OPEN and (lacking := empty_seats(book, proposal, act.time)):
        raise Refused(f"{proposal.id} still needs approval: {in_words(lacking)}")
    require_state(book, proposal, act.time, State.APPROVED, State.EXECUTING)
    if (rollout := proposal.rollout) and rollout.lease.by != act.by and act.time < rollout.lease.expires:
        until = show_time(rollout.lease.expires)
        raise Refused(
            f"{rollout.lease.by} is executing {proposal.id}, under a lease that lasts until {until}"
        )
    for other in book.proposals.values():
        if other.state == State.EXECUTING and other is not proposal and _overlap(other, proposal):
            raise Refused(f"{other.id} is being executed on the same resource; finish that first")
    try:
        delegate = public_key(body.delegate) if body.delegate else None
    except ValueError:
        raise Refused("the lease's delegate is not a public key") from None
    yield
    taken = Lease(act.id, act.by, act.key, delegate, act.time + milliseconds(book.policy.rollout.lease))
    if rollout:
        rollout.lease = taken
        return
    settle(book, proposal, act.time)
    proposal.move(State.EXECUTING)
    proposal.vouched = not empty_seats(book, proposal, act.time, "high")
    proposal.rollout = Rollout(taken, act.time)


def _overlap(first: Proposal, second: Proposal) -> bool:
    """Whether they share a resource, or one changes a file that the other's resources read."""
    return bool(first.after.keys() & second.after.keys()) or any(
        one.content.changes.keys() & files.keys()
        for one, other in ((first, second), (second, first))
        for files in other.after.values()
    )


def executing(book: Book, id: str) -> tuple[Proposal, Rollout]:
    proposal = book.proposal(id)
    if proposal.state != State.EXECUTING or not proposal.rollout:
        raise Refused(f"{id} is not being executed")
    return proposal, proposal.rollout


def holder(book: Book, body: e.UnderLease, key: str) -> str:
    """The person behind a key that signs under a lease. A lease that has run out holds until it is taken."""
    held = executing(book, body.proposal)[1].lease
    if body.lease != held.id or key not in (held.key, held.delegate):
        raise Refused(f"the lease on {body.proposal} is not this executor's; {held.by} has taken it")
    if book.policy.owner(held.key) != held.by and book.verified[-1:] != [body.proposal]:
        raise Refused(f"{held.by} is no longer in the policy; someone else must resume {body.proposal}")
    return held.by


def require_rights(book: Book, proposal: Proposal, rollout: Rollout) -> None:
    """Approvals need only have been alive at the start, but their givers must still have their roles."""
    book.require(rollout.lease.by, "rollback" if proposal.content.undoes else "execute")
    if lacking := empty_seats(book, proposal, rollout.began):
        raise Refused(f"the policy has changed, and {proposal.id} now lacks approval: {in_words(lacking)}")


def on_trial(book: Book, proposal: Proposal) -> list[str]:
    """The streams that need evidence: those that it changes, and neither adds nor removes."""
    if proposal.content.undoes or proposal.content.break_glass:
        return []
    running = resources_of(book.tree_at(proposal.at))
    return [n for n, files in proposal.after.items() if n.startswith("stream/") and files and n in running]


def conclude(book: Book, act: Act, body: e.Concluded) -> Handling:
    proposal, rollout = executing(book, body.proposal)
    if rollout.outcome:
        raise Refused(f"{proposal.id} has been concluded already")
    if body.verified:
        require_rights(book, proposal, rollout)
        step = rollout.step and rollout.step.step
        if (step or rollout.verdict or on_trial(book, proposal)) and (step, rollout.verdict) != (
            "all",
            "passed",
        ):
            raise Refused(f"{proposal.id} has not passed on all partitions")
        if unsettled := [name for name, run in rollout.targets.items() if run.status != "done"]:
            raise Refused(f"the target {unsettled[0]} is not done")
        if _has_moved(book, proposal):
            raise Refused(f"the base of {proposal.id} has moved")
    yield
    rollout.outcome, rollout.concluded, rollout.acks = (
        "verified" if body.verified else "withdrawn",
        act.time,
        {},
    )
    if body.verified:
        _adopt(book, act, proposal)
    else:
        proposal.closing = proposal.closing or Word(act.by, act.time, body.reason)


def _adopt(book: Book, act: Act, proposal: Proposal) -> None:
    book.tree = changed(book.tree, proposal.content.changes)
    book.verified.append(proposal.id)
    for resource in proposal.after:
        book.history.setdefault(resource, []).append(proposal.id)
    if POLICY in proposal.after:
        book.note_people()
    for other in book.proposals.values():
        settle(book, other, act.time)
        if other.state in OPEN and _has_moved(book, other):
            other.closing = Word(act.by, act.time, f"{proposal.id} moved its base; propose it again")
            other.move(State.DRAFT)


def _has_moved(book: Book, proposal: Proposal) -> bool:
    """Also when a file that it shares has changed, or has gained a reader."""
    if any(book.version(name) != version for name, version in proposal.content.base.items()):
        return True
    try:
        return affected(book.tree, proposal.content.changes) != proposal.after
    except ConfigError:
        return True


def finish(book: Book, act: Act, body: e.Finished) -> Handling:
    proposal, rollout = executing(book, body.proposal)
    if not rollout.outcome:
        raise Refused(f"{proposal.id} has not been concluded")
    if unsettled := [name for name, run in rollout.targets.items() if run.status in ("begun", "unknown")]:
        raise Refused(f"the target {unsettled[0]} has no result")
    withdrawn = proposal.after if proposal.content.undoes and rollout.outcome == "verified" else ()
    if unlisted := [name for name in withdrawn if name.startswith("stream/") and name not in body.accepted]:
        raise Refused(
            f"a rollback must list the offsets that the withdrawn version of {unlisted[0]} accepted"
        )
    yield
    rollout.accepted = body.accepted
    proposal.move(State.SUCCEEDED if rollout.outcome == "verified" else State.FAILED)
