"""Making an environment ready for a workspace's streams. Safe to repeat, and to interrupt."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from graphlib import CycleError, TopologicalSorter

from headrace.client import audit_log, rejections
from headrace.client import catalog as catalog_topic
from headrace.client.audit_log import AuditLog
from headrace.client.catalog import Catalog, Conflict
from headrace.client.manifest import Topics
from headrace.client.workspace import Workspace
from headrace.cluster import Cluster
from headrace.connectors import Connector
from headrace.connectors import store as cursor_topic
from headrace.connectors.folder import cautions, load_connectors, version_fed
from headrace.connectors.store import CursorStore
from headrace.contracts.stream import Stream
from headrace.errors import ConfigError, Refused
from headrace.governance.book import Book
from headrace.governance.resources import changes_between
from headrace.ops.change.trees import read_tree
from headrace.ops.joins import JoinSurvey
from headrace.ops.masked import masked_topic, personal_fields
from headrace.ops.monitor.records import RecordJudge
from headrace.ops.monitor.store import monitor_topics
from headrace.ops.remaking import remake
from headrace.ops.survey import StreamSurvey
from headrace.schemas.registry import Registry
from headrace.settings import Environment

Survey = StreamSurvey | JoinSurvey


@dataclass(frozen=True)
class Applied:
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
) -> dict[str, Applied]:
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
    shared += [(rejections.topic_of(env.prefix, one.name), 1, rejections.CONFIG) for one in streams]
    shared += monitor_topics(catalog.cluster)
    report: dict[str, Applied] = {}
    steps: list[Callable[[], object]] = [partial(catalog.cluster.ensure, shared)]
    coming: set[str] = set()
    for stream in _feeders_first(streams, env.prefix):
        personal, new_survey = personal_fields(stream), partial(StreamSurvey, stream, catalog, registry)
        if (raw := Topics.of(stream, env.prefix).raw) in coming:
            report[stream.name] = Applied([f"set the stream up, once {raw} is there"], [], personal)
            steps.append(partial(_carry_out, catalog, stream.name, new_survey, None))
            coming.update(_outputs(stream, env.prefix))
        else:
            survey = catalog.retrying(stream.name, new_survey)
            report[stream.name] = Applied(list(survey.changes()), list(survey.notes()), personal)
            steps.append(partial(_carry_out, catalog, stream.name, new_survey, survey))
            coming |= survey.missing - {raw}
        cursors = _survey_connectors(stream, connectors, catalog.cluster, report[stream.name])
        steps.append(partial(catalog.cluster.ensure, [(topic, 1, cursor_topic.CONFIG) for topic in cursors]))
    for join in joins:
        key, new_join_survey = f"join/{join.name}", partial(JoinSurvey, join, catalog, registry)
        join_survey = catalog.retrying(key, new_join_survey)
        report[join.name] = Applied(list(join_survey.changes()), list(join_survey.notes()))
        steps.append(partial(_carry_out, catalog, key, new_join_survey, join_survey))
    if not (dry_run or approved) and (book := audit.book()).governed:
        _require_approved_files(workspace, book)
        catalog.cluster.ensure(shared)
        return _remade(book, report, list(remake(workspace, book, catalog, registry, list(report))))
    for step in [] if dry_run else steps:
        step()
    return report


def _require_approved_files(workspace: Workspace, book: Book) -> None:
    if files := changes_between(book.tree, read_tree(workspace.root)):
        raise Refused(
            f"{book.environment} is governed, so apply does not change it ({', '.join(files)}); use "
            "`headrace change propose`, or `headrace apply --approved` to make a deleted topic again"
        )


def _remade(book: Book, due: Mapping[str, Applied], done: list[tuple[str, str]]) -> dict[str, Applied]:
    """The report of a governed environment. Raises Refused if something was due, and none of it was done."""
    if not done and (left := [f"{name}: {what}" for name, one in due.items() for what in one.changes]):
        raise Refused(
            f"{book.environment} is governed, so apply does not change it ({', '.join(left)}); "
            "any approved change of that stream or join will, even of a comment"
        )
    report = {name: replace(one, changes=[]) for name, one in due.items()}
    for name, what in done:
        report.setdefault(name, Applied([], [])).changes.append(what)
    return report


def _require_sound_objectives(workspace: Workspace, streams: Sequence[Stream], catalog: Catalog) -> None:
    """One that cannot be judged would stop the monitor."""
    others = {one.counterpart.stream for s in streams for one in s.contract.objectives if one.counterpart}
    known = {name: workspace.stream(name) for name in workspace.names()} if others else {}
    for stream in streams:
        RecordJudge(stream, known, catalog)


def _carry_out(catalog: Catalog, key: str, new_survey: Callable[[], Survey], survey: Survey | None) -> None:
    """Surveys anew if another command has changed the manifest meanwhile."""
    if survey:
        with suppress(Conflict):
            return survey.carry_out()
    catalog.retrying(key, lambda: new_survey().carry_out())


def _survey_connectors(
    stream: Stream, connectors: Mapping[str, Connector], cluster: Cluster, applied: Applied
) -> Iterator[str]:
    """Yields the cursor topics that the stream's connectors lack, and adds to its report."""
    for name, connector in connectors.items():
        if connector.stream == stream.name:
            applied.notes.extend(cautions(name, connector, version_fed(name, connector, stream)))
            if (store := CursorStore(cluster, name)).exists():
                store.require_usable()
            else:
                applied.changes.append(f"create topic {store.partition.topic}")
                yield store.partition.topic


def _feeders_first(streams: Sequence[Stream], prefix: str) -> list[Stream]:
    """A stream may read what another writes."""
    writers = {name: one.name for one in streams for name in _outputs(one, prefix)}
    feeders = {
        one.name: [writers[raw]] if (raw := Topics.of(one, prefix).raw) in writers else [] for one in streams
    }
    try:
        order = list(TopologicalSorter(feeders).static_order())
    except CycleError as error:
        raise ConfigError(
            f"these streams read one another's output in a circle: {', '.join(error.args[1])}"
        ) from None
    return sorted(streams, key=lambda stream: order.index(stream.name))


def _outputs(stream: Stream, prefix: str) -> list[str]:
    roles = {**Topics.of(stream, prefix).by_role(), "masked": masked_topic(stream, prefix)}
    later = [Topics.of(stream, prefix, stream.major).validated] if stream.previous else []
    return [name for role, name in roles.items() if name and role != "raw"] + later


def _require_distinct_topics(streams: Sequence[Stream], prefix: str) -> None:
    """Streams may share a raw topic, and one may read what another validates."""
    written: Counter[str] = Counter()
    for stream in streams:
        raw, outputs = Topics.of(stream, prefix).raw, _outputs(stream, prefix)
        written.update(outputs)
        if twice := next((name for name in outputs if name == raw or written[name] > 1), None):
            raise ConfigError(f"{stream.name}: the topic {twice} is named for two uses; give each its own")
