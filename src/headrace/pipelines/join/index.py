"""Finding, among a slot's points, those that are near a new one in space and time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.pipelines.join.grid import MOST_BITS, ROWS_TOUCHED, Cells, Grid
from headrace.pipelines.join.parcels import LEFT, POINT, RIGHT, Points
from headrace.places import haversine

Numbers = NDArray[np.int64]

#: Periods wrap around in a key. That only lets through a few more candidates, which the exact test drops.
_PERIODS = 1 << 19
#: A point in a run: its key, its number and itself.
POINT_BYTES = 16 + POINT.itemsize
#: Runs are not merged past this, so that one is quick to read again. Smaller ones than that are not evicted.
LONGEST_RUN, SHORTEST_EVICTED = 2**17, 2**12
_MOST_SPANS = 256

#: Gives the points, and their numbers, of those of a side's chunks that are still held.
ReadChunks = Callable[[int, range], tuple[Points, Numbers]]


class Pairs(NamedTuple):
    """The numbers of the two points of each pair, and how far apart they are."""

    left: Numbers
    right: Numbers
    metres: NDArray[np.float64]

    def before(self, number: int) -> "Pairs":
        """Those whose points both have a lower number."""
        keep = np.maximum(self.left, self.right) < number
        return Pairs(self.left[keep], self.right[keep], self.metres[keep])


class _Run(NamedTuple):
    """Points of one side, sorted by period, row and column."""

    keys: Cells
    numbers: Numbers
    points: Points
    last: int
    chunks: range


class _Evicted(NamedTuple):
    """What is remembered of a run that is only on disk: the spans of time in which it has points."""

    span_ms: int
    spans: Numbers
    last: int
    chunks: range


class _Candidates(NamedTuple):
    """Stretches of a run, each to be tested against one new point."""

    side: int
    run: _Run
    owners: Numbers
    starts: Numbers
    counts: Numbers


class Index:
    """Points are numbered in the order in which they were added. Runs are merged as they grow, so there
    are few of them, and a search costs little more than the pairs that it finds.

    The oldest runs are evicted when memory is short, and read again by a search that is near them in time.
    """

    def __init__(self, radius: float, within_ms: int, *, one_stream: bool) -> None:
        self._radius, self._within, self._one_stream = radius, within_ms, one_stream
        self._grid = Grid.for_radius(radius)
        self._runs: tuple[list[_Run], list[_Run]] = [], []
        self._evicted: tuple[list[_Evicted], list[_Evicted]] = [], []
        self._forgotten = [-1, -1]

    @property
    def resident(self) -> int:
        """How many points are in memory."""
        return sum(len(run.keys) for runs in self._runs for run in runs)

    def add(self, side: int, points: Points, numbers: Numbers, chunk: int) -> None:
        runs = self._runs[side]
        runs.append(self._run(points, numbers, range(chunk, chunk + 1)))
        while len(runs) > 1 and len(runs[-2].keys) <= min(2 * len(runs[-1].keys), LONGEST_RUN // 2):
            runs[-2:] = [_merged(runs[-2:], self._forgotten[side])]

    def evict(self, most: int) -> None:
        """Leaves about `most` points in memory, taking from the side that has more."""
        while self.resident > most:
            side = max(LEFT, RIGHT, key=lambda one: sum(len(run.keys) for run in self._runs[one]))
            if sum(len(run.keys) for run in self._runs[side]) < SHORTEST_EVICTED:
                return
            run, span_ms = self._runs[side].pop(0), self._within
            spans = np.unique(run.points["time"] // span_ms)
            while len(spans) > _MOST_SPANS:
                spans, span_ms = np.unique(spans // 4), span_ms * 4
            self._evicted[side].append(_Evicted(span_ms, spans, run.last, run.chunks))

    def forget_through(self, side: int, number: int) -> None:
        """Their memory is freed when their run is next merged, or once it holds no others."""
        self._forgotten[side] = number
        self._runs[side][:] = [run for run in self._runs[side] if run.last > number]
        self._evicted[side][:] = [run for run in self._evicted[side] if run.last > number]

    def search(self, points: Points, first: int, budget: int, read: ReadChunks) -> tuple[int, Pairs]:
        """Pairs of each new point with an earlier one, whether added or among `points`. Adds nothing.

        Takes only as many of the points as `budget` candidates allow, and at least one; gives that count.
        """
        work, taken, pairs = np.zeros(len(points)), len(points), list[Pairs]()
        for found in self._found(points, first, read):
            work += np.bincount(found.owners, found.counts, len(points))
            if (fewer := max(1, int(np.searchsorted(np.cumsum(work), budget, side="right")))) < taken:
                taken, pairs = fewer, [some.before(first + fewer) for some in pairs]
            pairs.append(self._tested(found, points, first, taken))
        left, right, metres = (np.concatenate(column) for column in zip(*pairs, strict=True))
        order = np.argsort(np.maximum(left, right), kind="stable")
        return taken, Pairs(left[order], right[order], metres[order])

    def _found(self, points: Points, first: int, read: ReadChunks) -> Iterator[_Candidates]:
        """One run at a time, so that only one that was evicted is in memory."""
        for side, other in (LEFT, RIGHT), (RIGHT, LEFT):
            ranges, new = self._ranges(points, side), np.flatnonzero(points["side"] == other)
            for run in *self._runs[other], self._run(points[new], first + new):
                yield _candidates(other, run, *ranges)
            if self._evicted[other]:
                own = np.unique(points["time"][points["side"] == side] // self._within)
                near = np.unique(np.concatenate([own - 1, own, own + 1]))
                for evicted in self._evicted[other]:
                    if np.isin(evicted.spans, near // (evicted.span_ms // self._within)).any():
                        held, numbers = read(other, evicted.chunks)
                        timely = np.flatnonzero(np.isin(held["time"] // self._within, near))
                        yield _candidates(other, self._run(held.take(timely), numbers[timely]), *ranges)

    def _run(self, points: Points, numbers: Numbers, chunks: range = range(0)) -> _Run:
        keys = self._key(points["time"], self._grid.row(points["lat"])) + self._grid.column(points["lon"])
        order = np.argsort(keys)
        return _Run(keys[order], numbers[order], points.take(order), int(numbers.max(initial=-1)), chunks)

    def _key(self, times: Numbers, rows: Cells) -> Cells:
        """A period is twice `within` long, so a point's window always lies in two."""
        return (times // (2 * self._within) % _PERIODS << MOST_BITS | rows) << MOST_BITS + 1

    def _ranges(self, points: Points, side: int) -> tuple[Numbers, Cells, Cells]:
        """The ranges of keys that the points of a side must look in, sorted, and whose each is."""
        owners = np.flatnonzero(points["side"] == side)
        cover, times = self._grid.cover(points["lat"][owners], points["lon"][owners]), points["time"][owners]
        east = cover.west + cover.width
        # A cover that crosses the antimeridian is two stretches.
        stretches = (cover.west, east.clip(max=self._grid.columns)), (0 * east, east - self._grid.columns)
        ranges = []
        for edge in times - self._within, times + self._within:
            for up in range(ROWS_TOUCHED):
                key = self._key(edge, cover.bottom + up)
                for start, stop in stretches:
                    there = (cover.bottom + up <= cover.top) & (start < stop)
                    ranges.append((owners[there], (key + start)[there], (key + stop)[there]))
        whose, starts, stops = (np.concatenate(column) for column in zip(*ranges, strict=True))
        order = np.argsort(starts)
        return whose[order], starts[order], stops[order]

    def _tested(self, found: _Candidates, points: Points, first: int, taken: int) -> Pairs:
        counts = np.where(found.owners < taken, found.counts, 0)
        owners = np.repeat(found.owners, counts)
        places = np.repeat(found.starts - (np.cumsum(counts) - counts), counts) + np.arange(len(owners))
        numbers = found.run.numbers[places]
        timely = np.abs(found.run.points["time"][places] - points["time"][owners]) <= self._within
        keep = timely & (numbers > self._forgotten[found.side]) & (numbers < first + owners)
        new, old, numbers = points.take(owners[keep]), found.run.points.take(places[keep]), numbers[keep]
        metres = haversine(new["lat"], new["lon"], old["lat"], old["lon"])
        near, new_is_left = metres <= self._radius, found.side == RIGHT
        if self._one_stream:  # Each record is on both sides: keep one of a pair's two orders.
            near &= np.where(new_is_left, new["origin"] < old["origin"], old["origin"] < new["origin"])
        own = first + owners[keep]
        left, right = np.where(new_is_left, own, numbers), np.where(new_is_left, numbers, own)
        return Pairs(left[near], right[near], metres[near])


def _merged(runs: list[_Run], forgotten: int) -> _Run:
    keys, numbers, points = (np.concatenate([run[column] for run in runs]) for column in range(3))
    live = np.flatnonzero(numbers > forgotten)
    order = live[np.argsort(keys[live], kind="stable")]
    chunks = range(runs[0].chunks.start, runs[-1].chunks.stop)
    return _Run(keys[order], numbers[order], points.take(order), runs[-1].last, chunks)


def _candidates(side: int, run: _Run, owners: Numbers, starts: Cells, stops: Cells) -> _Candidates:
    begins = np.searchsorted(run.keys, starts)
    counts = np.searchsorted(run.keys, stops) - begins
    return _Candidates(side, run, owners[counts > 0], begins[counts > 0], counts[counts > 0])
