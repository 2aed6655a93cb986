"""A worker's place in a stream's consumer group, which decides the slots that are its own."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from headrace import kafka
from headrace.errors import Refused, Unreachable
from headrace.settings import Environment


@dataclass(frozen=True, eq=False)
class Share:
    """One assignment. Kafka refuses offsets that are sent with `proof` once a later one has been made."""

    slots: frozenset[int]
    proof: Any


class Membership:
    """Subscribes to the inbox alone and fetches nothing.

    No assignor keeps topics of unequal size together, so the group hands out slots and the loop reads their
    inputs with a consumer of its own. That also lets a long restore answer a rebalance.
    """

    def __init__(self, env: Environment, group: str, inbox: str, worker: str) -> None:
        #: None between assignments.
        self.share: Share | None = None
        self._worker = worker
        self._consumer = kafka.consumer(
            env,
            group,
            {
                "group.instance.id": worker,
                "group.protocol": "classic",
                "partition.assignment.strategy": "range",
            },
        )
        self._consumer.subscribe(
            [inbox], on_assign=self._assigned, on_revoke=self._revoked, on_lost=self._revoked
        )

    def poll(self, timeout: float = 0) -> None:
        """Follows the group. Never call it inside a transaction."""
        message = self._consumer.poll(timeout)
        if message is None or (error := message.error()) is None:
            return
        if error.code() in (KafkaError._FATAL, KafkaError.FENCED_INSTANCE_ID):
            raise Refused(f"another worker is named {self._worker}; give each its own --name ({error.str()})")
        if error.code() != KafkaError._MAX_POLL_EXCEEDED:
            raise Unreachable(f"cannot join the consumer group: {error.str()}")

    def close(self) -> None:
        """Leaves the group, which a static member does not do by merely closing."""
        with suppress(KafkaException):
            self._consumer.unsubscribe()
            self._consumer.poll(0.1)
        with suppress(KafkaException):
            self._consumer.close()

    def _assigned(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        consumer.assign([])
        self.share = Share(frozenset(p.partition for p in partitions), consumer.consumer_group_metadata())

    def _revoked(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self.share = None
