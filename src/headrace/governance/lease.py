"""An executor's hold on one proposal, and what it says under that."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from headrace.catalog.catalog import Catalog
from headrace.config.units import milliseconds
from headrace.core.clock import now_ms
from headrace.core.errors import ConfigError, HeadraceError, Refused
from headrace.governance import events as e
from headrace.governance.acks import AckReader
from headrace.governance.audit_log import AuditLog
from headrace.governance.signatures import Signer
from headrace.governance.state import GovernanceState, Proposal, RolloutState

_KEEP_MS = 500
_ACKS_PER_EVENT = 200


class RolloutWaiting(HeadraceError):
    """The rollout stands where it is until a person acts. The message says how."""


class ExecutorLease:
    def __init__(self, log: AuditLog, proposal: str, id: str, delegate: Signer) -> None:
        self.log, self.catalog = log, Catalog(log.cluster)
        self.proposal_id, self._id, self._delegate = proposal, id, delegate
        self.book: GovernanceState = log.governed()
        self._kept = 0
        self._acks = AckReader(log.cluster, proposal)

    @property
    def proposal(self) -> Proposal:
        return self.book.proposals[self.proposal_id]

    @property
    def rollout(self) -> RolloutState:
        assert self.proposal.rollout
        return self.proposal.rollout

    def say(self, kind: Callable[..., e.AuditEvent], **fields: Any) -> None:
        self.log.submit(kind(proposal=self.proposal_id, lease=self._id, **fields), self._delegate)
        self.book = self.log.governed()

    def keep(self) -> None:
        """Reads what is new, and renews the lease in good time. Raises Refused once another has taken it."""
        self.book = self.log.governed()
        held, life = self.rollout.lease, milliseconds(self.book.policy.rollout.lease)
        if held.id != self._id or held.expires - now_ms() < life / 2:
            self.say(e.LeaseRenewed)

    def keep_often(self, *_: object) -> None:
        """As `keep`, for a caller that asks many times a second."""
        if now_ms() - self._kept > _KEEP_MS:
            self._kept = now_ms()
            self.keep()

    def confirm_acks(self) -> None:
        """Copies workers' new acknowledgements of what is due into the audit, signed under this lease."""
        rollout = self.rollout
        known = set(rollout.acks.values())
        due = [one for one in self._acks.latest() if one.step == rollout.due and one not in known]
        new = [one for one in due if one.resource in self.proposal.after]
        for start in range(0, len(new), _ACKS_PER_EVENT):
            self.say(e.AcksConfirmed, acks=tuple(new[start : start + _ACKS_PER_EVENT]))

    def run(self, target: str, act: Callable[[], dict[str, Any]]) -> None:
        """Does it unless it is done. `act` must be safe to repeat: a kill leaves its result unknown."""
        if target in self.rollout.targets and self.rollout.targets[target].status == "done":
            return
        self.say(e.TargetRun, target=target, status="begun")
        try:
            details = act()
        except (Refused, ConfigError) as error:
            self.say(e.TargetRun, target=target, status="failed", details={"error": str(error)})
            raise Refused(f"{target} failed: {error}") from None
        self.say(e.TargetRun, target=target, status="done", details=details)


@contextmanager
def leased(log: AuditLog, proposal: str, signer: Signer) -> Iterator[ExecutorLease]:
    """The person signs once. A key that lives as long as this signs the rest."""
    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        delegate = Signer.generate(Path(folder, "delegate"))
        id = log.submit(e.LeaseTaken(proposal=proposal, delegate=delegate.key), signer)
        lease = ExecutorLease(log, proposal, id, delegate)
        try:
            yield lease
        except RolloutWaiting:
            with suppress(HeadraceError):
                lease.say(e.LeaseRenewed, release=True)
            raise
