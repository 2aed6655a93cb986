"""Whether topics would outlast the loss of a broker."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from confluent_kafka import TopicCollection

from headrace import kafka
from headrace.cluster import IN_SYNC, REPLICAS, Cluster
from headrace.errors import Unreachable
from headrace.ops.doctor.findings import Level, Note, Notes, some

_KAFKAS_OWN = ("__consumer_offsets", "__transaction_state")
_REVIVE = "bring the missing brokers back, or wait until they have caught up"


class Copies(NamedTuple):
    """Of a topic's worst partition."""

    replicas: int
    in_sync: int
    #: min.insync.replicas.
    needed: int


def read_copies(cluster: Cluster, configs: Mapping[str, Mapping[str, str]]) -> dict[str, Copies]:
    """Of the topics in `configs`, and of Kafka's own where the login may see them."""
    found = {name: _copies(cluster, name, config) for name, config in configs.items()}
    for name in _KAFKAS_OWN:
        with suppress(Unreachable):
            found[name] = _copies(cluster, name, cluster.config(name))
    return found


def _copies(cluster: Cluster, name: str, config: Mapping[str, str]) -> Copies:
    names = TopicCollection([name])
    topic = cluster.ask(
        lambda admin: admin.describe_topics(names, request_timeout=kafka.TIMEOUT)[name].result()
    )
    return Copies(
        min(len(one.replicas) for one in topic.partitions),
        min(len(one.isr) if one.leader and one.leader.id >= 0 else 0 for one in topic.partitions),
        int(config.get("min.insync.replicas", 1)),
    )


def check_replication(copies: Mapping[str, Copies], brokers: int) -> Notes:
    alike = defaultdict(list)
    for name, one in copies.items():
        for fault in _faults(one, brokers):
            alike[fault].append(name)
    for (level, what, fix), names in alike.items():
        yield Note(level, f"{some(names)}: {what}", fix)


def _faults(copies: Copies, brokers: int) -> Iterator[tuple[Level, str, str]]:
    replicas, in_sync, needed = copies
    if replicas < REPLICAS <= brokers:
        fix = f"give each partition {REPLICAS} replicas with kafka-reassign-partitions"
        yield "error", f"replication {replicas}, though the cluster has {brokers} brokers", fix
    elif replicas < REPLICAS:
        fix = f"for production, run {REPLICAS} brokers or more"
        yield "warning", f"replication {replicas}, so the loss of a broker stops or loses them", fix
    if needed < IN_SYNC and replicas >= REPLICAS:
        fix = f"set min.insync.replicas={IN_SYNC} with kafka-configs"
        yield "error", f"min.insync.replicas={needed}, so a commit may rest on one disk", fix
    elif needed >= replicas >= REPLICAS or needed > replicas:
        fix = f"set min.insync.replicas={min(IN_SYNC, replicas)} with kafka-configs"
        yield "warning", f"min.insync.replicas={needed} of {replicas} replicas, which spares no broker", fix
    if in_sync < min(needed, replicas):
        yield "error", f"{in_sync} of {replicas} replicas in sync, so writes are refused", _REVIVE
    elif in_sync < replicas:
        yield "warning", f"{in_sync} of {replicas} replicas in sync", _REVIVE
