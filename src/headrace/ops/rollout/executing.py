"""The executor. It reads what is due from the log each time, so beginning and resuming are the same."""

import time
from collections.abc import Callable

from headrace.client.audit_log import AuditLog
from headrace.client.catalog import Catalog
from headrace.clock import now_ms, show_time
from headrace.errors import Refused
from headrace.governance import events as e
from headrace.governance.book import Book, Rollout
from headrace.governance.policy import POLICY
from headrace.governance.quorum import state_at
from headrace.governance.signatures import Signer
from headrace.governance.states import State
from headrace.ops.change.deciding import decide, find
from headrace.ops.change.proposing import propose_rollback
from headrace.ops.rollout.change import Change
from headrace.ops.rollout.ending import APPLY, LOOK_SECONDS, wind_up
from headrace.ops.rollout.gauges import Gauge, ends_of
from headrace.ops.rollout.judging import StepWatch
from headrace.ops.rollout.lease import Lease, Waiting, leased
from headrace.ops.rollout.readiness import require_ready
from headrace.pipelines.gate.candidates import leads

Tell = Callable[[str], None]


def execute(log: AuditLog, name: str, signer: Signer, tell: Tell = lambda _: None) -> State:
    """Gives SUCCEEDED or FAILED, and may be repeated. Raises Waiting where a person must act first."""
    proposal = find(book := log.governed(), name)
    if proposal.state in (State.SUCCEEDED, State.FAILED):
        return proposal.state
    if state_at(book, proposal, now_ms()) == State.APPROVED:
        require_ready(Catalog(log.cluster), book, proposal)
    elif proposal.state == State.PENDING_APPROVAL and proposal.content.undoes:
        id = proposal.id
        raise Waiting(f"the rollback needs `headrace change approve {id}`, and then `change execute {id}`")
    elif (rollout := proposal.rollout) and rollout.verdict == "failed":
        _require_free(book, proposal.id, rollout, signer)
    with leased(log, proposal.id, signer) as lease:
        _Executor(lease, tell).run()
        return lease.proposal.state


def _require_free(book: Book, id: str, rollout: Rollout, signer: Signer) -> None:
    """Whoever has stopped a rollout must hear that it is stopped, and not only that the lease is taken."""
    held = rollout.lease
    if held.by != book.policy.owner(signer.key) and now_ms() < held.expires:
        raise Waiting(
            f"the rollout is stopped, and workers run the last verified version. {held.by} holds the lease "
            f"until {show_time(held.expires)}; if it has not ended by then, run "
            f"`headrace change execute {id} --key KEY`"
        )


def begin_rollback(log: AuditLog, name: str, signer: Signer, reason: str) -> str:
    """Gives the proposal to execute: one that withdraws the named one, or that one, stopped."""
    proposal = find(book := log.governed(), name)
    if (rollout := proposal.rollout) and rollout.outcome != "verified":
        stopped = rollout.outcome or rollout.verdict == "failed"
        return proposal.id if stopped else decide(log, name, signer, False, reason)
    if proposal.state == State.EXECUTING:
        raise Refused(
            f"{proposal.id} is verified; finish it with `headrace change execute`, then roll it back"
        )
    for one in book.proposals.values():
        if one.content.undoes == proposal.id and one.state in (State.EXECUTING, State.SUCCEEDED):
            return one.id
    return propose_rollback(log, name, signer, reason)


class _Executor:
    def __init__(self, lease: Lease, tell: Tell) -> None:
        self._lease, self._tell = lease, tell
        self._change = Change(lease.catalog, lease.book, lease.proposal)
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

    def _place(self) -> tuple[e.Stage | None, e.Verdict | None]:
        return self._lease.rollout.due, self._lease.rollout.verdict

    def _advance(self) -> None:
        match self._place():
            case _, "failed":
                failed = [one.reason for one in self._lease.rollout.judgements if one.verdict == "failed"]
                self._withdraw(failed[-1] if failed else "it was stopped")
            case None, _ if self._has_steps:
                self._begin_canary()
            case "canary", "passed":
                self._lease.say(e.Begun, step="all", marks=self._step().marks)
                self._tell("all: begun")
            case (None, _) | (_, "passed"):
                self._adopt()
            case _:
                self._judge()

    def _step(self) -> e.Begun:
        assert self._lease.rollout.step
        return self._lease.rollout.step

    def _begin_canary(self) -> None:
        """State that only the candidate keeps must see every record, so such a one is tried everywhere."""
        catalog, share = self._change.approved, self._lease.book.policy.rollout.canary_percent
        partitions, lags, ends = {}, {}, {}
        for name, versions in self._change.versions.items():
            gauge = Gauge.read(catalog, name)
            partitions[f"stream/{name}"] = gauge.busiest(100 if leads(*versions) else share)
            lags[name], ends[name] = (
                sum(gauge.lags),
                ends_of(catalog.cluster, catalog.get(name).topics.quarantine),
            )
        self._lease.say(
            e.Begun, step="canary", partitions=partitions, marks={"lag": lags, "quarantine": ends}
        )
        places = [f"partitions {', '.join(map(str, slots))} of {name}" for name, slots in partitions.items()]
        self._tell(f"canary: begun{' on ' if places else ''}{'; '.join(places)}")

    def _judge(self) -> None:
        lease, step, before = self._lease, self._step(), self._place()
        watch = StepWatch(lease, self._change, step)
        while not (found := watch.look()):
            time.sleep(LOOK_SECONDS)
            lease.keep()
            if self._place() != before:
                return
        lease.say(e.Judged, step=step.step, **found._asdict())
        self._tell(f"{step.step}: {found.verdict}{': ' if found.reason else ''}{found.reason}")
        if found.verdict == "inconclusive":
            id = lease.proposal_id
            raise Waiting(
                f"the step {step.step} is inconclusive ({found.reason}), and stays on trial. Once that "
                f"has changed, run `headrace change execute {id} --key KEY` again. Or first run "
                f"`headrace change decide {id} proceed --reason TEXT --key KEY`, as someone other than the "
                "author, or the same with `stop`"
            )

    def _adopt(self) -> None:
        """Topics and schemas cannot be taken back, so they come last of all."""
        if self._changes_jobs:
            self._lease.run(APPLY, self._change.apply)
        self._lease.say(e.Concluded, verified=True)
        self._tell("verified")

    def _withdraw(self, reason: str) -> None:
        self._lease.say(e.Concluded, verified=False, reason=reason)
        self._tell("withdrawn: workers go back to the last verified version")
