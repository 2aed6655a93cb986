"""Timing any contender from outside, by the offsets that its group has committed."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from click import ClickException

from benchmarks.bench import Bench
from benchmarks.gate.orders import PARTITIONS, REPEAT_ONE_IN
from benchmarks.programs import Program, cpu_seconds
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import Partition

_POLL_SECONDS = 0.025
#: Longer than the largest restore may take.
_STALL_SECONDS = 330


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
    #: With an inbox, the validated and quarantine topics.
    outputs: tuple[str, ...] = ()

    @property
    def partitions(self) -> list[Partition]:
        return partitions_of(filter(None, (self.topic, self.inbox)))

    def counts(self, cluster: Cluster) -> tuple[int, int]:
        """How many records have been read, and how many have an outcome."""
        committed = {where: at.offset for where, at in cluster.committed(self.group, self.partitions).items()}
        read = sum(offset for where, offset in committed.items() if where.topic == self.topic)
        if not self.inbox:
            return read, read
        ends = cluster.ends(partitions_of([self.inbox]))
        waiting = sum(end - committed.get(where, 0) for where, end in ends.items() if end)
        # One inbox record may hold many, so the outputs bound the count too. Repeats leave none.
        written = sum(cluster.stable_ends(partitions_of(self.outputs)).values()) if waiting else read
        return read, min(read - waiting, written + read // REPEAT_ONE_IN)


def partitions_of(topics: Iterable[str]) -> list[Partition]:
    return [Partition(topic, number) for topic in topics for number in range(PARTITIONS)]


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


def timing(seen: list[Commit], warm_up: float = 0, untimed: int = 2) -> Timing:
    """From the first commit past `warm_up` records to the last but `untimed`.

    The last may wait for a timer. It is also short, so where a contender works ahead of its commits,
    the one before it holds less work.
    """
    timed = [commit for commit in seen if commit.settled >= warm_up][:-untimed]
    if len(timed) < 2:
        raise ClickException("the run had too few commits to be timed; raise --records")
    first, last = timed[0], timed[-1]
    # A record that waits in the inbox has had one of its two passes, and counts as half.
    records = (last.read + last.settled - first.read - first.settled) / 2
    return Timing(
        records / (last.time - first.time),
        seen[-1].peak_bytes,
        1e6 * (last.own_seconds - first.own_seconds) / records,
        1e6 * (last.broker_seconds - first.broker_seconds) / records,
    )
