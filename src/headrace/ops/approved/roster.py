"""A worker's duties in a governed environment, which come and go with the approved files."""

import logging
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import partial

from headrace.client.audit_log import AuditLog
from headrace.client.workspace import Workspace
from headrace.errors import Refused, Unreachable
from headrace.governance.events import Stage
from headrace.ops.approved.acks import Acks
from headrace.ops.approved.charter import Charter, Terms
from headrace.ops.approved.checkouts import require_known_founders
from headrace.ops.approved.plans import ApprovedGate, ApprovedJoin, Means
from headrace.ops.approved.probes import probe_connector, probe_stream
from headrace.ops.connectors import connector_duties, open_feed
from headrace.ops.post import MONITOR, Post, in_order
from headrace.ops.worker import Duty, Job, follow, work

log = logging.getLogger(__name__)

_PARTS = {"stream": "gate", "join": "joins", "connector": "connectors"}


def run_approved(folder: Workspace, audit: AuditLog, post: Post) -> Workspace:
    """Gives what was running at the end."""
    if not audit.env.pin:
        log.warning("headrace.toml has no pin for %s, so the first policy is taken on trust", audit.env.name)
    with closing(Acks(audit.cluster, post.seat.name)) as acks:
        roster = _Roster(folder, audit, Means(post, charter := Charter(audit), acks))
        post.announce(duties := roster.duties())
        if post.drain:
            roster.require_none_stopped()
            streams, joins = charter.whole.streams(), charter.whole.joins()
            work(in_order(duties, streams, joins, audit.env.prefix), post.stop, drain=True)
        else:
            follow(lambda: post.with_web(roster.latest()), post.stop)
    return charter.whole


class _Roster:
    def __init__(self, folder: Workspace, audit: AuditLog, means: Means) -> None:
        self._folder, self._audit, self._means, self._post = folder, audit, means, means.post
        self._terms: Mapping[str, Terms] | None = None
        self._duties: dict[str, Duty] = {}

    def latest(self) -> dict[str, Duty]:
        """In an outage the duties stand, and each job says for itself that it waits."""
        with suppress(Unreachable):
            self._means.charter.refresh()
            return self.duties()
        return self._duties

    def duties(self) -> dict[str, Duty]:
        if (every := self._means.charter.terms()) is not self._terms:
            duties: dict[str, Duty] = {}
            for resource, terms in self._own(every).items():
                duties |= self._duty(resource, terms.running) if terms.running else {}
                if not (resource.startswith("stream/") and terms.running):
                    load = partial(self._load, resource, terms.candidate, terms.standing.due)
                    self._means.acks.say_after(resource, terms.standing, load)
            if self._post.monitors:
                duties[MONITOR] = self._post.monitor(self._means.charter.whole)
            self._terms, self._duties = every, duties
        return self._duties

    def require_none_stopped(self) -> None:
        for resource, terms in self._own(self._terms or {}).items():
            if terms.standing.doubts and not terms.running:
                raise Refused(f"{resource} was not drained: have {terms.standing.doubts[0]} approved")

    def _own(self, every: Mapping[str, Terms]) -> dict[str, Terms]:
        return {name: one for name, one in every.items() if _PARTS[name.partition("/")[0]] in self._post.only}

    def _duty(self, resource: str, files: Workspace) -> dict[str, Duty]:
        kind, _, name = resource.partition("/")
        if kind == "connector":
            return {f"connector {name}": Duty(partial(self._connector, name, files), edition=files)}
        plan = ApprovedGate if kind == "stream" else ApprovedJoin
        return {
            name: Duty(lambda: self._post.loop(name, plan(resource, self._means)), edition=files, adapts=True)
        }

    def _connector(self, name: str, files: Workspace) -> Job:
        require_known_founders(self._audit, self._folder)
        catalog, post = self._means.catalog(files), self._post
        duties = connector_duties(
            files, catalog, files.streams(), post.seat.name, drain=post.drain, budget=post.budget
        )
        return duties[f"connector {name}"].start()

    def _load(self, resource: str, files: Workspace | None, due: Stage | None) -> None:
        """Raises if this worker lacks what a resource with no trial will need."""
        kind, _, name = resource.partition("/")
        if files and kind == "connector":
            require_known_founders(self._audit, self._folder)
            probe_connector(open_feed(files, self._post.catalog, name), fetch=due == "canary")
        elif files and kind == "join":
            files.join(name)
        elif files:
            probe_stream(files.stream(name), self._audit.env)
