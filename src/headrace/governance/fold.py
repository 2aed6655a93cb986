"""Applying audit records to the state. The same records and pin give every reader the same state."""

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
    #: Why it was skipped.
    fault: str | None = None
    repeat: bool = False


def fold(state: GovernanceState, record: AuditRecord, pin: str | None = None) -> FoldResult:
    """Adds a record to the hash chain if it follows the head, and applies it if the rules allow it.

    So the chain does not depend on the rules. Raises only if a signature cannot be checked, and then
    leaves the state as it was.
    """
    request = statement = None
    try:
        request = unlink(record, state.head)
        statement = request.read()
        if state.requests.get(statement.id) == request.digest:
            result = FoldResult(record, request, statement, repeat=True)
        else:
            result = FoldResult(record, request, statement, _apply(state, record, request, statement, pin))
    except Refused as error:
        result = FoldResult(record, request, statement, fault=str(error))
    if request:
        state.hashes.append(record.hash)
    return result


def _apply(
    state: GovernanceState, record: AuditRecord, request: AuditRequest, statement: Statement, pin: str | None
) -> str:
    """Returns the verified signer. Raises Refused."""
    body = statement.body
    if not record.broker_time and not isinstance(body, e.UNSIGNED):
        raise Refused("its time is the writer's; the topic needs message.timestamp.type=LogAppendTime")
    try:
        ctx, transition = admit(state, request, record.time, pin)
    except (InvalidFiles, InvalidTree) as error:
        raise Refused(str(error)) from None
    except (HeadraceError, OSError, MemoryError):
        raise
    except Exception as error:  # Content that trips a parser must not stop every reader here for ever.
        raise Refused(f"its content cannot be read: {type(error).__name__}") from None
    next(transition, None)
    state.requests[ctx.id] = ctx.digest
    if isinstance(body, e.LeaseEvent) and (rollout := state.proposals[body.proposal].rollout):
        released = isinstance(body, e.LeaseRenewed) and body.release
        rollout.lease.expires = ctx.time + (0 if released else milliseconds(state.policy.rollout.lease))
    return ctx.by


def admit(
    state: GovernanceState, request: AuditRequest, time: int, pin: str | None = None
) -> tuple[EventContext, Transition]:
    """Validates a request, for writers and readers alike. Raises unless it would take effect at `time`.

    The state changes only when the returned transition is resumed.
    """
    statement = request.read()
    if not e.is_id(statement.id):
        raise Refused("its id is not a UUIDv7")
    if statement.id in state.requests:
        raise Refused(f"the id {statement.id} belongs to another request")
    body = statement.body
    by = "" if isinstance(body, e.UNSIGNED) else _verify_signer(state, request, statement, time, pin)
    ctx = EventContext(statement.id, request.digest, by, request.key, time)
    if isinstance(body, e.GovernanceInitialised):
        transition = _init(state, ctx, body.files, statement.environment)
    else:
        transition = _RULES[type(body)](state, ctx, body)
    next(transition)
    return ctx, transition


def _verify_signer(
    state: GovernanceState, request: AuditRequest, statement: Statement, time: int, pin: str | None
) -> str:
    body = statement.body
    if isinstance(body, e.GovernanceInitialised):
        if state.governed or pin not in (None, request.digest):
            raise Refused("the environment has another first policy")
        by = parse_policy(body.files.get(POLICY_FILE, ""), statement.environment).owner(request.key)
    elif not state.governed or (statement.pin, statement.environment) != (state.pin, state.environment):
        raise Refused("it was signed for another environment")
    elif isinstance(body, e.LeaseEvent):
        by = rollout_rules.lease_holder(state, body, request.key)
    else:
        by = state.policy.owner(request.key)
    if by is None:
        raise Refused("the key belongs to no one in the policy")
    if not verifies(request.key, request.signature, request.statement):
        raise Refused(f"the signature is not {by}'s")
    if not state.extends(statement.seen):
        raise Refused("it was signed on another history than this log's")
    if time > statement.deadline:
        raise Refused("it reached the log too long after it was signed; check this machine's clock")
    rests_on_policy = isinstance(body, e.ChangeProposed | e.ChangeApproved | e.ChangeRejected)
    if rests_on_policy and statement.policy != state.version():
        raise Refused("the policy has changed since it was signed; do it again")
    return by


def _init(state: GovernanceState, ctx: EventContext, files: e.Files, environment: str) -> Transition:
    resources = resources_of(files)
    yield
    state.pin, state.environment, state.first, state.tree = ctx.digest, environment, files, files
    state.history = {name: [""] for name in resources}
    state.record_identities()


def _note(state: GovernanceState, ctx: EventContext, body: e.AuditNote) -> Transition:
    if body.action.startswith(("change", "rollout", "override", "seek", "connector.")):
        raise Refused("an event of change control needs a signature")
    yield


_RULES: dict[type, Callable[[GovernanceState, EventContext, Any], Transition]] = {
    e.AuditNote: _note,
    e.ChangeProposed: proposal_rules.propose,
    e.ChangeApproved: proposal_rules.approve,
    e.ChangeRejected: proposal_rules.reject,
    e.ChangeRevoked: proposal_rules.revoke,
    e.LeaseTaken: rollout_rules.take_lease,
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
