"""Timing any contender from outside, by the offsets that its group has committed."""

import time
from typing import NamedTuple

from click import ClickException

from benchmarks.programs import Program
from headrace.cluster import Cluster

_POLL_SECONDS = 0.025
_STALL_SECONDS = 120


class Timing(NamedTuple):
    per_second: float
    #: The most resident memory that any poll saw.
    peak_bytes: int


class _Commit(NamedTuple):
    time: float
    records: int


def follow(program: Program, cluster: Cluster, group: str, topic: str, records: int) -> Timing:
    """Returns once `group` has committed all of `topic`, whose offsets must have no gaps."""
    commits, peak = [_Commit(time.monotonic(), 0)], 0
    while commits[-1].records < records:
        time.sleep(_POLL_SECONDS)
        peak = max(peak, program.resident_bytes())
        done = sum(at.offset for where, at in cluster.committed(group).items() if where.topic == topic)
        if done > commits[-1].records:
            commits.append(_Commit(time.monotonic(), done))
        elif time.monotonic() - commits[-1].time > _STALL_SECONDS:
            raise program.failure(f"stalled after {done:,} of {records:,} records")
    return Timing(_rate(commits[1:]), peak)


def _rate(commits: list[_Commit]) -> float:
    """From the first commit, which start-up delays, to the last but one: the last may wait for a timer."""
    if len(commits) < 3:
        raise ClickException("the run had too few commits to be timed; raise --records")
    first, last = commits[0], commits[-2]
    return (last.records - first.records) / (last.time - first.time)
