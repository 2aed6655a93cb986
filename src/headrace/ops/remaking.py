"""All that `apply` does in a governed environment: repairing what the approved files already ask for."""

from collections.abc import Iterator, Sequence
from functools import partial

from headrace.client.audit import Audit
from headrace.client.catalog import Catalog
from headrace.client.workspace import Workspace
from headrace.connectors import store as cursor_topic
from headrace.connectors.folder import load_connectors
from headrace.connectors.store import CursorStore
from headrace.contracts.join import Join
from headrace.errors import Refused
from headrace.governance.book import Book
from headrace.governance.states import State
from headrace.ops.change.doubts import doubts_of
from headrace.ops.joins import JoinSurvey
from headrace.ops.survey import StreamSurvey
from headrace.schemas.registry import Registry


def remake(
    workspace: Workspace, book: Book, catalog: Catalog, registry: Registry, names: Sequence[str]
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
    workspace: Workspace, book: Book, catalog: Catalog, registry: Registry, name: str
) -> list[str]:
    survey = StreamSurvey(workspace.stream(name), catalog, registry)
    feeding = [one for one, connector in load_connectors(workspace).items() if connector.stream == name]
    stores = [CursorStore(catalog.cluster, one) for one in feeding]
    cursors = [store.partition.topic for store in stores if not store.exists()]
    if due := [*survey.repairs(), *(f"create topic {topic}" for topic in cursors)]:
        _begin(book, catalog, f"stream/{name}", due)
        survey.repair()
        catalog.cluster.ensure([(topic, 1, cursor_topic.CONFIG) for topic in cursors])
    return due


def _repair_join(join: Join, book: Book, catalog: Catalog, registry: Registry) -> list[str]:
    survey = JoinSurvey(join, catalog, registry)
    if due := list(survey.repairs()):
        _begin(book, catalog, f"join/{join.name}", due)
        survey.repair()
    return due


def _begin(book: Book, catalog: Catalog, resource: str, lost: list[str]) -> None:
    if doubts := doubts_of(book, [resource]):
        raise Refused(f"the files of {resource} are in doubt; have {doubts[0]} approved, or roll it back")
    for one in book.proposals.values():
        rollout = one.rollout if one.state == State.EXECUTING and resource in one.after else None
        if rollout and rollout.targets and not rollout.outcome:
            raise Refused(f"{one.id} is applying other files to {resource}; execute it to its end first")
    Audit(catalog.cluster).record("apply", resource.partition("/")[2], changes=lost)
