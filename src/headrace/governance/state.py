"""A proposal's states, and the one table that moves it.

DRAFT -> PENDING_APPROVAL <-> APPROVED -> EXECUTING -> SUCCEEDED or FAILED

Before EXECUTING it can be REVOKED, be EXPIRED, or go back to DRAFT when its base moves.

The book: all that the audit topic adds up to. Only the fold writes to it.

Putting an event into words, and signing them.
"""

from collections.abc import Iterator
from enum import StrEnum
from typing import Literal, NamedTuple

from msgspec import Struct, field

from headrace.core.errors import Refused
from headrace.governance import events as e
from headrace.governance.chain import AuditRequest, ChainHead, Statement, encode
from headrace.governance.events import AuditEvent, new_id
from headrace.governance.policy import POLICY, POLICY_FILE, Policy, Right, parse_policy
from headrace.governance.resources import with_changes
from headrace.governance.signatures import Signer


class ProposalState(StrEnum):
    DRAFT = "DRAFT"
    PENDING_APPROVAL = "PENDING_APPROVAL"
    APPROVED = "APPROVED"
    EXECUTING = "EXECUTING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    REVOKED = "REVOKED"
    EXPIRED = "EXPIRED"


TRANSITIONS: dict[ProposalState, set[ProposalState]] = {
    ProposalState.DRAFT: {ProposalState.PENDING_APPROVAL, ProposalState.REVOKED, ProposalState.EXPIRED},
    ProposalState.PENDING_APPROVAL: {
        ProposalState.APPROVED,
        ProposalState.DRAFT,
        ProposalState.REVOKED,
        ProposalState.EXPIRED,
    },
    ProposalState.APPROVED: {
        ProposalState.EXECUTING,
        ProposalState.PENDING_APPROVAL,
        ProposalState.DRAFT,
        ProposalState.REVOKED,
        ProposalState.EXPIRED,
    },
    ProposalState.EXECUTING: {ProposalState.SUCCEEDED, ProposalState.FAILED},
    ProposalState.SUCCEEDED: set(),
    ProposalState.FAILED: set(),
    ProposalState.REVOKED: set(),
    ProposalState.EXPIRED: set(),
}
OPEN = (ProposalState.PENDING_APPROVAL, ProposalState.APPROVED)

#: What handles an event: it checks, yields once, and only then writes. So a check can be run alone.
Transition = Iterator[None]


class EventContext(NamedTuple):
    """What is known of an event beside its body. `time` is the broker's."""

    id: str
    digest: str
    by: str
    key: str
    time: int


class Approval(Struct, frozen=True):
    by: str
    key: str
    time: int
    expires: int


class SignedReason(Struct, frozen=True):
    by: str
    time: int
    reason: str


class Lease(Struct):
    id: str
    by: str
    key: str
    delegate: str | None
    expires: int


class RolloutState(Struct):
    lease: Lease
    began: int
    #: The step in hand, and when it began.
    step: e.StepBegun | None = None
    since: int = 0
    verdict: e.StepVerdict | None = None
    judgements: list[e.StepEvaluated] = []
    #: Those that an executor has confirmed, of the step in hand or of the conclusion; by `RESOURCE WORKER`.
    acks: dict[str, e.WorkerAck] = {}
    targets: dict[str, e.TargetRun] = {}
    outcome: Literal["verified", "withdrawn"] | None = None
    concluded: int = 0
    accepted: dict[str, tuple[e.AcceptedRange, ...]] = {}

    @property
    def due(self) -> e.Stage | None:
        """What workers are to follow now."""
        return "concluded" if self.outcome else self.step.step if self.step else None


class Proposal(Struct):
    id: str
    digest: str
    author: str
    time: int
    content: e.ChangeProposed
    #: Each resource's files once it is carried out.
    after: dict[str, e.Files]
    #: How many changes had been verified when it was made; see `Book.tree_at`.
    at: int
    state: ProposalState = ProposalState.DRAFT
    approvals: dict[str, Approval] = {}
    #: Whether it has had all the approval that a high risk needs.
    vouched: bool = False
    #: Why it was sent back, stopped or closed.
    closing: SignedReason | None = None
    rollout: RolloutState | None = None
    review: SignedReason | None = None

    def move(self, state: ProposalState) -> None:
        if state not in TRANSITIONS[self.state]:
            raise Refused(f"{self.id} cannot go from {self.state} to {state}")
        self.state = state

    @property
    def flagged(self) -> bool:
        return self.content.break_glass and bool(self.approvals) and self.review is None


class RuleOverride(Struct, frozen=True):
    id: str
    by: str
    time: int
    terms: e.RuleOverridden


class GovernanceState(Struct):
    #: The digest of the statement that began governance; empty before that.
    pin: str = ""
    environment: str = ""
    hashes: list[str] = []
    #: The digest of each request that took effect, by its id.
    requests: dict[str, str] = {}
    first: e.Files = {}
    tree: e.Files = {}
    #: The proposals that were verified, in order.
    verified: list[str] = []
    #: By resource, the proposal behind each version; an empty id is `change init`.
    history: dict[str, list[str]] = {}
    proposals: dict[str, Proposal] = {}
    #: Every name and key that a policy has paired.
    identities: set[tuple[str, str]] = field(default_factory=set)
    pauses: dict[str, SignedReason] = {}
    overrides: dict[str, RuleOverride] = {}

    @property
    def governed(self) -> bool:
        return bool(self.pin)

    @property
    def head(self) -> ChainHead:
        return ChainHead(len(self.hashes), self.hashes[-1]) if self.hashes else ChainHead()

    def extends(self, head: ChainHead) -> bool:
        return head == ChainHead() or (
            head.count > 0 and self.hashes[head.count - 1 : head.count] == [head.hash]
        )

    @property
    def policy(self) -> Policy:
        return parse_policy(self.tree[POLICY_FILE], self.environment)

    def version(self, resource: str = POLICY) -> int:
        """0 for one that never was. It only rises, through a rollback too."""
        return len(self.history.get(resource, ()))

    def tree_at(self, count: int) -> e.Files:
        tree = self.first
        for id in self.verified[:count]:
            tree = with_changes(tree, self.proposals[id].content.changes)
        return tree

    def proposal(self, id: str) -> Proposal:
        if id not in self.proposals:
            raise Refused(f"there is no proposal {id}; see `headrace change list`")
        return self.proposals[id]

    def require(self, name: str, right: Right) -> None:
        if not self.policy.allows(name, right):
            raise Refused(f"the policy does not give {name} the right `{right}`; see `may` in {POLICY_FILE}")

    def note_people(self) -> None:
        self.identities |= {(name, key) for name, one in self.policy.people.items() for key in one.key}

    def aliases(self, name: str) -> set[str]:
        """The names that have ever shared a key with this one, directly or not."""
        names = {name}
        while True:
            keys = {key for one, key in self.identities if one in names}
            if not (more := {one for one, key in self.identities if key in keys} - names):
                return names
            names |= more


def require_reason(reason: str) -> None:
    if not reason.strip():
        raise Refused("say why, with --reason; it goes into the audit")


_VALID_MS = 900_000


def signed(
    book: GovernanceState, body: AuditEvent, signer: Signer, now: int, environment: str = ""
) -> AuditRequest:
    statement = Statement(
        id=new_id(),
        body=body,
        environment=environment or book.environment,
        pin=book.pin,
        policy=book.version(),
        seen=book.head,
        deadline=now + _VALID_MS,
    )
    data = encode(statement)
    return AuditRequest(data, signer.key, signer.sign(data))


def unsigned(body: AuditEvent) -> AuditRequest:
    return AuditRequest(encode(Statement(id=new_id(), body=body)))
