"""Timing any contender from outside, by the offsets that its group has committed."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from click import ClickException

from benchmarks.bench import Bench
from benchmarks.gate.orders import PARTITIONS
from benchmarks.programs import Program, cpu_seconds
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import Partition

_POLL_SECONDS = 0.025
_STALL_SECONDS = 120


class Timing(NamedTuple):
    per_second: float
    #: The most resident memory that any poll saw.
    peak_bytes: int
    #: CPU microseconds a record: the contender's, and the broker's.
    own_cost: float = 0
    broker_cost: float = 0


class Progress(NamedTuple):
    group: str
    #: Its offsets must have no gaps.
    topic: str
    #: Where records wait for a second pass, if any do.
    inbox: str | None = None

    @property
    def partitions(self) -> list[Partition]:
        return [Partition(name, n) for name in (self.topic, self.inbox) if name for n in range(PARTITIONS)]

    def counts(self, cluster: Cluster) -> tuple[int, int]:
        """How many records have been read, and how many have an outcome."""
        committed = {where: at.offset for where, at in cluster.committed(self.group, self.partitions).items()}
        read = sum(offset for where, offset in committed.items() if where.topic == self.topic)
        ends = cluster.ends([where for where in committed if where.topic == self.inbox])
        return read, read - sum(end - committed[where] for where, end in ends.items())


class Commit(NamedTuple):
    time: float
    read: int
    settled: int
    peak_bytes: int
    own_seconds: float
    broker_seconds: float


def commits(program: Program, bench: Bench, progress: Progress, span: range) -> Iterator[Commit]:
    """Each commit that gets further into `span`, until all of that has an outcome."""
    done, peak, moved = span.start, 0, time.monotonic()
    while done < span.stop:
        time.sleep(_POLL_SECONDS)
        peak = max(peak, program.resident_bytes())
        read, settled = progress.counts(bench.cluster)
        if settled > done:
            done, moved = settled, time.monotonic()
            yield Commit(moved, read, settled, peak, program.cpu_seconds(), cpu_seconds(bench.broker))
        elif time.monotonic() - moved > _STALL_SECONDS:
            raise program.failure(f"stalled after {done:,} of {span.stop:,} records")


def timing(seen: list[Commit], warm_up: float = 0) -> Timing:
    """From the first commit past `warm_up` records to the last but two.

    The last may wait for a timer. It is also short, so the one before it holds less work done ahead.
    """
    timed = [commit for commit in seen if commit.settled >= warm_up]
    if len(timed) < 4 or timed[-3].settled <= timed[0].read:
        raise ClickException("the run had too few commits to be timed; raise --records")
    first, last = timed[0], timed[-3]
    records = last.settled - first.read
    return Timing(
        records / (last.time - first.time),
        seen[-1].peak_bytes,
        1e6 * (last.own_seconds - first.own_seconds) / records,
        1e6 * (last.broker_seconds - first.broker_seconds) / records,
    )
