"""Reading the log into a book. The same records and pin give every reader the same book."""

from collections.abc import Callable
from typing import Any, NamedTuple

from headrace.durations import milliseconds
from headrace.errors import HeadraceError, InvalidFiles, Refused
from headrace.governance import events as e
from headrace.governance import exceptions, execution, proposals, steps
from headrace.governance.book import Act, Book, Handling
from headrace.governance.chain import Record, Request, Statement, unlink
from headrace.governance.policy import FILE, parse_policy
from headrace.governance.resources import Ungovernable, resources_of
from headrace.governance.signatures import verifies


class Reading(NamedTuple):
    """What became of one record."""

    record: Record
    request: Request | None = None
    statement: Statement | None = None
    #: The person whose signature was verified.
    by: str = ""
    #: Why it was passed over.
    fault: str | None = None
    repeat: bool = False


def fold(book: Book, record: Record, pin: str | None = None) -> Reading:
    """A record joins the chain if it names the head; it takes effect only if the rules allow it.

    So the chain reads the same whatever the rules. Raises only if a signature cannot be checked, and
    then leaves the book as it was.
    """
    request = statement = None
    try:
        request = unlink(record, book.head)
        statement = request.read()
        if book.requests.get(statement.id) == request.digest:
            reading = Reading(record, request, statement, repeat=True)
        else:
            if not record.broker_time and not isinstance(statement.body, e.UNSIGNED):
                raise Refused(
                    "its time is the writer's; the topic needs message.timestamp.type=LogAppendTime"
                )
            act, effect = _admit_or_refuse(book, request, record.time, pin)
            _carry_out(book, act, statement, effect)
            reading = Reading(record, request, statement, act.by)
    except Refused as error:
        reading = Reading(record, request, statement, fault=str(error))
    if request:
        book.hashes.append(record.hash)
    return reading


def _admit_or_refuse(book: Book, request: Request, time: int, pin: str | None) -> tuple[Act, Handling]:
    """Content that trips a parser would otherwise stop every reader at this record for ever."""
    try:
        return admit(book, request, time, pin)
    except (InvalidFiles, Ungovernable) as error:
        raise Refused(str(error)) from None
    except (HeadraceError, OSError, MemoryError):
        raise
    except Exception as error:
        raise Refused(f"its content cannot be read: {type(error).__name__}") from None


def admit(book: Book, request: Request, time: int, pin: str | None = None) -> tuple[Act, Handling]:
    """Raises unless the request would take effect at that time. Changes nothing."""
    statement = request.read()
    if not e.is_id(statement.id):
        raise Refused("its id is not a UUIDv7")
    if statement.id in book.requests:
        raise Refused(f"the id {statement.id} belongs to another request")
    signed = not isinstance(statement.body, e.UNSIGNED)
    by = _signer(book, request, statement, time, pin) if signed else ""
    act = Act(statement.id, request.digest, by, request.key, time)
    body = statement.body
    effect = (
        _init(book, act, statement, body)
        if isinstance(body, e.Initialised)
        else _RULES[type(body)](book, act, body)
    )
    next(effect)
    return act, effect


def _carry_out(book: Book, act: Act, statement: Statement, effect: Handling) -> None:
    next(effect, None)
    book.requests[act.id] = act.digest
    body = statement.body
    if isinstance(body, e.UnderLease) and (rollout := book.proposals[body.proposal].rollout):
        released = isinstance(body, e.Renewed) and body.release
        rollout.lease.expires = act.time + (0 if released else milliseconds(book.policy.rollout.lease))


def _signer(book: Book, request: Request, statement: Statement, time: int, pin: str | None) -> str:
    body = statement.body
    if isinstance(body, e.Initialised):
        if book.governed or pin not in (None, request.digest):
            raise Refused("the environment has another first policy")
        by = parse_policy(body.files.get(FILE, ""), statement.environment).owner(request.key)
    elif not book.governed or (statement.pin, statement.environment) != (book.pin, book.environment):
        raise Refused("it was signed for another environment")
    elif isinstance(body, e.UnderLease):
        by = execution.holder(book, body, request.key)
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
    if isinstance(body, e.Proposed | e.Approved | e.Rejected) and statement.policy != book.version():
        raise Refused("the policy has changed since it was signed; do it again")
    return by


def _init(book: Book, act: Act, statement: Statement, body: e.Initialised) -> Handling:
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


def _note(book: Book, act: Act, body: e.Note) -> Handling:
    if body.action.startswith(("change", "rollout", "override", "seek", "connector.")):
        raise Refused("an event of change control needs a signature")
    yield


_RULES: dict[type, Callable[[Book, Act, Any], Handling]] = {
    e.Note: _note,
    e.Proposed: proposals.propose,
    e.Approved: proposals.approve,
    e.Rejected: proposals.reject,
    e.Revoked: proposals.revoke,
    e.Leased: execution.lease,
    e.Concluded: execution.conclude,
    e.Finished: execution.finish,
    e.Renewed: steps.renew,
    e.Begun: steps.begin,
    e.Acknowledged: steps.acknowledge,
    e.Confirmed: steps.confirm,
    e.Judged: steps.judge,
    e.TargetRun: steps.run_target,
    e.Decided: steps.decide,
    e.Paused: exceptions.pause,
    e.Resumed: exceptions.resume,
    e.Overridden: exceptions.override,
    e.Steered: exceptions.steer,
    e.Lifted: exceptions.lift,
    e.Reviewed: exceptions.review,
}
