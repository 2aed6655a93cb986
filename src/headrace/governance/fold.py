"""Reading the log into a book. The same records and pin give every reader the same book."""

from collections.abc import Callable
from typing import Any, NamedTuple

from headrace.config.units import milliseconds
from headrace.core.errors import HeadraceError, InvalidFiles, Refused
from headrace.governance import events as e
from headrace.governance import intervention_rules, proposal_rules, rollout_rules
from headrace.governance.chain import AuditRecord, AuditRequest, Statement, unlink
from headrace.governance.policy import POLICY_FILE, parse_policy
from headrace.governance.resources import InvalidTree, resources_of
from headrace.governance.signatures import verifies
from headrace.governance.state import EventContext, GovernanceState, Transition


class FoldResult(NamedTuple):
    """What became of one record."""

    record: AuditRecord
    request: AuditRequest | None = None
    statement: Statement | None = None
    #: The person whose signature was verified.
    by: str = ""
    #: Why it was passed over.
    fault: str | None = None
    repeat: bool = False


def fold(book: GovernanceState, record: AuditRecord, pin: str | None = None) -> FoldResult:
    """A record joins the chain if it names the head; it takes effect only if the rules allow it.

    So the chain reads the same whatever the rules. Raises only if a signature cannot be checked, and
    then leaves the book as it was.
    """
    request = statement = None
    try:
        request = unlink(record, book.head)
        statement = request.read()
        if book.requests.get(statement.id) == request.digest:
            reading = FoldResult(record, request, statement, repeat=True)
        else:
            if not record.broker_time and not isinstance(statement.body, e.UNSIGNED):
                raise Refused(
                    "its time is the writer's; the topic needs message.timestamp.type=LogAppendTime"
                )
            act, effect = _admit_or_refuse(book, request, record.time, pin)
            _carry_out(book, act, statement, effect)
            reading = FoldResult(record, request, statement, act.by)
    except Refused as error:
        reading = FoldResult(record, request, statement, fault=str(error))
    if request:
        book.hashes.append(record.hash)
    return reading


def _admit_or_refuse(
    book: GovernanceState, request: AuditRequest, time: int, pin: str | None
) -> tuple[EventContext, Transition]:
    """Content that trips a parser would otherwise stop every reader at this record for ever."""
    try:
        return admit(book, request, time, pin)
    except (InvalidFiles, InvalidTree) as error:
        raise Refused(str(error)) from None
    except (HeadraceError, OSError, MemoryError):
        raise
    except Exception as error:
        raise Refused(f"its content cannot be read: {type(error).__name__}") from None


def admit(
    book: GovernanceState, request: AuditRequest, time: int, pin: str | None = None
) -> tuple[EventContext, Transition]:
    """Raises unless the request would take effect at that time. Changes nothing."""
    statement = request.read()
    if not e.is_id(statement.id):
        raise Refused("its id is not a UUIDv7")
    if statement.id in book.requests:
        raise Refused(f"the id {statement.id} belongs to another request")
    signed = not isinstance(statement.body, e.UNSIGNED)
    by = _signer(book, request, statement, time, pin) if signed else ""
    act = EventContext(statement.id, request.digest, by, request.key, time)
    body = statement.body
    effect = (
        _init(book, act, statement, body)
        if isinstance(body, e.GovernanceInitialised)
        else _RULES[type(body)](book, act, body)
    )
    next(effect)
    return act, effect


def _carry_out(book: GovernanceState, act: EventContext, statement: Statement, effect: Transition) -> None:
    next(effect, None)
    book.requests[act.id] = act.digest
    body = statement.body
    if isinstance(body, e.LeaseEvent) and (rollout := book.proposals[body.proposal].rollout):
        released = isinstance(body, e.LeaseRenewed) and body.release
        rollout.lease.expires = act.time + (0 if released else milliseconds(book.policy.rollout.lease))


def _signer(
    book: GovernanceState, request: AuditRequest, statement: Statement, time: int, pin: str | None
) -> str:
    body = statement.body
    if isinstance(body, e.GovernanceInitialised):
        if book.governed or pin not in (None, request.digest):
            raise Refused("the environment has another first policy")
        by = parse_policy(body.files.get(POLICY_FILE, ""), statement.environment).owner(request.key)
    elif not book.governed or (statement.pin, statement.environment) != (book.pin, book.environment):
        raise Refused("it was signed for another environment")
    elif isinstance(body, e.LeaseEvent):
        by = rollout_rules.lease_holder(book, body, request.key)
    else:
        by = book.policy.owner(request.key)
    if by is None:
        raise Refused("the key belongs to no one in the policy")
    if not verifies(request.key, request.signature, request.statement):
        raise Refused(f"the signature is not {by}'s")
    if not book.extends(statement.seen):
        raise Refused("it was signed on another history than this log's")
    if time > statement.deadline:
        raise Refused("it reached the log too long after it was signed; check this machine's clock")
    if (
        isinstance(body, e.ChangeProposed | e.ChangeApproved | e.ChangeRejected)
        and statement.policy != book.version()
    ):
        raise Refused("the policy has changed since it was signed; do it again")
    return by


def _init(
    book: GovernanceState, act: EventContext, statement: Statement, body: e.GovernanceInitialised
) -> Transition:
    resources = resources_of(body.files)
    yield
    book.pin, book.environment, book.first, book.tree = (
        act.digest,
        statement.environment,
        body.files,
        body.files,
    )
    book.history = {name: [""] for name in resources}
    book.note_people()


def _note(book: GovernanceState, act: EventContext, body: e.AuditNote) -> Transition:
    if body.action.startswith(("change", "rollout", "override", "seek", "connector.")):
        raise Refused("an event of change control needs a signature")
    yield


_RULES: dict[type, Callable[[GovernanceState, EventContext, Any], Transition]] = {
    e.AuditNote: _note,
    e.ChangeProposed: proposal_rules.propose,
    e.ChangeApproved: proposal_rules.approve,
    e.ChangeRejected: proposal_rules.reject,
    e.ChangeRevoked: proposal_rules.revoke,
    e.LeaseTaken: rollout_rules.lease,
    e.RolloutConcluded: rollout_rules.conclude,
    e.RolloutFinished: rollout_rules.finish,
    e.LeaseRenewed: rollout_rules.renew,
    e.StepBegun: rollout_rules.begin,
    e.WorkerAck: rollout_rules.acknowledge,
    e.AcksConfirmed: rollout_rules.confirm,
    e.StepEvaluated: rollout_rules.evaluate,
    e.TargetRun: rollout_rules.run_target,
    e.RolloutDecided: rollout_rules.decide,
    e.StreamPaused: intervention_rules.pause,
    e.StreamResumed: intervention_rules.resume,
    e.RuleOverridden: intervention_rules.override,
    e.PositionSteered: intervention_rules.steer,
    e.OverrideLifted: intervention_rules.lift,
    e.ChangeReviewed: intervention_rules.review,
}
