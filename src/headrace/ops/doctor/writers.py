"""Whether anyone but workers may write the topics that decide a rollout: ledgers and acknowledgements."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from confluent_kafka import TopicCollection
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ConfigResource,
    ResourcePatternType,
    ResourceType,
)

from headrace import kafka
from headrace.client.workspace import Workspace
from headrace.cluster import Cluster
from headrace.ops.acls.resources import resources
from headrace.ops.doctor.findings import Note, Notes, some

_EVERYONE = "User:*"
_HARM = "and so pass or fail a rollout"
_REMOVE = "take that right away with `kafka-acls --remove`; only the role `worker` needs it"


def check_writers(cluster: Cluster, workspace: Workspace, role: str) -> Notes:
    """Judges this login by the broker's own account, and all others by the ACLs if it may list those."""
    named = list(resources(workspace, cluster.env.prefix))
    topics = [one.name for kind, one in named if kind in ("ledger", "monitor")]
    groups = [one.name for kind, one in named if kind == "loop-group"]
    described = cluster.ask(
        lambda admin: admin.describe_cluster(
            include_authorized_operations=True, request_timeout=kafka.TIMEOUT
        ).result()
    )
    rights, broker = described.authorized_operations or (), described.nodes[0].id
    if AclOperation.DESCRIBE_CONFIGS in rights and cluster.ask(partial(_lacks_authorizer, broker=broker)):
        yield Note(
            "warning" if cluster.env.name == "local" else "error",
            f"Kafka has no authorizer, so any client may write {some(topics)}, {_HARM}",
            "set authorizer.class.name on the brokers, and grant what `headrace acls` prints for each role",
        )
        return
    if role != "worker" and (own := cluster.ask(partial(_writable, topics=topics))):
        yield Note("error", f"this {role}'s login may write {some(own)}, {_HARM}", _REMOVE)
    if AclOperation.DESCRIBE in rights:
        yield from judge_writers(cluster.ask(_list_acls), topics, groups)
    else:
        yield Note(
            "skipped",
            f"this login may not list ACLs, so who else may write {some(topics)} is not known",
            "ask again with a login that has Describe on the cluster",
        )


def judge_writers(acls: list[AclBinding], topics: list[str], groups: list[str]) -> Notes:
    """A principal counts as a worker if it may join the consumer group of a stream or join."""
    workers = {one for name in groups for one in _allowed(acls, ResourceType.GROUP, name, AclOperation.READ)}
    writers = {name: _allowed(acls, ResourceType.TOPIC, name, AclOperation.WRITE) for name in topics}
    everyone = sorted({one for ones in writers.values() for one in ones})
    strangers = [one for one in everyone if one == _EVERYONE or one not in workers]
    for principal in strangers:
        theirs = [name for name in topics if principal in writers[name]]
        yield Note("error", f"{principal} is no worker and may write {some(theirs)}, {_HARM}", _REMOVE)
    if bare := [name for name in topics if not _matching(acls, ResourceType.TOPIC, name)]:
        yield Note(
            "warning",
            f"no ACL covers {some(bare)}; under allow.everyone.if.no.acl.found anyone may write there",
            "grant what `headrace acls worker --principal User:NAME` prints",
        )
    elif not strangers:
        who = ", ".join([*everyone, "super users"])
        yield Note("ok", f"only these may write ledgers and acknowledgements: {who}")


def _lacks_authorizer(admin: AdminClient, broker: int) -> bool:
    resource = ConfigResource(ConfigResource.Type.BROKER, str(broker))
    settings = admin.describe_configs([resource], request_timeout=kafka.TIMEOUT)[resource].result()
    return "authorizer.class.name" in settings and not settings["authorizer.class.name"].value


def _list_acls(admin: AdminClient) -> list[AclBinding]:
    """librdkafka turns a refusal into an empty list, so ask only with the right to."""
    anything: Any = None  # As the client documents it, though its annotations ask for text.
    resource = ResourceType.ANY, anything, ResourcePatternType.ANY
    every = AclBindingFilter(*resource, anything, anything, AclOperation.ANY, AclPermissionType.ANY)
    return list(admin.describe_acls(every, request_timeout=kafka.TIMEOUT).result())


def _writable(admin: AdminClient, topics: list[str]) -> list[str]:
    answers = admin.describe_topics(
        TopicCollection(topics), include_authorized_operations=True, request_timeout=kafka.TIMEOUT
    )
    return [
        name
        for name, answer in answers.items()
        if not answer.exception() and AclOperation.WRITE in (answer.result().authorized_operations or ())
    ]


def _matching(acls: Iterable[AclBinding], kind: ResourceType, name: str) -> list[AclBinding]:
    def covers(acl: AclBinding) -> bool:
        prefixed = acl.resource_pattern_type == ResourcePatternType.PREFIXED
        return name.startswith(acl.name) if prefixed else acl.name in (name, "*")

    return [acl for acl in acls if acl.restype == kind and covers(acl)]


def _allowed(acls: Iterable[AclBinding], kind: ResourceType, name: str, operation: AclOperation) -> set[str]:
    """The principals that are allowed it from some host. A denial counts only if it holds for all hosts."""
    own = [acl for acl in _matching(acls, kind, name) if acl.operation in (operation, AclOperation.ALL)]
    allowed = {acl.principal for acl in own if acl.permission_type == AclPermissionType.ALLOW}
    denied = {
        acl.principal for acl in own if acl.permission_type == AclPermissionType.DENY and acl.host == "*"
    }
    return set() if _EVERYONE in denied else allowed - denied
