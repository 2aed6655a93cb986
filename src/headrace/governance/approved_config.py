"""What a worker may run, as it has verified that for itself from the audit topic."""

import logging
import math
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from headrace.config.documents import parse_document
from headrace.contracts.workspace import Workspace
from headrace.core.clock import now_ms
from headrace.core.errors import ConfigError, Refused
from headrace.governance.audit_log import AuditLog
from headrace.governance.chain import ChainHead
from headrace.governance.events import Files
from headrace.governance.files import checkout
from headrace.governance.policy import POLICY
from headrace.governance.resources import resources_of
from headrace.governance.versions import ResourceVersion, resource_versions
from headrace.ops.risk import assess_risk

log = logging.getLogger(__name__)

#: No batch is judged by an answer older than this.
STALE_SECONDS = 2.0


class ApprovedResource(NamedTuple):
    """Each workspace holds one resource, with the streams that it names."""

    standing: ResourceVersion
    #: None if it is not to be run.
    running: Workspace | None
    candidate: Workspace | None


class ApprovedConfig:
    """Threads may share it."""

    def __init__(self, audit: AuditLog) -> None:
        self._audit, self._book, self._lock = audit, audit.governed(), threading.Lock()
        self._head, self._read, self._distrust = ChainHead(), -math.inf, ""
        self._standings: Mapping[str, ResourceVersion] = {}
        self._terms: Mapping[str, ApprovedResource] = {}
        self._tree: Files = {}
        self.refresh()

    @property
    def whole(self) -> Workspace:
        """All that is running."""
        return checkout(self._audit.env, self._tree)

    def terms(self) -> Mapping[str, ApprovedResource]:
        """By resource. Raises Unreachable rather than go by an old answer."""
        if time.monotonic() - self._read > STALE_SECONDS:
            self.refresh()
        return self._terms

    def refresh(self) -> None:
        with self._lock, self._audit.lock:
            asked = time.monotonic()
            self._catch_up()
            if self._book.head != self._head or any(one.overrides for one in self._standings.values()):
                if (found := resource_versions(self._book, now_ms(), assess_risk)) != self._standings:
                    self._adopt(found)
                self._head = self._book.head
            self._read = asked

    def _catch_up(self) -> None:
        """Cutting the log neither brings an older version back nor stops the stream."""
        try:
            self._book, self._distrust = self._audit.governed(), ""
        except (Refused, ConfigError) as error:
            if str(error) != self._distrust:
                log.error("going on with what was verified before: %s", error)
            self._distrust = str(error)

    def _adopt(self, found: Mapping[str, ResourceVersion]) -> None:
        running = {name: self._runnable(name, one) for name, one in found.items() if name != POLICY}
        self._terms = {
            name: ApprovedResource(
                standing,
                self._alone(name, running),
                self._alone(name, resources_of(standing.trial.tree)) if standing.trial else None,
            )
            for name, standing in found.items()
            if name != POLICY
        }
        self._tree = {path: text for files in running.values() for path, text in files.items()}
        self._standings = found

    def _runnable(self, name: str, standing: ResourceVersion) -> Files:
        safe = not standing.doubts or standing.files or self._may_fall_back(name, standing.sound)
        if standing.doubts and standing.doubts != getattr(self._standings.get(name), "doubts", ()):
            log.error(
                "%s: %s passed as a low risk and is a high one; %s until it is approved",
                name,
                " and ".join(standing.doubts),
                "running the version before" if safe and standing.sound else "stopped",
            )
        return standing.sound if safe else {}

    def _may_fall_back(self, name: str, sound: Files) -> bool:
        """Not if that could show what is now personal, or leave a major version's topic without records."""
        kind, _, stream = name.partition("/")
        with suppress(ConfigError):
            if kind == "stream":
                old, new = (checkout(self._audit.env, one).stream(stream) for one in (sound, self._book.tree))
                personal = {one.major: one.contract.personal for one in old.versions}
                return all(
                    one.major in personal and one.contract.personal <= personal[one.major]
                    for one in new.versions
                )
        return True

    def _alone(self, name: str, resources: Mapping[str, Files]) -> Workspace | None:
        if not (files := resources.get(name)):
            return None
        parts = [files, *(resources.get(f"stream/{stream}") for stream in _streams_named(files))]
        tree = {path: text for part in parts for path, text in (part or {}).items()}
        return checkout(self._audit.env, tree) if all(parts) else None


def _streams_named(files: Files) -> list[object]:
    """A join's sides, or a connector's stream."""
    entry, text = next(iter(files.items()))
    data = parse_document(text, entry).data
    keys = data if isinstance(data, dict) else {}
    sides = keys["join"] if isinstance(keys.get("join"), dict) else {}
    return [name for name in (keys.get("stream"), sides.get("left"), sides.get("right")) if name]
