"""An executor's lease on one proposal, under which it appends the rollout's events."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from headrace.config.units import milliseconds
from headrace.core.clock import now_ms
from headrace.core.errors import ConfigError, HeadraceError, Refused
from headrace.governance import events as e
from headrace.governance.acks import AckReader
from headrace.governance.audit_log import AuditLog
from headrace.governance.signatures import Signer
from headrace.governance.state import Proposal, RolloutState

_HEARTBEAT_MS = 500
_ACKS_PER_EVENT = 200


class RolloutWaiting(HeadraceError):
    """The rollout cannot go on until a person acts. The message says how."""


class ExecutorLease:
    def __init__(self, log: AuditLog, proposal_id: str, id: str, delegate: Signer) -> None:
        self.log, self.proposal_id, self._id, self._delegate = log, proposal_id, id, delegate
        self.state, self._acks, self._last_heartbeat = log.governed(), AckReader(log.cluster, proposal_id), 0

    @property
    def proposal(self) -> Proposal:
        return self.state.proposals[self.proposal_id]

    @property
    def rollout(self) -> RolloutState:
        assert self.proposal.rollout
        return self.proposal.rollout

    def submit(self, event: Callable[..., e.AuditEvent], **fields: Any) -> None:
        self.log.submit(event(proposal=self.proposal_id, lease=self._id, **fields), self._delegate)
        self.state = self.log.governed()

    def refresh(self) -> None:
        """Reads the log, and renews the lease at half its life. Raises Refused if another has taken it."""
        self.state = self.log.governed()
        current, life = self.rollout.lease, milliseconds(self.state.policy.rollout.lease)
        if current.id != self._id or current.expires - now_ms() < life / 2:
            self.submit(e.LeaseRenewed)

    def heartbeat(self, *_: object) -> None:
        """A throttled `refresh`, for a progress callback."""
        if now_ms() - self._last_heartbeat > _HEARTBEAT_MS:
            self._last_heartbeat = now_ms()
            self.refresh()

    def confirm_acks(self) -> None:
        """Copies workers' new acknowledgements of the current stage into the audit topic, signed."""
        due, known = self.rollout.due, set(self.rollout.acks.values())
        current = (one for one in self._acks.latest() if one.step == due and one not in known)
        new = [one for one in current if one.resource in self.proposal.after]
        for start in range(0, len(new), _ACKS_PER_EVENT):
            self.submit(e.AcksConfirmed, acks=tuple(new[start : start + _ACKS_PER_EVENT]))

    def run_target(self, target: str, action: Callable[[], dict[str, Any]]) -> None:
        """Runs `action` unless the log shows it done. It must be idempotent: a crash runs it again."""
        if target in self.rollout.targets and self.rollout.targets[target].status == "done":
            return
        self.submit(e.TargetRun, target=target, status="begun")
        try:
            details = action()
        except (Refused, ConfigError) as error:
            self.submit(e.TargetRun, target=target, status="failed", details={"error": str(error)})
            raise Refused(f"{target} failed: {error}") from None
        self.submit(e.TargetRun, target=target, status="done", details=details)


@contextmanager
def leased(log: AuditLog, proposal: str, signer: Signer) -> Iterator[ExecutorLease]:
    """The person signs once, and a temporary key signs the rest. RolloutWaiting releases the lease."""
    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        delegate = Signer.generate(Path(folder, "delegate"))
        id = log.submit(e.LeaseTaken(proposal=proposal, delegate=delegate.key), signer)
        lease = ExecutorLease(log, proposal, id, delegate)
        try:
            yield lease
        except RolloutWaiting:
            with suppress(HeadraceError):
                lease.submit(e.LeaseRenewed, release=True)
            raise
