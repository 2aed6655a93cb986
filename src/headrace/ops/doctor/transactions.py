"""Whether transactions would work, found out without beginning one.

Taking a transactional id fences whoever has it. So we ask for it with a timeout that no broker grants: Kafka
checks the right to the id first, then refuses the timeout, and only after that would touch the id.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import ConfigResource

from headrace import kafka
from headrace.client.catalog import Catalog
from headrace.cluster import Cluster
from headrace.errors import Unreachable
from headrace.ops.acls.grants import Grants
from headrace.ops.acls.resources import PROBE_ID
from headrace.ops.doctor.findings import Note, Notes

_NEVER_GRANTED = 2**31 - 1
_FIX = (
    "see the brokers' logs; transaction.state.log.replication.factor and transaction.state.log.min.isr "
    "must not exceed the number of brokers"
)


def check_transactions(cluster: Cluster, needed: Grants, broker: int, fix: str) -> Notes:
    """An id that nobody uses goes first. It shows whether this cluster refuses as Kafka does."""
    probe = cluster.env.prefix + PROBE_ID
    first = _refusal(cluster, probe)
    if first is None:
        message = "transactions start, and the rights to their ids cannot be tried without fencing a worker"
        yield Note("skipped", message, "compare `kafka-acls --list` with `headrace acls`")
    elif first.code() != KafkaError.INVALID_TRANSACTION_TIMEOUT:
        yield _fault(probe, first, fix)
    else:
        ids = [one.name for one in needed if one.type == "transactional-id" and one.name != probe]
        with ThreadPoolExecutor(8) as pool:
            for name, refusal in zip(ids, pool.map(lambda name: _refusal(cluster, name), ids), strict=True):
                if refusal and refusal.code() != KafkaError.INVALID_TRANSACTION_TIMEOUT:
                    yield _fault(name, refusal, fix)
    yield from _timeout(cluster, broker)


def _refusal(cluster: Cluster, name: str) -> KafkaError | None:
    settings = {"transactional.id": name, "transaction.timeout.ms": _NEVER_GRANTED, "retry.backoff.ms": 10}
    producer = kafka.producer(cluster.env, settings)
    try:
        producer.list_topics(Catalog(cluster).topic, kafka.TIMEOUT)  # Spares a wait for the first connection.
        producer.init_transactions(kafka.TIMEOUT)
    except KafkaException as failure:
        error: KafkaError = failure.args[0]
        return error
    return None


def _fault(name: str, error: KafkaError, fix: str) -> Note:
    if error.code() == KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED:
        return Note("error", f"the login lacks Write on the transactional id {name}", fix)
    return Note("error", f"no coordinator serves the transactional id {name}: {error.str()}", _FIX)


def _timeout(cluster: Cluster, broker: int) -> Notes:
    """Silent unless the login may read a broker's settings, which no role needs."""
    resource = ConfigResource(ConfigResource.Type.BROKER, str(broker))
    ours = kafka.transaction_timeout(cluster.env)
    with suppress(Unreachable, KeyError):
        settings = cluster.ask(
            lambda admin: admin.describe_configs([resource], request_timeout=kafka.TIMEOUT)[resource].result()
        )
        if (most := int(settings["transaction.max.timeout.ms"].value)) < ours:
            message = f"transactions ask for {ours:,} ms, and the brokers grant {most:,} at most"
            fix = (
                "lower producer.transaction.timeout.ms in headrace.toml, or raise transaction.max.timeout.ms"
            )
            yield Note("error", message, fix)
