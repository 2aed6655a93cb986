"""Looking into a stream's quarantine."""

from dataclasses import dataclass
from typing import Any

import msgspec

from headrace.client import headers as h
from headrace.client.catalog import Catalog
from headrace.clock import show_time
from headrace.formats import require_version
from headrace.pipelines.gate.arrivals import FORMAT


@dataclass
class _Group:
    example: str
    oldest: int
    newest: int
    count: int = 0


def list_quarantine(catalog: Catalog, name: str) -> dict[str, Any]:
    """Open records by rule and field, most first. One that broke several rules counts in each group."""
    cluster = catalog.cluster
    topic = cluster.topic(catalog.get(name).topics.quarantine)
    groups: dict[tuple[str, str], _Group] = {}
    open_records = 0
    for message in cluster.read(cluster.spans(topic.partitions)):
        headers: dict[str, Any] = dict(message.headers() or ())
        if h.REPLAY_KEY not in headers:  # A topic that we did not make may hold others' records.
            continue
        require_version(int(headers[h.FORMAT]), FORMAT, f"a record of {topic.name}")
        open_records += 1
        _, time = message.timestamp()
        for violation in msgspec.json.decode(headers[h.VIOLATIONS]):
            group = groups.setdefault(
                (violation["rule"], violation["field"]), _Group(violation["message"], time, time)
            )
            group.count, group.oldest, group.newest = (
                group.count + 1,
                min(group.oldest, time),
                max(group.newest, time),
            )
    return {
        "open": open_records,
        "groups": [
            {
                "rule": rule,
                "field": field,
                "count": group.count,
                "oldest": show_time(group.oldest),
                "newest": show_time(group.newest),
                "example": group.example,
            }
            for (rule, field), group in sorted(groups.items(), key=lambda item: (-item[1].count, item[0]))
        ],
    }
