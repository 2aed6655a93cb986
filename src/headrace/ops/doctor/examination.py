"""The checks, in order. One that fails leaves out only those that rest on it."""

import shlex
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial

from headrace.client.catalog import Catalog
from headrace.client.workspace import Workspace
from headrace.cluster import IN_SYNC, REPLICAS, Cluster
from headrace.connectors.folder import load_connectors
from headrace.errors import Unreachable
from headrace.ops.acls.grants import grants
from headrace.ops.acls.roles import rights_of
from headrace.ops.doctor import reach
from headrace.ops.doctor.clocks import check_clocks
from headrace.ops.doctor.findings import Finding, Note, exit_status, or_else
from headrace.ops.doctor.inventory import Inventory
from headrace.ops.doctor.replication import check_replication, read_copies
from headrace.ops.doctor.rights import check_rights
from headrace.ops.doctor.topics import check_identity, check_settings
from headrace.ops.doctor.transactions import check_transactions

Findings = Iterator[Finding]


def examine(
    workspace: Workspace,
    cluster: Cluster,
    role: str = "worker",
    names: Collection[str] = (),
    groups: Collection[str] = (),
) -> list[Finding]:
    """`names` and `groups` are those of `grants`. Raises only for faults in the workspace's files."""
    env, needed = cluster.env, grants(workspace, cluster.env.prefix, role, names, groups, ahead=False)
    words = [role, *names, *(word for group in groups for word in ("--group", group)), "--env", env.name]
    fix = (
        f"grant what `headrace acls {shlex.join(words)} --principal User:NAME` prints, or pass another --role"
    )
    registry = list(_as("registry", reach.check_registry(env)))
    found = [*registry, *_as("redis", reach.check_redis(env, _redis_users(workspace, role, names)))]
    try:
        brokers = reach.advertised(cluster)
        found += (reached := list(_as("kafka", reach.check_brokers(env, brokers))))
        if exit_status(reached):
            return found
        notes = check_rights(cluster, needed, fix)
        found += _as("rights", or_else(notes, f"the login has the {role}'s rights on topics and groups"))
        if any(one.type == "transactional-id" for one in needed):
            notes = check_transactions(cluster, needed, min(brokers), fix)
            found += _as("transactions", or_else(notes, f"coordinators answer for the {role}'s ids"))
        applied = partial(_applied, workspace, cluster, names, len(brokers), not exit_status(registry))
        found += _if_permitted(applied, rights_of("viewer") <= rights_of(role), found)
    except Unreachable as error:
        advice = "start it, or correct `bootstrap` and the `kafka` table in headrace.toml"
        found.append(Finding("kafka", "unreachable", str(error), advice))
    return found


def _if_permitted(checks: Callable[[], Findings], by_role: bool, earlier: list[Finding]) -> Findings:
    """Where rights are lacking, a refusal is no outage."""
    skipped = Finding(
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
    inventory = Inventory(workspace, Catalog(cluster), names)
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
    copies = check_replication(read_copies(cluster, configs), brokers)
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


def _as(check: str, notes: Iterable[Note]) -> Findings:
    return (Finding(check, *note) for note in notes)
