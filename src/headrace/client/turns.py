"""Read-modify-write on a topic, safe across processes and hosts.

All writers of the audit log and the catalog share one transactional id. Taking it fences the writer before,
and ends its transaction. So if a writer commits, what it read after taking the id was still the latest.
"""

import random
import time
from collections.abc import Callable
from contextlib import suppress

from confluent_kafka import KafkaError, KafkaException

from headrace import kafka
from headrace.errors import Unreachable
from headrace.governance.chain import LARGEST
from headrace.settings import Environment

MESSAGE_BYTES = LARGEST + 2**16
PATIENCE = 60.0

_SETTINGS = {
    "message.max.bytes": MESSAGE_BYTES,
    "retry.backoff.ms": 10,
    "linger.ms": 0,
    "transaction.timeout.ms": 10_000,
}
_FORBIDDEN = KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED, KafkaError.TOPIC_AUTHORIZATION_FAILED

NextValue = Callable[[], bytes | None]


def write_in_turn(env: Environment, topic: str, key: bytes | None, next_value: NextValue) -> bytes | None:
    """Writes what `next_value` gives to partition 0, with no other write between its call and that.

    `next_value` reads the topic afresh, and gives None if there is nothing to write. It is called several
    times, also after a commit whose outcome is unknown. It may raise, and must not write in turn itself.
    Gives the value if this call is known to have written it. Raises Unreachable.
    """
    deadline, pause = time.monotonic() + PATIENCE, 0.1
    while next_value():
        try:
            return _attempt(env, topic, key, next_value)
        except KafkaException as failure:
            error = failure.args[0]
        if error.code() in _FORBIDDEN:
            raise Unreachable(f"cannot write to {topic}: {error.str()}; grant what `headrace acls` prints")
        if time.monotonic() > deadline:
            raise Unreachable(f"cannot write to {topic}: {error.str()}")
        time.sleep(random.uniform(0, pause := min(2 * pause, 3.0)))
    return None


def _attempt(env: Environment, topic: str, key: bytes | None, next_value: NextValue) -> bytes | None:
    producer = kafka.producer(env, {**_SETTINGS, "transactional.id": f"{env.prefix}headrace.audit"})
    producer.list_topics(topic, kafka.TIMEOUT)
    producer.init_transactions(kafka.TIMEOUT)
    if not (value := next_value()):
        return None
    try:
        producer.begin_transaction()
        producer.produce(topic, value, key, partition=0)
        producer.commit_transaction(kafka.TIMEOUT)
    except KafkaException:
        with suppress(KafkaException):
            producer.abort_transaction(2)
        raise
    return value
