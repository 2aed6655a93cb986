"""The monitor's topics: `headrace.health` for everyone, and `headrace.monitor` for what it remembers."""

import msgspec
from confluent_kafka import KafkaException

from headrace import kafka
from headrace.client import health
from headrace.client.health import Health, compacted, health_topic
from headrace.client.sizes import LARGEST_BYTES
from headrace.cluster import Cluster
from headrace.errors import Unreachable
from headrace.formats import load_json
from headrace.ops.monitor.acks import acks_topic
from headrace.ops.monitor.memory import VERSION, Memory


def memory_topic(cluster: Cluster) -> str:
    return f"{cluster.env.prefix}headrace.monitor"


def monitor_topics(cluster: Cluster) -> list[tuple[str, int, dict[str, str]]]:
    roomy = {**health.CONFIG, "max.message.bytes": str(LARGEST_BYTES)}
    return [
        (health_topic(cluster), 1, health.CONFIG),
        (memory_topic(cluster), 1, roomy),
        (acks_topic(cluster), 1, health.CONFIG),
    ]


class Voice:
    """The right to speak for a stream. Taking it fences whoever had it. After Unreachable, take it anew."""

    def __init__(self, cluster: Cluster, stream: str) -> None:
        self._key, env = stream.encode(), cluster.env
        self._topics = [cluster.topic(name).name for name in (health_topic(cluster), memory_topic(cluster))]
        identity = f"{env.prefix}headrace.monitor.{stream}"
        self._producer = kafka.producer(
            env, {"transactional.id": identity, "message.max.bytes": LARGEST_BYTES}
        )
        try:
            self._producer.init_transactions(3 * kafka.TIMEOUT)
        except KafkaException as error:
            raise Unreachable(f"the monitor cannot start to write: {error.args[0].str()}") from None
        topic = memory_topic(cluster)
        kept = [one.value() for one in compacted(cluster, topic, wait=True) if one.key() == self._key]
        self.memory = load_json(kept[-1], Memory, VERSION, f"{stream} in {topic}") if kept else Memory()

    def say(self, health: Health, memory: Memory) -> None:
        try:
            self._producer.begin_transaction()
            for topic, record in zip(self._topics, (health, memory), strict=True):
                self._producer.produce(topic, msgspec.json.encode(record), self._key, 0)
            self._producer.commit_transaction(kafka.TIMEOUT)
        except KafkaException as error:
            raise Unreachable(f"the monitor cannot write: {error.args[0].str()}") from None
        self.memory = memory
