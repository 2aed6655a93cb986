"""A worker's place in a stream's consumer group, which decides the slots that are its own."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from headrace.config.settings import Environment
from headrace.core.errors import Refused
from headrace.kafka import clients
from headrace.kafka.errors import translate_error

log = logging.getLogger(__name__)

#: Kafka also fences a worker that has no namesake, when a coordinator's failure leaves the two at odds
#: about its member id. A namesake shows in that it happens so often, in so short a time.
_CLASH_FENCINGS, _CLASH_SECONDS = 3, 60.0


@dataclass(frozen=True, eq=False)
class SlotAssignment:
    """One assignment. Kafka refuses offsets that are sent with `proof` once a later one has been made."""

    slots: frozenset[int]
    proof: Any


class GroupMembership:
    """Subscribes to the inbox alone and fetches nothing.

    No assignor keeps topics of unequal size together, so the group hands out slots and the loop reads their
    inputs with a consumer of its own. That also lets a long restore answer a rebalance.
    """

    def __init__(self, env: Environment, group: str, inbox: str, worker: str) -> None:
        #: None between assignments.
        self.share: SlotAssignment | None = None
        self._env, self._group, self._inbox, self._worker = env, group, inbox, worker
        self._fencings: list[float] = []
        self._consumer = self._join()

    def poll(self, timeout: float = 0) -> None:
        """Follows the group. Never call it inside a transaction."""
        if self._clashes:
            raise Refused(f"another worker is named {self._worker}; give each its own --name")
        try:
            message = self._consumer.poll(timeout)
            error = None if message is None else message.error()
        except KafkaException as failure:
            error = failure.args[0]
        if error is None or error.code() == KafkaError._MAX_POLL_EXCEEDED:
            return
        if error.fatal() or error.code() in (KafkaError._FATAL, KafkaError.FENCED_INSTANCE_ID):
            return self._join_again(error)
        raise translate_error("cannot join the consumer group", error)

    def close(self) -> None:
        """Leaves the group, which a static member does not do by merely closing."""
        if self._clashes:
            return
        with suppress(KafkaException):
            self._consumer.unsubscribe()
            self._consumer.poll(0.1)
        with suppress(KafkaException):
            self._consumer.close()

    @property
    def _clashes(self) -> bool:
        return len(self._fencings) >= _CLASH_FENCINGS

    def _join(self) -> Consumer:
        static = {
            "group.instance.id": self._worker,
            "group.protocol": "classic",
            "partition.assignment.strategy": "range",
        }
        consumer = clients.consumer(self._env, self._group, static)
        consumer.subscribe(
            [self._inbox], on_assign=self._assigned, on_revoke=self._revoked, on_lost=self._revoked
        )
        return consumer

    def _join_again(self, error: KafkaError) -> None:
        """A consumer reports its fatal error once, and is silent from then on."""
        now = time.monotonic()
        self._fencings = [*(one for one in self._fencings if now - one < _CLASH_SECONDS), now]
        with suppress(KafkaException):
            self._consumer.close()
        self.share = None
        if not self._clashes:
            log.warning("%s: joining the group again: %s", self._group, error.str())
            self._consumer = self._join()

    def _assigned(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        consumer.assign([])
        self.share = SlotAssignment(
            frozenset(p.partition for p in partitions), consumer.consumer_group_metadata()
        )

    def _revoked(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self.share = None
