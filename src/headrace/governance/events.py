"""Everything that the audit topic can say. Times are milliseconds since 1970."""

import hashlib
import re
import secrets
import uuid
from typing import Any, Literal

from msgspec import Struct

from headrace.clock import now_ms

Risk = Literal["low", "high"]
Step = Literal["canary", "all"]
Stage = Literal["canary", "all", "concluded"]
Verdict = Literal["passed", "failed", "inconclusive"]
#: Text by its path in the workspace.
Files = dict[str, str]
#: None removes the file.
Changes = dict[str, str | None]


class _Body(Struct, frozen=True, kw_only=True, tag_field="kind", forbid_unknown_fields=True):
    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class Note(_Body, tag="note", frozen=True):
    """Unsigned, and changes no state: a replay, a reveal, an ack. `by` is the writer's own word."""

    action: str
    stream: str
    by: str
    details: dict[str, Any] = {}


class Initialised(_Body, tag="change.init", frozen=True):
    files: Files


class Expectation(Struct, frozen=True):
    """The percentage of records that a change means to refuse, or to accept, that the base does not."""

    stricter: float = 0.0
    looser: float = 0.0


class Proposed(_Body, tag="change.propose", frozen=True):
    """Its id is that of its request, and its digest that of its whole statement."""

    changes: Changes
    base: dict[str, int]
    #: The author's word. `standing` works it out again before anything runs on the strength of it.
    risks: dict[str, Risk]
    expires: int
    reason: str = ""
    findings: tuple[str, ...] = ()
    impact: dict[str, Any] = {}
    expect: Expectation = Expectation()
    #: For a rollback by hand, the proposal that it withdraws.
    undoes: str | None = None
    break_glass: bool = False


class OnProposal(_Body, frozen=True):
    proposal: str


class Approved(OnProposal, tag="change.approve", frozen=True):
    digest: str
    base: dict[str, int]
    expires: int
    reason: str = ""


class Rejected(OnProposal, tag="change.reject", frozen=True):
    digest: str
    reason: str


class Revoked(OnProposal, tag="change.revoke", frozen=True):
    reason: str


class Reviewed(OnProposal, tag="change.review", frozen=True):
    reason: str


class Leased(OnProposal, tag="change.execute", frozen=True):
    """Begins or resumes execution. The lease's id is that of this request."""

    #: A public key that may sign under this lease, so that a hardware key is touched once.
    delegate: str | None = None


class UnderLease(OnProposal, frozen=True):
    """Each of these renews the lease."""

    lease: str


class Renewed(UnderLease, tag="rollout.renew", frozen=True):
    #: Ends the lease instead, so that whoever acts next need not wait for it to run out.
    release: bool = False


class Begun(UnderLease, tag="rollout.begin", frozen=True):
    step: Step
    #: By resource, the partitions on trial. Empty for the step `all`.
    partitions: dict[str, tuple[int, ...]] = {}
    #: The executor's own, such as the ledger's totals, so that its successor judges from the same start.
    marks: dict[str, Any] = {}


class Acknowledged(OnProposal, tag="rollout.acknowledge", frozen=True):
    """A worker's report on a step. It is evidence only where there is no ledger to judge by.

    It counts only inside `Confirmed`. Older logs hold it as an unsigned event, which has no effect.
    """

    step: Stage
    resource: str
    worker: str
    partitions: tuple[int, ...] = ()
    #: Why the worker cannot run it.
    fault: str | None = None


class Confirmed(UnderLease, tag="rollout.confirm", frozen=True):
    """Acknowledgements that the executor has read on a topic that only workers may write."""

    acks: tuple[Acknowledged, ...]


class Evidence(Struct, frozen=True):
    """Records judged by both versions, and how many the candidate alone refused, or alone accepted."""

    records: int
    stricter: int = 0
    looser: int = 0
    lag: int = 0


class Judged(UnderLease, tag="rollout.judge", frozen=True):
    step: Step
    verdict: Verdict
    evidence: dict[str, Evidence] = {}
    reason: str = ""


class TargetRun(UnderLease, tag="rollout.target", frozen=True):
    """One act outside the log, such as `schema/orders` or `replay/orders`: `begun`, then its result."""

    target: str
    status: Literal["begun", "done", "failed", "unknown"]
    repeatable: bool = True
    details: dict[str, Any] = {}


class Decided(OnProposal, tag="rollout.decide", frozen=True):
    """A person's word on an inconclusive step, or on whether a target of unknown result was done.

    With no target, `proceed=False` stops a rollout at any point before its conclusion.
    """

    proceed: bool
    reason: str
    step: Step | None = None
    target: str | None = None


class Span(Struct, frozen=True):
    topic: str
    partition: int
    start: int
    stop: int


class Concluded(UnderLease, tag="rollout.conclude", frozen=True):
    """Says which version has won. Workers run that one alone from here on."""

    verified: bool
    reason: str = ""


class Finished(UnderLease, tag="rollout.finish", frozen=True):
    """After the replay."""

    #: For a rollback by hand: by stream, the offsets that the withdrawn version accepted.
    accepted: dict[str, tuple[Span, ...]] = {}


class Paused(_Body, tag="pause", frozen=True):
    stream: str
    reason: str


class Resumed(_Body, tag="resume", frozen=True):
    stream: str
    reason: str


class Overridden(_Body, tag="override", frozen=True):
    stream: str
    rule: str
    #: None for the rule on every field that has it.
    field: str | None
    expires: int
    reason: str
    evidence: str


class Lifted(_Body, tag="override.lift", frozen=True):
    stream: str
    override: str
    reason: str


class Steered(_Body, tag="steer", frozen=True):
    """A move of where a stream, join or connector reads. It is recorded before it is made."""

    action: Literal["seek", "connector.skip", "connector.reset"]
    stream: str
    reason: str
    details: dict[str, Any] = {}


Body = (
    (Note | Initialised | Proposed | Approved | Rejected | Revoked | Reviewed)
    | (
        Leased
        | Renewed
        | Begun
        | Acknowledged
        | Confirmed
        | Judged
        | TargetRun
        | Decided
        | Concluded
        | Finished
    )
    | (Paused | Resumed | Overridden | Lifted | Steered)
)
UNSIGNED = (Note, Acknowledged)


def new_id() -> str:
    """A UUIDv7."""
    version, variant = 7 << 76 | secrets.randbits(12) << 64, 2 << 62 | secrets.randbits(62)
    return str(uuid.UUID(int=now_ms() << 80 | version | variant))


def is_id(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}", text))


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
