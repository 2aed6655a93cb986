"""Timing any contender from outside, by the offsets that its group has committed."""

import logging
import time
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from click import ClickException

from benchmarks.bench import Bench
from benchmarks.gate.orders import PARTITIONS, REPEAT_ONE_IN
from benchmarks.programs import Program, cpu_seconds
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import Partition

log = logging.getLogger(__name__)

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
        ends = cluster.ends(partitions_of([self.inbox])) if self.inbox else {}
        if all(committed.get(where, 0) >= end for where, end in ends.items()):
            return read, read
        # One inbox record may hold many, so the count goes by the outputs. Repeats leave none.
        written = sum(cluster.stable_ends(partitions_of(self.outputs)).values())
        return read, min(read - 1, written + read // REPEAT_ONE_IN)


def partitions_of(topics: Iterable[str]) -> list[Partition]:
    return [Partition(topic, number) for topic in topics for number in range(PARTITIONS)]


class Commit(NamedTuple):
    time: float
    read: int
    settled: int
    peak_bytes: int
    own_seconds: float
    broker_seconds: float

    @property
    def records(self) -> float:
        """One that waits in the inbox counts as half. That is rough, so few may wait where a timing ends."""
        return (self.read + self.settled) / 2


def commits(program: Program, bench: Bench, progress: Progress, span: range) -> Iterator[Commit]:
    """Each commit that gets further into `span`, until all of that has an outcome."""
    done, peak, moved = span.start, 0, time.monotonic()
    while done < span.stop:
        time.sleep(_POLL_SECONDS)
        peak = max(peak, program.resident_bytes())
        read, settled = progress.counts(bench.cluster)
        if settled > done:
            moved, spent = time.monotonic(), (program.cpu_seconds(), cpu_seconds(bench.broker))
            if progress.inbox:  # The offsets and the outputs of one commit do not show at the same moment.
                time.sleep(_POLL_SECONDS / 2)
                read, settled = progress.counts(bench.cluster)
            yield Commit(moved, read, done := settled, peak, *spent)
        elif time.monotonic() - moved > _STALL_SECONDS:
            raise program.failure(f"stalled after {done:,} of {span.stop:,} records")


def timing(seen: list[Commit], warm_up: float = 0, untimed: int = 2) -> Timing:
    """From the first commit past `warm_up` records to the last but `untimed`.

    The last may wait for a timer. It is also short, so where a contender works ahead of its commits,
    the one before it holds less work.
    """
    timed = [commit for commit in seen[: len(seen) - untimed] if commit.read >= warm_up]
    if len(timed) < 2:
        raise ClickException("the run had too few commits to be timed; raise --records")
    first, last = timed[0], timed[-1]
    records = last.records - first.records
    log_rates(seen[: seen.index(first) + 1], "Warm-up")
    log_rates(timed, "Timed")
    if waiting := max(commit.read - commit.settled for commit in timed):
        log.info("At most %s records waited in the inbox", f"{waiting:,}")
    return Timing(
        records / (last.time - first.time),
        seen[-1].peak_bytes,
        1e6 * (last.own_seconds - first.own_seconds) / records,
        1e6 * (last.broker_seconds - first.broker_seconds) / records,
    )


def log_rates(seen: list[Commit], title: str) -> None:
    if rates := [(new.records - old.records) / (new.time - old.time) for old, new in pairwise(seen)]:
        log.info("%s, records/s of each commit: %s", title, " ".join(f"{rate:,.0f}" for rate in rates))
