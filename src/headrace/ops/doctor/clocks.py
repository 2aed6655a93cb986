"""Whether clocks agree. Windows and freshness compare the brokers' stamps with a worker's time."""

from collections.abc import Iterator
from contextlib import closing, suppress

from headrace import kafka
from headrace.clock import now_ms
from headrace.cluster import Cluster
from headrace.errors import Unreachable
from headrace.formats import load_json
from headrace.ops.doctor.findings import Note, or_else
from headrace.pipelines.ledger import VERSION, Entry
from headrace.pipelines.limits.connection import Connection
from headrace.scans import Scanner

_TOLERANCE_MS = 5_000
_FIX = "keep the clocks of all these hosts in step, with NTP"


def check_clocks(cluster: Cluster, ledgers: list[str]) -> list[Note]:
    leads = [*_by_redis(cluster.env.redis), *_by_ledgers(cluster, ledgers)]
    if not leads:
        return [Note("skipped", "no other clock can be read yet", "run a worker, then ask again")]
    worst = {(one, other): lead for one, other, lead in sorted(leads, key=lambda found: found[2])}
    notes = [
        Note("warning", f"the clock of {one} is {lead / 1_000:,.0f} s ahead of {other}", _FIX)
        for (one, other), lead in worst.items()
        if lead > _TOLERANCE_MS
    ]
    whose = ", ".join(sorted({name for pair in worst for name in pair}))
    return or_else(notes, f"no skew above {_TOLERANCE_MS // 1_000} s shows among {whose}")


def _by_redis(url: str | None) -> Iterator[tuple[str, str, float]]:
    """Yields how far one clock is ahead of another, at least."""
    if url:
        with suppress(Unreachable):
            before, (seconds, micros) = now_ms(), Connection(url).call("TIME")
            theirs = seconds * 1_000 + micros / 1_000
            yield "Redis", "this machine", theirs - now_ms()
            yield "this machine", "Redis", before - theirs


def _by_ledgers(cluster: Cluster, names: list[str]) -> Iterator[tuple[str, str, float]]:
    """An entry holds its worker's time, and the broker stamps it within the transaction."""
    spans = cluster.spans([p for topic in cluster.topics(names).values() for p in topic.partitions])
    with closing(Scanner(cluster.env)) as scanner:
        found = scanner.last(spans, 1, wait=False) if any(spans.values()) else {}
    for partition, messages in found.items():
        for message in messages:
            entry, stamp = load_json(message.value(), Entry, VERSION, str(partition)), message.timestamp()[1]
            yield "Kafka", "this machine", stamp - now_ms()
            yield (
                "Kafka",
                f"the worker {entry.worker}",
                stamp - entry.time - kafka.transaction_timeout(cluster.env),
            )
            yield f"the worker {entry.worker}", "Kafka", entry.time - stamp
