"""Making an environment ready for a workspace's streams. Safe to repeat, and to interrupt.

All that `apply` does in a governed environment: repairing what the approved files already ask for.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from graphlib import CycleError, TopologicalSorter

from headrace.catalog import catalog as catalog_topic
from headrace.catalog import rejections
from headrace.catalog.catalog import Catalog, ManifestConflict
from headrace.catalog.manifest import StreamTopics
from headrace.catalog.monitor import monitor_topics
from headrace.catalog.versions import masked_topic, personal_fields
from headrace.config.settings import Environment
from headrace.connectors import Connector
from headrace.connectors.config.files import connector_warnings, load_connectors, target_stream
from headrace.connectors.runtime import cursor_store as cursor_topic
from headrace.connectors.runtime.cursor_store import CursorStore
from headrace.contracts.join import Join
from headrace.contracts.stream import Stream
from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError, Refused
from headrace.governance import audit_log
from headrace.governance.audit_log import AuditLog, AuditNotes
from headrace.governance.files import read_tree
from headrace.governance.resources import changes_between
from headrace.governance.state import GovernanceState, ProposalState
from headrace.governance.versions import doubts_of
from headrace.kafka.cluster import Cluster
from headrace.ops.apply.join import JoinApplyPlan
from headrace.ops.apply.stream import StreamApplyPlan
from headrace.ops.monitor.sample_objectives import SampleEvaluator
from headrace.schemas.registry import Registry


def repair_approved(
    workspace: Workspace, book: GovernanceState, catalog: Catalog, registry: Registry, names: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """Yields each of the named streams and joins with what was done to it. The files must be approved ones.

    `names` has feeders first. The joins of a named stream follow, to take on what was made for it.
    """
    for name in (one for one in names if one in workspace.names()):
        repair = partial(_repair_stream, workspace, book, catalog, registry, name)
        yield from ((name, what) for what in catalog.retrying(name, repair))
    for join in workspace.joins():
        if join.name in names or any(side.name in names for side in join.sides):
            repair = partial(_repair_join, join, book, catalog, registry)
            yield from ((join.name, what) for what in catalog.retrying(f"join/{join.name}", repair))


def _repair_stream(
    workspace: Workspace, book: GovernanceState, catalog: Catalog, registry: Registry, name: str
) -> list[str]:
    survey = StreamApplyPlan(workspace.stream(name), catalog, registry)
    feeding = [one for one, connector in load_connectors(workspace).items() if connector.stream == name]
    stores = [CursorStore(catalog.cluster, one) for one in feeding]
    cursors = [store.partition.topic for store in stores if not store.exists()]
    if due := [*survey.repairs(), *(f"create topic {topic}" for topic in cursors)]:
        _begin(book, catalog, f"stream/{name}", due)
        survey.repair()
        catalog.cluster.ensure([(topic, 1, cursor_topic.CURSOR_TOPIC_CONFIG) for topic in cursors])
    return due


def _repair_join(join: Join, book: GovernanceState, catalog: Catalog, registry: Registry) -> list[str]:
    survey = JoinApplyPlan(join, catalog, registry)
    if due := list(survey.repairs()):
        _begin(book, catalog, f"join/{join.name}", due)
        survey.repair()
    return due


def _begin(book: GovernanceState, catalog: Catalog, resource: str, lost: list[str]) -> None:
    if doubts := doubts_of(book, [resource]):
        raise Refused(f"the files of {resource} are in doubt; have {doubts[0]} approved, or roll it back")
    for one in book.proposals.values():
        rollout = one.rollout if one.state == ProposalState.EXECUTING and resource in one.after else None
        if rollout and rollout.targets and not rollout.outcome:
            raise Refused(f"{one.id} is applying other files to {resource}; execute it to its end first")
    AuditNotes(catalog.cluster).record("apply", resource.partition("/")[2], changes=lost)


ApplyPlan = StreamApplyPlan | JoinApplyPlan


@dataclass(frozen=True)
class ApplyResult:
    """What `apply` did to one stream, or would do."""

    changes: list[str]
    notes: list[str]
    #: None for a join.
    personal: list[str] | None = None


def apply(
    workspace: Workspace,
    env: Environment,
    names: Sequence[str] = (),
    *,
    dry_run: bool = False,
    approved: bool = False,
) -> dict[str, ApplyResult]:
    """Applies the named streams and joins, or all, with the connectors of those streams.

    It looks at each before it changes any, so a refusal leaves the environment as it was. Only a stream that
    reads a topic which another is about to make is looked at after that.

    A governed environment is changed only with `approved`, which is for the executor of a proposal.
    Without it, only what the approved files already ask for is repaired, such as a topic that was deleted.
    """
    chosen = [name for name in workspace.names() if not names or name in names]
    streams = [workspace.stream(name) for name in chosen] if names else workspace.streams()
    joins = [workspace.join(name) for name in workspace.join_names() if not names or name in names]
    connectors = load_connectors(workspace)
    _require_distinct_topics(streams, env.prefix)
    catalog, registry = Catalog(Cluster(env)), Registry(env.registry)
    _require_sound_objectives(workspace, streams, catalog)
    audit = AuditLog(catalog.cluster)
    shared = [(catalog.topic, 1, catalog_topic.CONFIG), (audit.topic, 1, audit_log.CONFIG)]
    shared += [(rejections.rejections_topic(env.prefix, one.name), 1, rejections.CONFIG) for one in streams]
    shared += monitor_topics(catalog.cluster)
    report: dict[str, ApplyResult] = {}
    steps: list[Callable[[], object]] = [partial(catalog.cluster.ensure, shared)]
    coming: set[str] = set()
    for stream in _feeders_first(streams, env.prefix):
        personal, new_survey = personal_fields(stream), partial(StreamApplyPlan, stream, catalog, registry)
        if (raw := StreamTopics.of(stream, env.prefix).raw) in coming:
            report[stream.name] = ApplyResult([f"set the stream up, once {raw} is there"], [], personal)
            steps.append(partial(_carry_out, catalog, stream.name, new_survey, None))
            coming.update(_outputs(stream, env.prefix))
        else:
            survey = catalog.retrying(stream.name, new_survey)
            report[stream.name] = ApplyResult(list(survey.changes()), list(survey.notes()), personal)
            steps.append(partial(_carry_out, catalog, stream.name, new_survey, survey))
            coming |= survey.missing - {raw}
        cursors = _survey_connectors(stream, connectors, catalog.cluster, report[stream.name])
        steps.append(
            partial(
                catalog.cluster.ensure, [(topic, 1, cursor_topic.CURSOR_TOPIC_CONFIG) for topic in cursors]
            )
        )
    for join in joins:
        key, new_join_survey = f"join/{join.name}", partial(JoinApplyPlan, join, catalog, registry)
        join_survey = catalog.retrying(key, new_join_survey)
        report[join.name] = ApplyResult(list(join_survey.changes()), list(join_survey.notes()))
        steps.append(partial(_carry_out, catalog, key, new_join_survey, join_survey))
    if not (dry_run or approved) and (book := audit.book()).governed:
        _require_approved_files(workspace, book)
        catalog.cluster.ensure(shared)
        return _remade(book, report, list(repair_approved(workspace, book, catalog, registry, list(report))))
    for step in [] if dry_run else steps:
        step()
    return report


def _require_approved_files(workspace: Workspace, book: GovernanceState) -> None:
    if files := changes_between(book.tree, read_tree(workspace.root)):
        raise Refused(
            f"{book.environment} is governed, so apply does not change it ({', '.join(files)}); use "
            "`headrace change propose`, or `headrace apply --approved` to make a deleted topic again"
        )


def _remade(
    book: GovernanceState, due: Mapping[str, ApplyResult], done: list[tuple[str, str]]
) -> dict[str, ApplyResult]:
    """The report of a governed environment. Raises Refused if something was due, and none of it was done."""
    if not done and (left := [f"{name}: {what}" for name, one in due.items() for what in one.changes]):
        raise Refused(
            f"{book.environment} is governed, so apply does not change it ({', '.join(left)}); "
            "any approved change of that stream or join will, even of a comment"
        )
    report = {name: replace(one, changes=[]) for name, one in due.items()}
    for name, what in done:
        report.setdefault(name, ApplyResult([], [])).changes.append(what)
    return report


def _require_sound_objectives(workspace: Workspace, streams: Sequence[Stream], catalog: Catalog) -> None:
    """One that cannot be judged would stop the monitor."""
    others = {one.counterpart.stream for s in streams for one in s.contract.objectives if one.counterpart}
    known = {name: workspace.stream(name) for name in workspace.names()} if others else {}
    for stream in streams:
        SampleEvaluator(stream, known, catalog)


def _carry_out(
    catalog: Catalog, key: str, new_survey: Callable[[], ApplyPlan], survey: ApplyPlan | None
) -> None:
    """Surveys anew if another command has changed the manifest meanwhile."""
    if survey:
        with suppress(ManifestConflict):
            return survey.execute()
    catalog.retrying(key, lambda: new_survey().execute())


def _survey_connectors(
    stream: Stream, connectors: Mapping[str, Connector], cluster: Cluster, applied: ApplyResult
) -> Iterator[str]:
    """Yields the cursor topics that the stream's connectors lack, and adds to its report."""
    for name, connector in connectors.items():
        if connector.stream == stream.name:
            applied.notes.extend(connector_warnings(name, connector, target_stream(name, connector, stream)))
            if (store := CursorStore(cluster, name)).exists():
                store.require_usable()
            else:
                applied.changes.append(f"create topic {store.partition.topic}")
                yield store.partition.topic


def _feeders_first(streams: Sequence[Stream], prefix: str) -> list[Stream]:
    """A stream may read what another writes."""
    writers = {name: one.name for one in streams for name in _outputs(one, prefix)}
    feeders = {
        one.name: [writers[raw]] if (raw := StreamTopics.of(one, prefix).raw) in writers else []
        for one in streams
    }
    try:
        order = list(TopologicalSorter(feeders).static_order())
    except CycleError as error:
        raise ConfigError(
            f"these streams read one another's output in a circle: {', '.join(error.args[1])}"
        ) from None
    return sorted(streams, key=lambda stream: order.index(stream.name))


def _outputs(stream: Stream, prefix: str) -> list[str]:
    roles = {**StreamTopics.of(stream, prefix).by_role(), "masked": masked_topic(stream, prefix)}
    later = [StreamTopics.of(stream, prefix, stream.major).validated] if stream.previous else []
    return [name for role, name in roles.items() if name and role != "raw"] + later


def _require_distinct_topics(streams: Sequence[Stream], prefix: str) -> None:
    """Streams may share a raw topic, and one may read what another validates."""
    written: Counter[str] = Counter()
    for stream in streams:
        raw, outputs = StreamTopics.of(stream, prefix).raw, _outputs(stream, prefix)
        written.update(outputs)
        if twice := next((name for name in outputs if name == raw or written[name] > 1), None):
            raise ConfigError(f"{stream.name}: the topic {twice} is named for two uses; give each its own")
