"""What is looked at before a rollout begins. A refusal here leaves the proposal approved.

What follows a conclusion, either way.

The executor. It reads what is due from the log each time, so beginning and resuming are the same.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from headrace.catalog.catalog import Catalog
from headrace.core.clock import now_ms, show_time
from headrace.core.errors import Refused, Unreachable
from headrace.governance import events as e
from headrace.governance.actions import decide, find_proposal
from headrace.governance.audit_log import AuditLog
from headrace.governance.canary import StepEvaluator
from headrace.governance.lease import ExecutorLease, RolloutWaiting, leased
from headrace.governance.policy import POLICY
from headrace.governance.proposals import propose_rollback, require_sound
from headrace.governance.quorum import missing_approvals, state_at
from headrace.governance.signatures import Signer
from headrace.governance.state import GovernanceState, Proposal, ProposalState, RolloutState
from headrace.governance.versions import canary_label, doubts_about, is_understated
from headrace.ops.risk import assess_risk
from headrace.ops.rollout import ProposalRollout, StreamProgress, ends_of, replay_losses
from headrace.pipelines.gate.canary import adds_state

#: For a worker that has only just been started.
_JOIN_SECONDS = 20.0


def require_ready(catalog: Catalog, book: GovernanceState, proposal: Proposal) -> None:
    change = ProposalRollout(catalog, book, proposal)
    if not proposal.content.undoes:
        _require_no_doubt(book, proposal)
        require_sound(change.after)
    change.rehearse()
    deadline = time.monotonic() + min(_JOIN_SECONDS, book.policy.rollout.stall.total_seconds())
    for name in change.tried:
        while not catalog.cluster.members(change.approved.get(name).group):
            if time.monotonic() > deadline:
                raise Refused(f"no worker runs {name}, so nothing could try the change; start `headrace run`")
            time.sleep(0.3)


def _require_no_doubt(book: GovernanceState, proposal: Proposal) -> None:
    """Workers would not run it, unless it has all the approval that a high risk needs."""
    if not missing_approvals(book, proposal, now_ms(), "high"):
        return
    doubts = [id for name in proposal.after for id in doubts_about(book, name, assess_risk)]
    if doubts := doubts + [proposal.id] * is_understated(book, proposal, assess_risk):
        raise Refused(
            f"{doubts[0]} passed as a low risk, and is a high one; "
            f"it needs `headrace change approve {doubts[0]}` first"
        )


APPLY = "apply"
LOOK_SECONDS = 0.3
#: Longer than it takes a group to give a dead worker up.
_SWITCH_SECONDS = 60.0


def wind_up(lease: ExecutorLease, change: ProposalRollout, tell: Callable[[str], None]) -> None:
    verified = lease.rollout.outcome == "verified"
    if not verified and APPLY in lease.rollout.targets:
        _restore(lease, change)
    for name in change.running if verified or lease.rollout.step else ():
        _await_switch(lease, change, name)
        if verified and change.adds_major(name):
            lease.run(f"serve/{name}", partial(change.begin_serving, name))
    for name in change.tried if lease.rollout.step else ():
        lease.run(target := f"replay/{name}", partial(replay_losses, lease, change, name))
        done = lease.rollout.targets[target].details
        if done["selected"]:
            result = done["waiting"] or f"{done['recovered']:,} were accepted"
            tell(f"{name}: replayed {done['selected']:,} records that the losing version held up; {result}")
    with suppress(Unreachable):  # These decide nothing, so they must not hold up a rollback.
        lease.confirm_acks()
    undone = change.streams if verified and lease.proposal.content.undoes else ()
    lease.say(
        e.RolloutFinished, accepted={f"stream/{name}": tuple(_accepted(lease, name)) for name in undone}
    )


def _restore(lease: ExecutorLease, change: ProposalRollout) -> None:
    """Workers go by the approved files, so a failure here stops nothing. The audit shows it."""
    if lease.rollout.targets[APPLY].status == "begun":
        lease.say(e.TargetRun, target=APPLY, status="failed")
    with suppress(Refused):
        lease.run("restore", change.restore)


def _await_switch(lease: ExecutorLease, change: ProposalRollout, name: str) -> None:
    """A worker that has left the group can commit nothing more, and reads the audit before it returns."""
    id, catalog = lease.proposal_id, change.approved
    deadline = time.monotonic() + max(_SWITCH_SECONDS, lease.book.policy.rollout.stall.total_seconds())
    while behind := StreamProgress.read(catalog, name).behind(canary_label(id, "concluded")):
        if not catalog.cluster.members(catalog.get(name).group):
            return
        if time.monotonic() > deadline:
            raise RolloutWaiting(
                f"the change is {lease.rollout.outcome}, and the worker of partition {behind[0]} of {name} "
                f"has not followed. Restart or stop it, then run `headrace change execute {id} --key KEY`"
            )
        time.sleep(LOOK_SECONDS)
        lease.keep()


def _accepted(lease: ExecutorLease, name: str) -> Iterator[e.AcceptedRange]:
    """From just before the withdrawn version ran alone, until every worker had left it."""
    rollout = lease.book.proposals[lease.proposal.content.undoes or ""].rollout
    applied = rollout.targets.get(APPLY) if rollout else None
    for topic, starts in (applied.details.get("ends", {}).get(name, {}) if applied else {}).items():
        for partition, stop in enumerate(ends_of(lease.log.cluster, topic)):
            if stop > (start := starts[partition] if partition < len(starts) else 0):
                yield e.AcceptedRange(topic, partition, start, stop)


Tell = Callable[[str], None]


def execute(log: AuditLog, name: str, signer: Signer, tell: Tell = lambda _: None) -> ProposalState:
    """Gives SUCCEEDED or FAILED, and may be repeated. Raises Waiting where a person must act first."""
    proposal = find_proposal(book := log.governed(), name)
    if proposal.state in (ProposalState.SUCCEEDED, ProposalState.FAILED):
        return proposal.state
    if state_at(book, proposal, now_ms()) == ProposalState.APPROVED:
        require_ready(Catalog(log.cluster), book, proposal)
    elif proposal.state == ProposalState.PENDING_APPROVAL and proposal.content.undoes:
        id = proposal.id
        raise RolloutWaiting(
            f"the rollback needs `headrace change approve {id}`, and then `change execute {id}`"
        )
    elif (rollout := proposal.rollout) and rollout.verdict == "failed":
        _require_free(book, proposal.id, rollout, signer)
    with leased(log, proposal.id, signer) as lease:
        _RolloutExecutor(lease, tell).run()
        return lease.proposal.state


def _require_free(book: GovernanceState, id: str, rollout: RolloutState, signer: Signer) -> None:
    """Whoever has stopped a rollout must hear that it is stopped, and not only that the lease is taken."""
    held = rollout.lease
    if held.by != book.policy.owner(signer.key) and now_ms() < held.expires:
        raise RolloutWaiting(
            f"the rollout is stopped, and workers run the last verified version. {held.by} holds the lease "
            f"until {show_time(held.expires)}; if it has not ended by then, run "
            f"`headrace change execute {id} --key KEY`"
        )


def begin_rollback(log: AuditLog, name: str, signer: Signer, reason: str) -> str:
    """Gives the proposal to execute: one that withdraws the named one, or that one, stopped."""
    proposal = find_proposal(book := log.governed(), name)
    if (rollout := proposal.rollout) and rollout.outcome != "verified":
        stopped = rollout.outcome or rollout.verdict == "failed"
        return proposal.id if stopped else decide(log, name, signer, False, reason)
    if proposal.state == ProposalState.EXECUTING:
        raise Refused(
            f"{proposal.id} is verified; finish it with `headrace change execute`, then roll it back"
        )
    for one in book.proposals.values():
        if one.content.undoes == proposal.id and one.state in (
            ProposalState.EXECUTING,
            ProposalState.SUCCEEDED,
        ):
            return one.id
    return propose_rollback(log, name, signer, reason)


class _RolloutExecutor:
    def __init__(self, lease: ExecutorLease, tell: Tell) -> None:
        self._lease, self._tell = lease, tell
        self._change = ProposalRollout(lease.catalog, lease.book, lease.proposal)
        content, self._changes_jobs = lease.proposal.content, bool(lease.proposal.after.keys() - {POLICY})
        self._has_steps = self._changes_jobs and not (content.undoes or content.break_glass)

    def run(self) -> None:
        lease = self._lease
        while not lease.rollout.outcome:
            before = self._place()
            try:
                self._advance()
            except Refused as error:
                lease.keep()
                if self._place() == before:  # Else a person's decision came between.
                    self._withdraw(str(error))
        wind_up(lease, self._change, self._tell)

    def _place(self) -> tuple[e.Stage | None, e.StepVerdict | None]:
        return self._lease.rollout.due, self._lease.rollout.verdict

    def _advance(self) -> None:
        match self._place():
            case _, "failed":
                failed = [one.reason for one in self._lease.rollout.judgements if one.verdict == "failed"]
                self._withdraw(failed[-1] if failed else "it was stopped")
            case None, _ if self._has_steps:
                self._begin_canary()
            case "canary", "passed":
                self._lease.say(e.StepBegun, step="all", marks=self._step().marks)
                self._tell("all: begun")
            case (None, _) | (_, "passed"):
                self._adopt()
            case _:
                self._judge()

    def _step(self) -> e.StepBegun:
        assert self._lease.rollout.step
        return self._lease.rollout.step

    def _begin_canary(self) -> None:
        """State that only the candidate keeps must see every record, so such a one is tried everywhere."""
        catalog, share = self._change.approved, self._lease.book.policy.rollout.canary_percent
        partitions, lags, ends = {}, {}, {}
        for name, versions in self._change.versions.items():
            gauge = StreamProgress.read(catalog, name)
            partitions[f"stream/{name}"] = gauge.busiest(100 if adds_state(*versions) else share)
            lags[name], ends[name] = (
                sum(gauge.lags),
                ends_of(catalog.cluster, catalog.get(name).topics.quarantine),
            )
        self._lease.say(
            e.StepBegun, step="canary", partitions=partitions, marks={"lag": lags, "quarantine": ends}
        )
        places = [f"partitions {', '.join(map(str, slots))} of {name}" for name, slots in partitions.items()]
        self._tell(f"canary: begun{' on ' if places else ''}{'; '.join(places)}")

    def _judge(self) -> None:
        lease, step, before = self._lease, self._step(), self._place()
        watch = StepEvaluator(lease, self._change, step)
        while not (found := watch.look()):
            time.sleep(LOOK_SECONDS)
            lease.keep()
            if self._place() != before:
                return
        lease.say(e.StepEvaluated, step=step.step, **found._asdict())
        self._tell(f"{step.step}: {found.verdict}{': ' if found.reason else ''}{found.reason}")
        if found.verdict == "inconclusive":
            id = lease.proposal_id
            raise RolloutWaiting(
                f"the step {step.step} is inconclusive ({found.reason}), and stays on trial. Once that "
                f"has changed, run `headrace change execute {id} --key KEY` again. Or first run "
                f"`headrace change decide {id} proceed --reason TEXT --key KEY`, as someone other than the "
                "author, or the same with `stop`"
            )

    def _adopt(self) -> None:
        """Topics and schemas cannot be taken back, so they come last of all."""
        if self._changes_jobs:
            self._lease.run(APPLY, self._change.apply)
        self._lease.say(e.RolloutConcluded, verified=True)
        self._tell("verified")

    def _withdraw(self, reason: str) -> None:
        self._lease.say(e.RolloutConcluded, verified=False, reason=reason)
        self._tell("withdrawn: workers go back to the last verified version")
