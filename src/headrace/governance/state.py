"""`GovernanceState`: what the audit topic's events add up to. Only the fold changes it.

Field names are stored in the snapshot on disk, and those of `RolloutState` are printed as JSON.
"""

from collections.abc import Iterator
from enum import StrEnum
from typing import Literal, NamedTuple

from msgspec import Struct, field

from headrace.core.errors import Refused
from headrace.governance import events as e
from headrace.governance.chain import AuditRequest, ChainHead, Statement, encode
from headrace.governance.policy import POLICY, POLICY_FILE, Policy, Right, parse_policy
from headrace.governance.resources import with_changes
from headrace.governance.signatures import Signer

_SIGNATURE_VALID_MS = 900_000

#: An event's rule is a generator: it validates (raising Refused), yields once, and then changes the state.
#: A writer runs only the first half, so readers never reject what a writer accepted.
Transition = Iterator[None]


class ProposalState(StrEnum):
    """DRAFT -> PENDING_APPROVAL <-> APPROVED -> EXECUTING -> SUCCEEDED or FAILED

    Before EXECUTING a proposal can be REVOKED, be EXPIRED, or go back to DRAFT when its base moves.
    """

    DRAFT = "DRAFT"
    PENDING_APPROVAL = "PENDING_APPROVAL"
    APPROVED = "APPROVED"
    EXECUTING = "EXECUTING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    REVOKED = "REVOKED"
    EXPIRED = "EXPIRED"


OPEN = (ProposalState.PENDING_APPROVAL, ProposalState.APPROVED)
_ABANDONED = (ProposalState.REVOKED, ProposalState.EXPIRED)
_NEXT_STATES = {
    ProposalState.DRAFT: (ProposalState.PENDING_APPROVAL, *_ABANDONED),
    ProposalState.PENDING_APPROVAL: (ProposalState.APPROVED, ProposalState.DRAFT, *_ABANDONED),
    ProposalState.APPROVED: (
        ProposalState.EXECUTING,
        ProposalState.PENDING_APPROVAL,
        ProposalState.DRAFT,
        *_ABANDONED,
    ),
    ProposalState.EXECUTING: (ProposalState.SUCCEEDED, ProposalState.FAILED),
}


class SignedReason(Struct, frozen=True):
    by: str
    time: int
    reason: str


class EventContext(NamedTuple):
    """What is known of an event beside its body. `time` is the broker's."""

    id: str
    digest: str
    by: str
    key: str
    time: int

    def because(self, reason: str) -> SignedReason:
        return SignedReason(self.by, self.time, reason)


class Approval(Struct, frozen=True):
    by: str
    key: str
    time: int
    expires: int


class Lease(Struct):
    """One executor's exclusive right to roll a proposal out."""

    id: str
    by: str
    key: str
    delegate: str | None
    expires: int


class RolloutState(Struct):
    lease: Lease
    began: int
    #: The current step, and when it began.
    step: e.StepBegun | None = None
    since: int = 0
    verdict: e.StepVerdict | None = None
    judgements: list[e.StepEvaluated] = []
    #: Confirmed acknowledgements of the current step or of the conclusion, by `RESOURCE WORKER`.
    acks: dict[str, e.WorkerAck] = {}
    targets: dict[str, e.TargetRun] = {}
    outcome: Literal["verified", "withdrawn"] | None = None
    concluded: int = 0
    accepted: dict[str, tuple[e.AcceptedRange, ...]] = {}

    @property
    def step_name(self) -> e.Step | None:
        return self.step.step if self.step else None

    @property
    def due(self) -> e.Stage | None:
        """The stage that workers must switch to."""
        return "concluded" if self.outcome else self.step_name


class Proposal(Struct):
    id: str
    digest: str
    author: str
    time: int
    content: e.ChangeProposed
    #: The files of each resource that it changes, with the change applied.
    after: dict[str, e.Files]
    #: How many changes had been verified when it was made; see `GovernanceState.tree_at`.
    at: int
    state: ProposalState = ProposalState.DRAFT
    approvals: dict[str, Approval] = {}
    #: Whether it has had all the approvals that a high risk needs.
    vouched: bool = False
    #: Why it was sent back, stopped or closed.
    closing: SignedReason | None = None
    rollout: RolloutState | None = None
    review: SignedReason | None = None

    def move(self, state: ProposalState) -> None:
        if state not in _NEXT_STATES.get(self.state, ()):
            raise Refused(f"{self.id} cannot go from {self.state} to {state}")
        self.state = state

    @property
    def flagged(self) -> bool:
        """Whether it is a break-glass proposal that awaits review."""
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
    #: The governed files at `change init`, and now.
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
        """Whether this chain contains `head`."""
        if head.count <= 0:
            return head == ChainHead()
        return self.hashes[head.count - 1 : head.count] == [head.hash]

    @property
    def policy(self) -> Policy:
        return parse_policy(self.tree[POLICY_FILE], self.environment)

    def version(self, resource: str = POLICY) -> int:
        """0 for a resource that never existed. It only rises, through a rollback too."""
        return len(self.history.get(resource, ()))

    def tree_at(self, count: int) -> e.Files:
        """The governed files after the first `count` verified changes."""
        tree = self.first
        for id in self.verified[:count]:
            tree = with_changes(tree, self.proposals[id].content.changes)
        return tree

    def tree_before(self, id: str) -> e.Files:
        """The governed files that a verified proposal replaced."""
        return self.tree_at(self.verified.index(id))

    def proposal(self, id: str) -> Proposal:
        if id not in self.proposals:
            raise Refused(f"there is no proposal {id}; see `headrace change list`")
        return self.proposals[id]

    def require(self, name: str, right: Right) -> None:
        if not self.policy.allows(name, right):
            raise Refused(f"the policy does not give {name} the right `{right}`; see `may` in {POLICY_FILE}")

    def record_identities(self) -> None:
        self.identities |= {(name, key) for name, one in self.policy.people.items() for key in one.key}

    def aliases(self, name: str) -> set[str]:
        """The names that have ever shared a key with this one, directly or not."""
        names = {name}
        while True:
            keys = {key for one, key in self.identities if one in names}
            if not (more := {one for one, key in self.identities if key in keys} - names):
                return names
            names |= more


def signed(
    state: GovernanceState, body: e.AuditEvent, signer: Signer, now: int, environment: str = ""
) -> AuditRequest:
    """Signs an event for this environment, policy version and history. It must be appended in 15 minutes."""
    statement = Statement(
        id=e.new_id(),
        body=body,
        environment=environment or state.environment,
        pin=state.pin,
        policy=state.version(),
        seen=state.head,
        deadline=now + _SIGNATURE_VALID_MS,
    )
    data = encode(statement)
    return AuditRequest(data, signer.key, signer.sign(data))


def unsigned(body: e.AuditEvent) -> AuditRequest:
    return AuditRequest(encode(Statement(id=e.new_id(), body=body)))


def require_reason(reason: str) -> None:
    if not reason.strip():
        raise Refused("say why, with --reason; it goes into the audit")
