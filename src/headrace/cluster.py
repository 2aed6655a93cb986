"""Public API: an environment's Kafka cluster."""

from headrace.kafka.cluster import Cluster

__all__ = ["Cluster"]
