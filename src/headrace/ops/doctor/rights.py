"""Whether the login has a role's rights on topics and groups, by the broker's own account."""

from collections.abc import Iterator
from typing import Any

from confluent_kafka import KafkaError, TopicCollection
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from headrace import kafka
from headrace.cluster import Cluster
from headrace.ops.acls.grants import Grants
from headrace.ops.acls.resources import Resource
from headrace.ops.doctor.findings import Note, Notes

_DENIED = KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.GROUP_AUTHORIZATION_FAILED
_ABSENT = KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.GROUP_ID_NOT_FOUND
_ASKING: dict[str, Any] = {"include_authorized_operations": True}


def check_rights(cluster: Cluster, needed: Grants, fix: str) -> Notes:
    """Of a topic that is not there yet, Kafka tells only Describe and Create."""
    for resource, lacking in cluster.ask(lambda admin: list(_lacking(admin, needed))):
        if lacking:
            message = f"the login lacks {', '.join(sorted(lacking))} on the {resource.type} {resource.name}"
            yield Note("error", message, fix)


def _lacking(admin: AdminClient, needed: Grants) -> Iterator[tuple[Resource, set[str]]]:
    topics, groups = ([one.name for one in needed if one.type == kind] for kind in ("topic", "group"))
    answers = {
        "topic": admin.describe_topics(TopicCollection(topics), request_timeout=kafka.TIMEOUT, **_ASKING),
        "group": admin.describe_consumer_groups(groups, request_timeout=kafka.TIMEOUT, **_ASKING),
    }
    for resource, operations in needed.items():
        if resource.type in answers:
            answer = answers[resource.type][resource.name]
            if _code(answer) in _DENIED:
                yield resource, operations
            elif _code(answer) not in _ABSENT:
                told = answer.result().authorized_operations or ()
                allowed = {one.name.title().replace("_", "") for one in told}
                yield resource, operations - allowed if told else set()
            elif "Create" in operations and not _may_create(admin, resource.name):
                yield resource, {"Create"}


def _may_create(admin: AdminClient, name: str) -> bool:
    answers = admin.create_topics([NewTopic(name, 1)], validate_only=True, request_timeout=kafka.TIMEOUT)
    return _code(answers[name]) not in _DENIED


def _code(answer: Any) -> int | None:
    failure = answer.exception()
    return failure and failure.args[0].code()  # type: ignore[no-any-return]
