"""An admin client whose questions outlast a change of leaders, coordinators or brokers."""

import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

from headrace.config.settings import Environment
from headrace.core.errors import ConfigError, HeadraceError
from headrace.kafka import clients
from headrace.kafka.errors import translate_error

_BAD_REQUESTS = (KafkaError.INVALID_CONFIG, KafkaError.POLICY_VIOLATION, KafkaError.TOPIC_EXCEPTION)
_SETTLING = (
    KafkaError._TRANSPORT,
    KafkaError._TIMED_OUT,
    KafkaError._TIMED_OUT_QUEUE,
    KafkaError._DESTROY_BROKER,
    KafkaError._WAIT_COORD,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.UNSTABLE_OFFSET_COMMIT,
)
#: A client younger than this knows the cluster as well as a new one would.
_FRESH_SECONDS = 1.0

T = TypeVar("T")


class AdminAttempt(NamedTuple):
    client: AdminClient
    #: For the request's timeout. It is short at first, which leaves time for another attempt.
    seconds: float


class _AdminConnection(NamedTuple):
    client: AdminClient
    made: float
    #: Its last failure to reach a broker, once it has been polled.
    trouble: list[KafkaError]


class RetryingAdmin:
    """Safe to share between threads.

    librdkafka's client does not ask again by itself, and goes on turning to a leader, coordinator or epoch
    that is gone. So later attempts are made with a new client.
    """

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._current = self._connect()

    def ask(self, question: Callable[[AdminAttempt], T]) -> T:
        """The question may be put several times."""
        deadline, short = time.monotonic() + clients.TIMEOUT, clients.TIMEOUT / 5
        seconds = short
        while True:
            used = self._current
            try:
                return question(AdminAttempt(used.client, seconds))
            except KafkaException as failure:
                # A future and its error's traceback hold each other, and the client with its threads.
                error = failure.with_traceback(None).args[0]
            if error.code() not in _SETTLING or time.monotonic() > deadline:
                raise self._explained(error, used)
            if time.monotonic() - used.made > _FRESH_SECONDS:
                self._replace(used)
            time.sleep(0.05)
            seconds = max(short, deadline - time.monotonic())

    def _connect(self) -> _AdminConnection:
        trouble: list[KafkaError] = []

        def remember(error: KafkaError) -> None:
            if error.code() != KafkaError._ALL_BROKERS_DOWN:
                trouble[:] = [error]

        return _AdminConnection(clients.admin_client(self._env, error_cb=remember), time.monotonic(), trouble)

    def _replace(self, used: _AdminConnection) -> None:
        if self._current is used:
            self._current = self._connect()

    def _explained(self, error: KafkaError, used: _AdminConnection) -> HeadraceError:
        if error.code() in _BAD_REQUESTS:
            return ConfigError(f"Kafka refused the request: {error.str()}")
        if error.code() < 0:  # The client's own error: no broker answered.
            used.client.poll(0)
            error = used.trouble[0] if used.trouble else error
            self._replace(used)
        return translate_error(f"Kafka at {self._env.bootstrap} cannot answer", error)
