"""What the console's API answers, by the functions that the command line calls."""

import getpass
import threading
from collections import deque
from typing import Any

from cachetools import LRUCache, TTLCache, cached

from headrace.catalog.monitor import acknowledge
from headrace.contracts.stream import Stream
from headrace.contracts.workspace import Workspace
from headrace.core.errors import Refused
from headrace.governance import reports
from headrace.governance.actions import find_proposal, overrides, set_paused
from headrace.governance.reports import audit_entries
from headrace.ops.console import forms
from headrace.ops.console.charts import StreamHistory, recent_cells
from headrace.ops.console.contract import described
from headrace.ops.console.plans import QuarantinePlans
from headrace.ops.metrics.endpoints import WorkerView
from headrace.ops.quarantine import Quarantine
from headrace.ops.quarantine.export import show_record
from headrace.ops.quarantine.listing import list_quarantine
from headrace.ops.quarantine.selection import RecordSelector

Json = dict[str, Any]

_MOST_EVENTS = 200
_EXACT_IN_JAVASCRIPT = 2**53


class ConsoleApi:
    def __init__(self, readings: WorkerView) -> None:
        self._readings, self._log, self._catalog = readings, readings.log, readings.catalog
        self._by = f"console:{getpass.getuser()}"
        self._history, self._plans = StreamHistory(self._catalog), QuarantinePlans()
        self._loaded = cached(TTLCache(256, 10), lock=threading.Lock())(Workspace.stream)
        self._trail = cached(LRUCache(16), lock=threading.Lock())(self._read_trail)

    def overview(self) -> Json:
        return self._readings.overview.get()

    def history(self, name: str, asked: forms.HistoryForm) -> Json:
        return self._history.of(self._stream(name), asked.minutes)

    def contract(self, name: str) -> Json:
        versions, manifest = self._stream(name).versions, self._catalog.find(name)
        return {"versions": [described(version, manifest) for version in versions]}

    def cells(self, name: str) -> Json:
        return recent_cells(self._stream(name), self._catalog)

    def quarantine(self, name: str) -> Json:
        majors = [version.major for version in self._stream(name).versions]
        return list_quarantine(self._open(name)) | {"versions": majors, "plans": self._plans.begun(name)}

    def record(self, name: str, asked: forms.RecordForm) -> Json:
        """As the major version that can read it does."""
        for version in self._open(name).versions:
            record = show_record(RecordSelector(version, asked.selection()), asked.skip)
            if record["value"] is not None:
                break
        return {key: _exact(value) for key, value in record.items()}

    def draw_plan(self, name: str, asked: forms.PlanForm) -> Json:
        return self._plans.draw(self._open(name, asked.version), asked).shown()

    def plan(self, id: str) -> Json:
        return self._plans.get(id).shown()

    def run_plan(self, id: str, asked: forms.RunForm) -> Json:
        return self._plans.run(id, asked).shown()

    def acknowledge(self, name: str, asked: forms.AckForm) -> Json:
        self._workspace.pipeline_file(name)
        acks = acknowledge(self._catalog, name, asked.breach, by=self._by)
        self._readings.overview.forget()
        return {"acknowledged": acks}

    def brake(self, name: str, asked: forms.PauseForm) -> Json:
        self._workspace.pipeline_file(name)
        if self._log.book().governed:
            env, action = self._log.env.name, "pause" if asked.paused else "resume"
            raise Refused(
                f"{env} is governed; run `headrace {action} {name} --env {env} --reason TEXT --key KEY`"
            )
        changed = set_paused(self._catalog, name, asked.paused, asked.reason, by=self._by)
        self._readings.overview.forget()
        return {"paused": asked.paused, "changed": changed}

    def changes(self) -> Json:
        names = self._workspace.names()
        with self._log.lock:
            if not (book := self._log.book()).governed:
                return {"governed": False, "proposals": [], "overrides": []}
            waived = sorted({one.terms.stream for one in book.overrides.values()}.intersection(names))
        live = [one | {"stream": name} for name in waived for one in overrides(self._log, name)]
        return {"governed": True, "proposals": reports.list_proposals(self._log), "overrides": live}

    def change(self, id: str) -> Json:
        return reports.show_proposal(self._log, id)

    def audit(self, asked: forms.AuditForm) -> Json:
        with self._log.lock:
            book = self._log.book()
            proposal = find_proposal(book, asked.proposal).id if asked.proposal else None
        cluster = self._catalog.cluster
        end = sum(cluster.ends(cluster.topic(self._log.topic).partitions).values())
        return {"events": self._trail(proposal, book.head, end)}

    def _read_trail(self, proposal: str | None, *_extent: object) -> list[Json]:
        """Newest first. Reading verifies every signature, so it is done again only once the log has grown."""
        return list(deque(audit_entries(self._log, proposal=proposal), _MOST_EVENTS))[::-1]

    @property
    def _workspace(self) -> Workspace:
        return self._readings.workspace.get()

    def _stream(self, name: str) -> Stream:
        return self._loaded(self._workspace, name)

    def _open(self, name: str, version: int | None = None) -> Quarantine:
        self._workspace.pipeline_file(name)
        return Quarantine(self._workspace, self._catalog, name, version, by=self._by)


def _exact(value: Any) -> Any:
    """A browser would round a long integer, so that goes as text."""
    if isinstance(value, dict):
        return {key: _exact(one) for key, one in value.items()}
    if isinstance(value, list):
        return [_exact(one) for one in value]
    return str(value) if isinstance(value, int) and abs(value) > _EXACT_IN_JAVASCRIPT else value
