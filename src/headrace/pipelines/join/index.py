"""Finding, among a slot's points, those that are near a new one in space and time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from headrace.core.geo import EARTH_METRES, haversine
from headrace.pipelines.join.points import LEFT, POINT, RIGHT, Points

Degrees = NDArray[np.float64]
Cells = NDArray[np.int64]
Numbers = NDArray[np.int64]

MOST_BITS = 21
#: A circle touches at most this many rows.
ROWS_TOUCHED = 3
#: The cover reaches a little past the radius, so that rounding never loses a pair.
_SLACK = 1.001

#: Periods wrap around in a key. That only lets through a few more candidates, which the exact test drops.
_PERIODS = 1 << 19
#: A point in a run: its key, its number and itself.
POINT_BYTES = 16 + POINT.itemsize
#: In points. A run must be quick to read again, and a side that holds few is not worth evicting.
LONGEST_RUN, SHORTEST_EVICTED = 2**17, 2**12
_MOST_SPANS = 256

#: Gives the points, and their numbers, of those of a side's chunks that are still held.
ReadChunks = Callable[[int, range], tuple[Points, Numbers]]


class CircleCover(NamedTuple):
    """For each position: the rows from `top` to `bottom`, and `width` columns eastwards from `west`."""

    bottom: Cells
    top: Cells
    west: Cells
    width: Cells


@dataclass(frozen=True)
class GeoGrid:
    """Geohash cells as rows and columns.

    A geohash of 2n + 1 bits is a row of n bits interleaved with a column of n + 1. Kept apart, neighbouring
    cells of a row are one range of numbers, however many the latitude calls for.
    """

    bits: int
    #: The radius, as an angle in degrees.
    reach: float

    @classmethod
    def for_radius(cls, metres: float) -> Self:
        """The finest grid whose cells are at least as tall as the radius."""
        reach = math.degrees(max(metres, 1) * _SLACK / EARTH_METRES)
        return cls(min(MOST_BITS, math.floor(math.log2(180 / reach / _SLACK))), reach)

    @property
    def columns(self) -> int:
        return 2 << self.bits

    def row(self, lats: Degrees) -> Cells:
        return self._steps(lats + 90).clip(0, (1 << self.bits) - 1)

    def column(self, lons: Degrees) -> Cells:
        return self._steps(lons + 180) % self.columns

    def cover(self, lats: Degrees, lons: Degrees) -> CircleCover:
        """A circle is widest in longitude where meridians touch it. One around a pole meets them all."""
        sine = math.sin(math.radians(self.reach)) / np.cos(np.radians(lats))
        aside = np.where(np.abs(lats) + self.reach < 90, np.degrees(np.arcsin(sine.clip(0, 1))), 180)
        west, east = self._steps(lons + 180 - aside), self._steps(lons + 180 + aside)
        width = (east - west + 1).clip(max=self.columns)
        return CircleCover(
            self.row(lats - self.reach), self.row(lats + self.reach), west % self.columns, width
        )

    def _steps(self, degrees: Degrees) -> Cells:
        return np.floor(degrees * ((1 << self.bits) / 180)).astype(np.int64)


class PointPairs(NamedTuple):
    """The numbers of the two points of each pair, and how far apart they are."""

    left: Numbers
    right: Numbers
    metres: NDArray[np.float64]

    def before(self, number: int) -> "PointPairs":
        """Those whose points both have a lower number."""
        keep = np.maximum(self.left, self.right) < number
        return PointPairs(self.left[keep], self.right[keep], self.metres[keep])


class _PointRun(NamedTuple):
    """Points of one side, sorted by period, row and column."""

    keys: Cells
    numbers: Numbers
    points: Points
    #: Its highest number, and the chunks of the window store that it came from.
    last: int
    chunks: range


class _EvictedRun(NamedTuple):
    """What is remembered of a run that is only on disk: the spans of time in which it has points."""

    span_ms: int
    spans: Numbers
    last: int
    chunks: range


class _CandidateRanges(NamedTuple):
    """Ranges of a run, each to be tested against its owner, which is one of the new points."""

    side: int
    run: _PointRun
    owners: Numbers
    starts: Numbers
    counts: Numbers


class ProximityIndex:
    """A slot's points, numbered as they were added, in sorted runs that are merged as in an LSM tree.

    The oldest runs are evicted when memory is short, and read again by a search that is near them in time.
    """

    def __init__(self, radius: float, within_ms: int, self_join: bool) -> None:
        self._radius, self._within, self._self_join = radius, within_ms, self_join
        self._grid = GeoGrid.for_radius(radius)
        self._runs: tuple[list[_PointRun], list[_PointRun]] = [], []
        self._evicted: tuple[list[_EvictedRun], list[_EvictedRun]] = [], []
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
            self._evicted[side].append(_EvictedRun(span_ms, spans, run.last, run.chunks))

    def forget_through(self, side: int, number: int) -> None:
        """Drops the points up to that number. Their memory is freed when their run is merged or empty."""
        self._forgotten[side] = number
        self._runs[side][:] = [run for run in self._runs[side] if run.last > number]
        self._evicted[side][:] = [run for run in self._evicted[side] if run.last > number]

    def search(self, points: Points, first: int, budget: int, read: ReadChunks) -> tuple[int, PointPairs]:
        """Pairs of each new point with an earlier one, whether added or among `points`. Adds nothing.

        Takes only as many of the points as `budget` candidates allow, and at least one; gives that count.
        """
        work, taken, pairs = np.zeros(len(points)), len(points), list[PointPairs]()
        for found in self._candidates(points, first, read):
            work += np.bincount(found.owners, found.counts, len(points))
            if (fewer := max(1, int(np.searchsorted(np.cumsum(work), budget, side="right")))) < taken:
                taken, pairs = fewer, [some.before(first + fewer) for some in pairs]
            pairs.append(self._test(found, points, first, taken))
        left, right, metres = (np.concatenate(column) for column in zip(*pairs, strict=True))
        order = np.argsort(np.maximum(left, right), kind="stable")
        return taken, PointPairs(left[order], right[order], metres[order])

    def _candidates(self, points: Points, first: int, read: ReadChunks) -> Iterator[_CandidateRanges]:
        """Lazily, so that at most one evicted run is back in memory."""
        for side, other in (LEFT, RIGHT), (RIGHT, LEFT):
            ranges, new = self._ranges(points, side), np.flatnonzero(points["side"] == other)
            for run in *self._runs[other], self._run(points[new], first + new):
                yield _look_up(other, run, *ranges)
            if self._evicted[other]:
                own = np.unique(points["time"][points["side"] == side] // self._within)
                near = np.unique(np.concatenate([own - 1, own, own + 1]))
                for evicted in self._evicted[other]:
                    if np.isin(evicted.spans, near // (evicted.span_ms // self._within)).any():
                        held, numbers = read(other, evicted.chunks)
                        timely = np.flatnonzero(np.isin(held["time"] // self._within, near))
                        yield _look_up(other, self._run(held.take(timely), numbers[timely]), *ranges)

    def _run(self, points: Points, numbers: Numbers, chunks: range = range(0)) -> _PointRun:
        keys = self._key(points["time"], self._grid.row(points["lat"])) + self._grid.column(points["lon"])
        order = np.argsort(keys)
        return _PointRun(
            keys[order], numbers[order], points.take(order), int(numbers.max(initial=-1)), chunks
        )

    def _key(self, times: Numbers, rows: Cells) -> Cells:
        """A period is twice `within` long, so a point's window always lies in two."""
        return (times // (2 * self._within) % _PERIODS << MOST_BITS | rows) << MOST_BITS + 1

    def _ranges(self, points: Points, side: int) -> tuple[Numbers, Cells, Cells]:
        """The key ranges to search for a side's points, sorted: each one's point, start and stop."""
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

    def _test(self, found: _CandidateRanges, points: Points, first: int, taken: int) -> PointPairs:
        counts = np.where(found.owners < taken, found.counts, 0)
        owners = np.repeat(found.owners, counts)
        places = np.repeat(found.starts - (np.cumsum(counts) - counts), counts) + np.arange(len(owners))
        numbers = found.run.numbers[places]
        timely = np.abs(found.run.points["time"][places] - points["time"][owners]) <= self._within
        keep = timely & (numbers > self._forgotten[found.side]) & (numbers < first + owners)
        new, old, numbers = points.take(owners[keep]), found.run.points.take(places[keep]), numbers[keep]
        metres = haversine(new["lat"], new["lon"], old["lat"], old["lon"])
        near, new_is_left = metres <= self._radius, found.side == RIGHT
        if self._self_join:  # Each record is on both sides: keep one of a pair's two orders.
            near &= np.where(new_is_left, new["origin"] < old["origin"], old["origin"] < new["origin"])
        own = first + owners[keep]
        left, right = np.where(new_is_left, own, numbers), np.where(new_is_left, numbers, own)
        return PointPairs(left[near], right[near], metres[near])


def _merged(runs: list[_PointRun], forgotten: int) -> _PointRun:
    keys, numbers, points = (np.concatenate([run[column] for run in runs]) for column in range(3))
    live = np.flatnonzero(numbers > forgotten)
    order = live[np.argsort(keys[live], kind="stable")]
    chunks = range(runs[0].chunks.start, runs[-1].chunks.stop)
    return _PointRun(keys[order], numbers[order], points.take(order), runs[-1].last, chunks)


def _look_up(side: int, run: _PointRun, owners: Numbers, starts: Cells, stops: Cells) -> _CandidateRanges:
    begins = np.searchsorted(run.keys, starts)
    counts = np.searchsorted(run.keys, stops) - begins
    return _CandidateRanges(side, run, owners[counts > 0], begins[counts > 0], counts[counts > 0])
