"""What follows a conclusion, either way."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from headrace.errors import Refused, Unreachable
from headrace.governance import events as e
from headrace.ops.rollout.change import Change
from headrace.ops.rollout.gauges import Gauge, ends_of
from headrace.ops.rollout.lease import Lease, Waiting
from headrace.ops.rollout.losses import replay_losses
from headrace.pipelines.gate.hearing import stage_of

APPLY = "apply"
LOOK_SECONDS = 0.3
#: Longer than it takes a group to give a dead worker up.
_SWITCH_SECONDS = 60.0


def wind_up(lease: Lease, change: Change, tell: Callable[[str], None]) -> None:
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
    lease.say(e.Finished, accepted={f"stream/{name}": tuple(_accepted(lease, name)) for name in undone})


def _restore(lease: Lease, change: Change) -> None:
    """Workers go by the approved files, so a failure here stops nothing. The audit shows it."""
    if lease.rollout.targets[APPLY].status == "begun":
        lease.say(e.TargetRun, target=APPLY, status="failed")
    with suppress(Refused):
        lease.run("restore", change.restore)


def _await_switch(lease: Lease, change: Change, name: str) -> None:
    """A worker that has left the group can commit nothing more, and reads the audit before it returns."""
    id, catalog = lease.proposal_id, change.approved
    deadline = time.monotonic() + max(_SWITCH_SECONDS, lease.book.policy.rollout.stall.total_seconds())
    while behind := Gauge.read(catalog, name).behind(stage_of(id, "concluded")):
        if not catalog.cluster.members(catalog.get(name).group):
            return
        if time.monotonic() > deadline:
            raise Waiting(
                f"the change is {lease.rollout.outcome}, and the worker of partition {behind[0]} of {name} "
                f"has not followed. Restart or stop it, then run `headrace change execute {id} --key KEY`"
            )
        time.sleep(LOOK_SECONDS)
        lease.keep()


def _accepted(lease: Lease, name: str) -> Iterator[e.Span]:
    """From just before the withdrawn version ran alone, until every worker had left it."""
    rollout = lease.book.proposals[lease.proposal.content.undoes or ""].rollout
    applied = rollout.targets.get(APPLY) if rollout else None
    for topic, starts in (applied.details.get("ends", {}).get(name, {}) if applied else {}).items():
        for partition, stop in enumerate(ends_of(lease.log.cluster, topic)):
            if stop > (start := starts[partition] if partition < len(starts) else 0):
                yield e.Span(topic, partition, start, stop)
