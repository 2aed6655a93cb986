"""Where a stream's newest records are, by the geohash that the gate gave them."""

from collections import Counter
from contextlib import closing
from typing import Any

import pygeohash

from headrace.client import headers as h
from headrace.client.catalog import Catalog
from headrace.contracts.stream import Stream
from headrace.scans import Scanner

MOST_RECORDS, MOST_CELLS = 2_000, 800


def recent_cells(stream: Stream, catalog: Catalog) -> dict[str, Any]:
    """Ready for JSON. A personal position is not read at all, however coarse its cell would be."""
    if not stream.pipeline.geohash:
        return {"withheld": "no-position", "records": 0, "cells": []}
    if any(version.has_personal_position for version in stream.versions):
        return {"withheld": "personal", "records": 0, "cells": []}
    cluster = catalog.cluster
    spans = cluster.spans(cluster.topic(catalog.reading(stream).topics.validated).partitions)
    with closing(Scanner(cluster.env)) as scanner:
        found = scanner.last(spans, max(1, MOST_RECORDS // len(spans)), wait=False)
    headers, _ = h.read_headers([message for last in found.values() for message in last])
    counts = _coarse([cell for one in headers if (cell := h.text_of(one, h.GEOHASH))])
    return {
        "withheld": None,
        "records": counts.total(),
        "cells": [_cell(*pair) for pair in counts.most_common()],
    }


def _coarse(cells: list[str]) -> Counter[str]:
    """At the finest precision that gives no more cells than a map can show."""
    length = min(map(len, cells), default=0)
    while len(counts := Counter(cell[:length] for cell in cells)) > MOST_CELLS and length > 1:
        length -= 1
    return counts


def _cell(name: str, count: int) -> dict[str, Any]:
    lat, lon, up, across = pygeohash.decode_exactly(name)
    return {
        "geohash": name,
        "count": count,
        "south": lat - up,
        "north": lat + up,
        "west": lon - across,
        "east": lon + across,
    }
