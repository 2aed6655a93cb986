"""What a worker can find out about a resource that has no trial, before it runs that.

A worker's duties in a governed environment, which come and go with the approved files.
"""

import logging
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import partial

from headrace.config.settings import Environment
from headrace.connectors import Reader
from headrace.connectors.runtime.handle import ConnectorHandle, open_connector
from headrace.contracts.stream import Stream
from headrace.contracts.workspace import Workspace
from headrace.core.errors import HeadraceError, Refused, Unreachable
from headrace.core.jobs import Job, JobSpec
from headrace.governance.acks import AckWriter
from headrace.governance.approved_config import ApprovedConfig, ApprovedResource
from headrace.governance.audit_log import AuditLog
from headrace.governance.events import Stage
from headrace.governance.files import require_trusted_policy
from headrace.ops.worker.connectors import connector_jobs
from headrace.ops.worker.context import MONITOR, WorkerContext, in_drain_order
from headrace.ops.worker.governed_processors import (
    GovernedContext,
    GovernedGateProcessor,
    GovernedJoinProcessor,
)
from headrace.ops.worker.supervisor import run_changing_jobs, run_jobs
from headrace.pipelines.gate.processor import redis_for, secret_in

log = logging.getLogger(__name__)

_PAGE_SECONDS = 30.0


def probe_stream(stream: Stream, env: Environment) -> None:
    if stream.pipeline.masked:
        secret_in(stream.pipeline.masked.key_variable, stream.name)
    if stream.pipeline.rate_limits:
        redis_for(stream, env)


def probe_connector(handle: ConnectorHandle, *, fetch: bool) -> None:
    """With `fetch`, an API must give its first page. A Python source may use up what it reads."""
    with Reader(api := handle.open_api()) as reader:
        if not (fetch and handle.connector.url):
            return
        deadline = time.monotonic() + _PAGE_SECONDS
        try:
            while reader.read(items=0) is None and time.monotonic() < deadline:
                pass
        except HeadraceError as error:  # It may quote a reply, and the audit keeps what is raised for ever.
            log.error("connector %s: %s", handle.name, error)
            raise Refused(
                f"its first page failed ({type(error).__name__}); the worker's log says why"
            ) from None
        # A budget that the running connector has spent is no fault of the change.
        if time.monotonic() >= deadline and not handle.connector.budget:
            log.error("connector %s: %s", handle.name, api.waiting or "the API does not answer")
            raise Refused(f"its first page did not come in {_PAGE_SECONDS:g} s; the worker's log says why")


_PARTS = {"stream": "gate", "join": "joins", "connector": "connectors"}


def run_governed(folder: Workspace, audit: AuditLog, context: WorkerContext) -> Workspace:
    """Gives what was running at the end."""
    if not audit.env.pin:
        log.warning("headrace.toml has no pin for %s, so the first policy is taken on trust", audit.env.name)
    with closing(AckWriter(audit.cluster, context.identity.name)) as acks:
        roster = _GovernedJobs(
            folder, audit, GovernedContext(context, charter := ApprovedConfig(audit), acks)
        )
        context.announce(specs := roster.specs())
        if context.drain:
            roster.require_none_stopped()
            streams, joins = charter.whole.streams(), charter.whole.joins()
            run_jobs(in_drain_order(specs, streams, joins, audit.env.prefix), context.stop, drain=True)
        else:
            run_changing_jobs(lambda: context.with_web(roster.latest()), context.stop)
    return charter.whole


class _GovernedJobs:
    def __init__(self, folder: Workspace, audit: AuditLog, means: GovernedContext) -> None:
        self._folder, self._audit, self._means, self._context = folder, audit, means, means.context
        self._terms: Mapping[str, ApprovedResource] | None = None
        self._duties: dict[str, JobSpec] = {}

    def latest(self) -> dict[str, JobSpec]:
        """In an outage the duties stand, and each job says for itself that it waits."""
        with suppress(Unreachable):
            self._means.charter.refresh()
            return self.specs()
        return self._duties

    def specs(self) -> dict[str, JobSpec]:
        if (every := self._means.charter.terms()) is not self._terms:
            specs: dict[str, JobSpec] = {}
            for resource, terms in self._own(every).items():
                specs |= self._duty(resource, terms.running) if terms.running else {}
                if not (resource.startswith("stream/") and terms.running):
                    load = partial(self._load, resource, terms.candidate, terms.standing.due)
                    self._means.acks.say_after(resource, terms.standing, load)
            if self._context.monitors:
                specs[MONITOR] = self._context.monitor(self._means.charter.whole)
            self._terms, self._duties = every, specs
        return self._duties

    def require_none_stopped(self) -> None:
        for resource, terms in self._own(self._terms or {}).items():
            if terms.standing.doubts and not terms.running:
                raise Refused(f"{resource} was not drained: have {terms.standing.doubts[0]} approved")

    def _own(self, every: Mapping[str, ApprovedResource]) -> dict[str, ApprovedResource]:
        return {
            name: one for name, one in every.items() if _PARTS[name.partition("/")[0]] in self._context.only
        }

    def _duty(self, resource: str, files: Workspace) -> dict[str, JobSpec]:
        kind, _, name = resource.partition("/")
        if kind == "connector":
            return {f"connector {name}": JobSpec(partial(self._connector, name, files), revision=files)}
        plan = GovernedGateProcessor if kind == "stream" else GovernedJoinProcessor
        return {
            name: JobSpec(
                lambda: self._context.loop(name, plan(resource, self._means)), revision=files, reloads=True
            )
        }

    def _connector(self, name: str, files: Workspace) -> Job:
        require_trusted_policy(self._audit, self._folder)
        catalog, context = self._means.catalog(files), self._context
        specs = connector_jobs(
            files, catalog, files.streams(), context.identity.name, drain=context.drain, budget=context.budget
        )
        return specs[f"connector {name}"].start()

    def _load(self, resource: str, files: Workspace | None, due: Stage | None) -> None:
        """Raises if this worker lacks what a resource with no trial will need."""
        kind, _, name = resource.partition("/")
        if files and kind == "connector":
            require_trusted_policy(self._audit, self._folder)
            probe_connector(open_connector(files, self._context.catalog, name), fetch=due == "canary")
        elif files and kind == "join":
            files.join(name)
        elif files:
            probe_stream(files.stream(name), self._audit.env)
