"""From what `apply` recorded to the topics that a loop runs on."""

from collections.abc import Mapping

from headrace.client.manifest import Manifest
from headrace.cluster import Cluster, Topic
from headrace.errors import Blocked
from headrace.pipelines.engine.plan import Wiring


def gate_wiring(cluster: Cluster, manifest: Manifest, lifetime_ms: int, *, idle: bool = False) -> Wiring:
    limits, names = manifest.limits, (*manifest.sources, *manifest.topics.internal)
    raw, inbox, journal, ledger = applied_topics(cluster, manifest.topic_ids, *names, idle=idle)
    sizes = limits.validated_bytes, limits.inbox_bytes, limits.quarantine_bytes
    return Wiring(
        group=manifest.group,
        sources=(raw,),
        inbox=inbox._replace(size=manifest.partitions),
        journal=journal,
        ledger=ledger,
        moves=manifest.moves,
        lifetime_ms=lifetime_ms,
        largest_bytes=max(sizes),
        smallest_bytes=min(sizes),
        hops=manifest.partitions + 1,  # A replay may visit every slot, and then go home.
    )


def applied_topics(cluster: Cluster, ids: Mapping[str, str], *names: str, idle: bool = False) -> list[Topic]:
    """Raises Blocked unless each is the very topic that was applied: offsets mean nothing in another.

    For an `idle` loop, an answer that it shares with the others will do.
    """
    found = cluster.recent_topics({name: ids[name] for name in names}) if idle else cluster.topics(names)
    for name in names:
        if name not in found:
            raise Blocked(f"the topic {name} is missing; `headrace apply` makes it anew, empty")
        if found[name].id != ids[name]:
            raise Blocked(f"the topic {name} was deleted and made again; run `headrace apply` to take it on")
    return [found[name] for name in names]
