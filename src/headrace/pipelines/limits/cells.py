"""A batch's claims as the script takes them: each bucket of each window once, under a secret hash."""

from collections.abc import Sequence
from hashlib import blake2s
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.contracts.limits import RateLimit
from headrace.pipelines.limits.claims import Shortage


class Cells:
    """Places count from 1, as in Lua, and 0 is none."""

    def __init__(self, secret: str, began: int, settled: int, now: int) -> None:
        self.names: list[str] = []
        self.windows: list[dict[str, int]] = []
        self.buckets: list[str] = []
        self.limits: list[dict[str, Any]] = []
        self._mosts: list[int] = []
        self._secret, self._began, self._settled, self._now = secret.encode(), began, settled, now

    def add(self, limit: RateLimit, times: NDArray[np.int64], buckets: Sequence[bytes | None]) -> None:
        known: dict[bytes | None, int] = {None: 0}
        codes = np.array([known.setdefault(bucket, len(known)) for bucket in buckets])
        hashes = [blake2s(self._secret + (one or b""), digest_size=10).hexdigest() for one in known]
        applies = codes > 0
        ends, windows = np.unique(self._window_ends(limit, times[applies]), return_inverse=True)
        pairs, places = np.unique(windows * len(known) + codes[applies], return_inverse=True)
        first = len(self.buckets) + 1
        edges = (first + np.searchsorted(pairs, np.arange(len(ends) + 1) * len(known))).tolist()
        for end, start, stop in zip(ends.tolist(), edges, edges[1:], strict=False):
            self.names.append(f"{limit.counter}:{end}")
            self.windows.append({"due": max(end, self._began), "first": start, "last": stop - 1})
        self.buckets += map(hashes.__getitem__, (pairs % len(known)).tolist())
        codes[applies] = first + places
        self._mosts += [limit.limit] * len(pairs)
        self.limits.append({"most": limit.limit, "cells": codes.tolist()})

    def shortage(self, counts: list[int], free: list[int]) -> Shortage:
        """From the script's reply: each cell's count, and the claims that were charged before."""
        cells = [np.array(limit["cells"], np.intp) for limit in self.limits]
        for own in cells:
            own[free] = 0
        return Shortage(cells, np.append(len(cells[0]), np.subtract(self._mosts, counts).clip(0)))

    def _window_ends(self, limit: RateLimit, times: NDArray[np.int64]) -> NDArray[np.int64]:
        """A time whose window was dropped is no time of arrival, so the present stands in for it."""
        length = limit.window_ms
        present = (max(self._now, self._settled) // length + 1) * length
        ends = (times // length + 1) * length
        return np.where(limit.throttles | (np.maximum(ends, self._began) <= self._settled), present, ends)
