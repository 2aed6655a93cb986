"""What still depends on a stream's previous major version."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from headrace.client.manifest import Retiring
from headrace.clock import now_ms, show_time
from headrace.contracts.pipeline import end_of
from headrace.pipelines.gate.counting import WRITER
from headrace.pipelines.ledger import OTHER, Totals, newest_key


def retirement(old: Retiring, topic: str, consumers: Mapping[str, Any], totals: Totals) -> dict[str, Any]:
    """Ready for JSON. The writer that was heard from last comes first."""
    return {
        "version": old.major,
        "retires": old.retires.isoformat(),
        "retired": now_ms() >= end_of(old.retires),
        "topic": topic,
        "writers": sorted(_writers(old.major, totals), key=lambda one: one["last"], reverse=True),
        "consumers": consumers,
    }


def _writers(major: int, totals: Totals) -> Iterator[dict[str, Any]]:
    for label, counts in totals.by.get(WRITER, {}).items():
        if label != OTHER:
            written, producer, build = msgspec.json.decode(label)
            if written == major:
                last = show_time(totals.newest.get(newest_key(WRITER, label), 0))
                yield {"producer": producer, "build": build, "records": counts["received"], "last": last}
