"""What a worker's web process knows: its worker's pulse, and the status of the workspace."""

from pathlib import Path
from typing import Any

from headrace.client.audit_log import AuditLog
from headrace.client.catalog import Catalog
from headrace.client.workspace import Workspace
from headrace.clock import now_ms, show_time
from headrace.errors import ConfigError, HeadraceError
from headrace.ops.approved.running import running_workspace
from headrace.ops.metrics.latest import Latest
from headrace.ops.metrics.pulse import Beat, last_beat
from headrace.ops.overview import overview

_LASTS_SECONDS = 2.0
_SILENCE_MS = 60_000


class Readings:
    def __init__(self, folder: Workspace, catalog: Catalog, pulse: Path) -> None:
        self.catalog, self.log, self._pulse = catalog, AuditLog(catalog.cluster), pulse
        #: In a governed environment the approved files, and else the folder's.
        self.workspace = Latest(lambda: running_workspace(self.log, folder), _LASTS_SECONDS)
        self.overview = Latest(self._overview, _LASTS_SECONDS)
        self._kafka = Latest(lambda: catalog.cluster.topic(catalog.topic), _LASTS_SECONDS)

    def beat(self) -> Beat:
        return last_beat(self._pulse)

    def against_life(self) -> list[str]:
        """Only what a restart can mend: an outage elsewhere does not count."""
        return (
            ["the worker has been silent for a minute"] if now_ms() - self.beat().time > _SILENCE_MS else []
        )

    def against_readiness(self) -> list[str]:
        """A connector is left out, since one partner's outage should not hold up a deployment."""
        jobs = {name: one for name, one in self.beat().jobs.items() if not name.startswith("connector ")}
        reasons = [f"{name} is {one.state}" for name, one in jobs.items() if one.state != "running"]
        try:
            self._kafka.get(patience=2)
        except HeadraceError:
            reasons.append("Kafka does not answer, or has no catalog")
        return self.against_life() + reasons

    def _overview(self) -> dict[str, Any]:
        """A stream or join that has not been applied goes under `faults`, and hides no other."""
        faults, workspace = {}, self.workspace.get()
        lookups = dict.fromkeys(workspace.names(), self.catalog.get)
        for name, get in {
            **lookups,
            **dict.fromkeys(workspace.join_names(), self.catalog.get_join),
        }.items():
            try:
                get(name)
            except ConfigError as error:
                faults[name] = str(error)
        sound = [name for name in (*lookups, *workspace.join_names()) if name not in faults]
        found = overview(workspace, self.catalog, sound if faults else ()) if sound else {}
        empty: dict[str, Any] = {"streams": {}, "connectors": {}, "joins": {}}
        return empty | found | {"faults": faults, "time": show_time(now_ms())}
