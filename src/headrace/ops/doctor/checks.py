"""The checks, in order. One that fails leaves out only those that rest on it."""

import shlex
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial

from headrace.catalog.catalog import Catalog
from headrace.connectors.config.files import load_connectors
from headrace.contracts.workspace import Workspace
from headrace.core.errors import HeadraceError, Unreachable
from headrace.governance.approved import running_workspace
from headrace.governance.audit_log import AuditLog
from headrace.kafka.cluster import IN_SYNC, REPLICAS, Cluster
from headrace.ops.doctor import services
from headrace.ops.doctor.acls import grants
from headrace.ops.doctor.findings import Diagnosis, DoctorFinding, exit_status, or_else
from headrace.ops.doctor.rights import check_rights, check_transactions, check_writers
from headrace.ops.doctor.roles import rights_of
from headrace.ops.doctor.services import check_clocks
from headrace.ops.doctor.topics import (
    TopicInventory,
    check_identity,
    check_replication,
    check_settings,
    read_replicas,
)

Findings = Iterator[DoctorFinding]


def run_checks(
    folder: Workspace,
    cluster: Cluster,
    role: str = "worker",
    names: Collection[str] = (),
    groups: Collection[str] = (),
) -> list[DoctorFinding]:
    """`names` and `groups` are those of `grants`. Raises only for faults in the workspace's files.

    In a governed environment it goes by the approved files, as workers do.
    """
    env, (brokers, reached) = cluster.env, _brokers(cluster)
    may_look = not exit_status(reached) and ("Read", "audit") in rights_of(role)
    workspace, trust = _running(folder, cluster) if may_look else (folder, [])
    found = list(_as("registry", services.check_registry(env)))
    has_registry = not exit_status(found)
    if exit_status(reached + trust) and not (workspace.root / "pipelines").exists():
        return found + reached + trust  # A governed worker has no files of its own.
    for name in names:
        workspace.pipeline_file(name)
    needed = grants(workspace, env.prefix, role, names, groups, ahead=False)
    found += [
        *_as("redis", services.check_redis(env, _redis_users(workspace, role, names))),
        *reached,
        *trust,
    ]
    if exit_status(reached):
        return found
    words = [role, *names, *(word for group in groups for word in ("--group", group)), "--env", env.name]
    fix = (
        f"grant what `headrace acls {shlex.join(words)} --principal User:NAME` prints, or pass another --role"
    )
    try:
        notes = check_rights(cluster, needed, fix)
        found += _as("rights", or_else(notes, f"the login has the {role}'s rights on topics and groups"))
        if any(one.type == "transactional-id" for one in needed):
            notes = check_transactions(cluster, needed, min(brokers), fix)
            found += _as("transactions", or_else(notes, f"coordinators answer for the {role}'s ids"))
        if trust and not exit_status(trust):
            found += _as("writers", check_writers(cluster, workspace, role))
        applied = partial(_applied, workspace, cluster, names, len(brokers), has_registry)
        found += _if_permitted(applied, rights_of("viewer") <= rights_of(role), found)
    except Unreachable as error:
        found.append(_no_kafka(error))
    return found


def _brokers(cluster: Cluster) -> tuple[dict[int, str], list[DoctorFinding]]:
    try:
        brokers = services.advertised(cluster)
    except Unreachable as error:
        return {}, [_no_kafka(error)]
    return brokers, list(_as("kafka", services.check_brokers(cluster.env, brokers)))


def _no_kafka(error: Unreachable) -> DoctorFinding:
    fix = "start it, or correct `bootstrap` and the `kafka` table in headrace.toml"
    return DoctorFinding("kafka", "unreachable", str(error), fix)


def _running(folder: Workspace, cluster: Cluster) -> tuple[Workspace, list[DoctorFinding]]:
    try:
        workspace = running_workspace(AuditLog(cluster), folder)
    except HeadraceError as error:
        fix = "check the login's right to read the audit topic, and run `headrace audit verify`"
        return folder, [DoctorFinding("governance", "error", str(error), fix)]
    if workspace == folder:
        return folder, []
    if cluster.env.pin:
        return workspace, [
            DoctorFinding("governance", "ok", "the audit topic begins with the pinned policy", "")
        ]
    fix = f"put the pin that `change init` printed under [env.{cluster.env.name}] in headrace.toml"
    return workspace, [DoctorFinding("governance", "warning", "the first policy is taken on trust", fix)]


def _if_permitted(checks: Callable[[], Findings], by_role: bool, earlier: list[DoctorFinding]) -> Findings:
    """Where rights are lacking, a refusal is no outage."""
    skipped = DoctorFinding(
        "topics", "skipped", "this login may not examine topics", "ask again with a viewer's rights"
    )
    try:
        yield from checks()
    except Unreachable:
        if by_role and not any(one.check == "rights" and one.level == "error" for one in earlier):
            raise
        yield skipped


def _applied(
    workspace: Workspace, cluster: Cluster, names: Collection[str], brokers: int, registry: bool
) -> Findings:
    inventory = TopicInventory(workspace, Catalog(cluster), names)
    notes = [*inventory.notes, *(inventory.check_schemas() if registry else ())]
    yield from _as("applied", or_else(notes, "the workspace's files are applied"))
    if not inventory.topics:
        return
    found = cluster.topics(inventory.topics)
    configs = {name: cluster.config(name) for name in found}
    notes = [
        note for name, use in inventory.topics.items() for note in check_identity(name, use, found.get(name))
    ]
    notes += [note for name in found for note in check_settings(name, inventory.topics[name], configs[name])]
    yield from _as("topics", or_else(notes, f"{len(found)} topics have settings that keep their data"))
    copies = check_replication(read_replicas(cluster, configs), brokers)
    yield from _as(
        "replication", or_else(copies, f"{REPLICAS} replicas or more, of which a commit needs {IN_SYNC}")
    )
    ledgers = [name for name in found if inventory.topics[name].role == "ledger"]
    yield from _as("clocks", check_clocks(cluster, ledgers))


def _redis_users(workspace: Workspace, role: str, names: Collection[str]) -> list[str]:
    streams = {
        one.name: one for one in workspace.streams() if role == "worker" and (not names or one.name in names)
    }
    budgeted = [
        name for name, one in load_connectors(workspace).items() if one.budget and one.stream in streams
    ]
    return [name for name, one in streams.items() if one.pipeline.rate_limits] + budgeted


def _as(check: str, notes: Iterable[Diagnosis]) -> Findings:
    return (DoctorFinding(check, *note) for note in notes)
