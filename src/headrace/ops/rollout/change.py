"""A proposal's files before and after, and what they ask of topics and the registry."""

from functools import cached_property
from typing import Any

from msgspec.structs import replace

from headrace.client.catalog import Catalog
from headrace.client.manifest import Manifest
from headrace.client.workspace import Workspace
from headrace.clock import now_ms
from headrace.connectors import store as cursor_topic
from headrace.connectors.folder import connector_files
from headrace.connectors.store import CursorStore
from headrace.contracts.stream import Stream
from headrace.governance.book import Book, Proposal
from headrace.governance.execution import on_trial
from headrace.governance.resources import changed, resources_of
from headrace.ops.apply import apply
from headrace.ops.approved.catalog import ApprovedCatalog
from headrace.ops.approved.checkouts import checkout
from headrace.ops.rollout.gauges import ends_of
from headrace.schemas.registry import Registry


class Change:
    """Streams are named without `stream/`."""

    def __init__(self, catalog: Catalog, book: Book, proposal: Proposal) -> None:
        self._catalog, self._env, self._resources = catalog, catalog.cluster.env, proposal.after
        verified = proposal.id in book.verified
        before = book.tree_at(book.verified.index(proposal.id)) if verified else book.tree
        self.before = checkout(self._env, before)
        self.after = checkout(self._env, changed(before, proposal.content.changes))
        #: Names the topics and groups to judge by. The stored catalog is unsigned, and operators write it.
        self.approved = ApprovedCatalog(catalog, self.before, Registry(self._env.registry), trial=True)
        self.streams = [name.removeprefix("stream/") for name in proposal.after if name.startswith("stream/")]
        #: Those that ran before it, and of those the ones that need evidence.
        self.running = [name for name in self.streams if f"stream/{name}" in resources_of(before)]
        self.tried = [name.removeprefix("stream/") for name in on_trial(book, proposal)]

    @cached_property
    def versions(self) -> dict[str, tuple[Stream, Stream]]:
        """Of each stream on trial, the running one and the candidate."""
        return {name: (self.before.stream(name), self.after.stream(name)) for name in self.tried}

    def rehearse(self) -> None:
        self._apply(self.after, dry_run=True)

    def apply(self) -> dict[str, Any]:
        """Gives what it did, and where each validated topic ended, from which a rollback lists offsets."""
        cluster, changes = self._catalog.cluster, self._apply(self.after)
        connectors = [name for name in connector_files(self.after) if f"connector/{name}" in self._resources]
        cluster.ensure(
            [(CursorStore(cluster, one).partition.topic, 1, cursor_topic.CONFIG) for one in connectors]
        )
        ends = {
            name: {topic: ends_of(cluster, topic) for topic in self._catalog.get(name).served}
            for name in self.streams
            if self._resources[f"stream/{name}"]
        }
        return {"changes": changes, "ends": ends}

    def adds_major(self, name: str) -> bool:
        """Whether a stream that ran before gets a second major version, and so another validated topic."""
        return bool(
            self._resources[f"stream/{name}"] and self.after.stream(name).previous and self._new(name)
        )

    def begin_serving(self, name: str) -> dict[str, Any]:
        """Its topic has every record only from when the workers have switched, which is after `apply`."""
        majors, now = self._new(name), now_ms()

        def begun() -> Manifest | None:
            old = self._catalog.get(name)
            editions = old.editions | {major: replace(old.editions[major], began=now) for major in majors}
            return None if editions == old.editions else replace(old, editions=editions)

        self._catalog.update(name, begun)
        return {"topics": [self._catalog.get(name).editions[major].validated for major in majors]}

    def _new(self, name: str) -> set[int]:
        old, new = ({one.major for one in files.stream(name).versions} for files in (self.before, self.after))
        return new - old

    def restore(self) -> dict[str, Any]:
        """Topics that were made and schemas that were registered stay, unused."""
        return {"changes": self._apply(self.before)}

    def _apply(self, workspace: Workspace, *, dry_run: bool = False) -> list[str]:
        """A join's matches carry the schemas of its sides, so it follows them."""
        names = [name for name in workspace.names() if name in self.streams] + [
            join.name
            for join in workspace.joins()
            if f"join/{join.name}" in self._resources or any(side.name in self.streams for side in join.sides)
        ]
        report = apply(workspace, self._env, names, dry_run=dry_run, approved=True) if names else {}
        return [f"{name}: {what}" for name, one in report.items() for what in one.changes]
