"""Which of Kafka's errors are outages, and which last until a person acts."""

from confluent_kafka import KafkaError

from headrace.core.errors import Blocked, Unreachable

_DENIED = frozenset(
    {
        KafkaError._AUTHENTICATION,
        KafkaError._SSL,
        KafkaError.SASL_AUTHENTICATION_FAILED,
        KafkaError.UNSUPPORTED_SASL_MECHANISM,
        KafkaError.CLUSTER_AUTHORIZATION_FAILED,
        KafkaError.GROUP_AUTHORIZATION_FAILED,
        KafkaError.TOPIC_AUTHORIZATION_FAILED,
        KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    }
)
_LASTING = frozenset(
    {
        # A topic that is gone.
        KafkaError._UNKNOWN_TOPIC,
        KafkaError._UNKNOWN_PARTITION,
        KafkaError.UNKNOWN_TOPIC_OR_PART,
        KafkaError.TOPIC_EXCEPTION,
        # A record that its topic refuses, or that the client cannot read.
        KafkaError.MSG_SIZE_TOO_LARGE,
        KafkaError.RECORD_LIST_TOO_LARGE,
        KafkaError.INVALID_RECORD,
        KafkaError.INVALID_TIMESTAMP,
        KafkaError.POLICY_VIOLATION,
        KafkaError.UNSUPPORTED_COMPRESSION_TYPE,
        KafkaError._BAD_COMPRESSION,
        # A client's setting that the brokers refuse.
        KafkaError._INVALID_ARG,
        KafkaError.INVALID_TRANSACTION_TIMEOUT,
        KafkaError.INVALID_SESSION_TIMEOUT,
        KafkaError.INCONSISTENT_GROUP_PROTOCOL,
        KafkaError.GROUP_MAX_SIZE_REACHED,
    }
)


def translate_error(what: str, error: KafkaError) -> Unreachable:
    """The error to raise when `what` failed: Blocked if trying again cannot help."""
    if error.code() in _DENIED:
        return Blocked(
            f"{what}: {error.str().rstrip('.')}; `headrace doctor` checks the login and its rights"
        )
    return (Blocked if error.code() in _LASTING else Unreachable)(f"{what}: {error.str()}")
