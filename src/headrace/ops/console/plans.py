"""A replay or a discard in two steps: a dry run, and then the act, on the very records that were tried.

trying -> ready -> running -> done; either working state can end in failed.
"""

import logging
import secrets
import threading
from collections.abc import Callable
from typing import Any, Literal

from headrace.core.clock import now_ms, show_time
from headrace.core.errors import ConfigError, HeadraceError, Refused, safe_message, safe_traceback
from headrace.ops.console.forms import PlanForm, RunForm
from headrace.ops.quarantine import Quarantine
from headrace.ops.quarantine.commands import discard_records, require_reason
from headrace.ops.quarantine.repair import Assignments
from headrace.ops.quarantine.replay import dry_run_replay, replay_records
from headrace.ops.quarantine.selection import FrozenSelector

log = logging.getLogger(__name__)

MOST_KEPT, MOST_AT_ONCE = 20, 3
State = Literal["trying", "ready", "running", "done", "failed"]


class QuarantinePlan:
    """Making one raises ConfigError for a faulty condition or repair."""

    def __init__(self, quarantine: Quarantine, draft: PlanForm) -> None:
        if draft.set and draft.action == "discard":
            raise ConfigError("a discard repairs nothing; leave `set` out")
        self.id, self.stream, self.action = secrets.token_hex(8), quarantine.name, draft.action
        self.state: State = "trying"
        self._chooser = FrozenSelector(quarantine, draft.select.selection())
        self._repair = Assignments(draft.set, self._chooser) if draft.set else None
        self._told: dict[str, Any] = dict.fromkeys(("dry_run", "began", "progress", "result", "error"))

    @property
    def busy(self) -> bool:
        return self.state in ("trying", "running")

    def shown(self) -> dict[str, Any]:
        """Without its condition and repair, which may spell out a record's values."""
        return {
            "id": self.id,
            "stream": self.stream,
            "action": self.action,
            "state": self.state,
            **self._told,
        }

    def try_out(self) -> None:
        if self.action == "replay":
            self._begin("dry_run", lambda: dry_run_replay(self._chooser, self._repair), "ready")
        else:
            self._begin("dry_run", lambda: {"selected": sum(map(len, self._chooser.selected()))}, "ready")

    def carry_out(self, go: RunForm) -> None:
        def act() -> dict[str, Any]:
            if self.action == "discard":
                return discard_records(self._chooser, go.reason, self._hear)
            return replay_records(
                self._chooser, self._repair, rate=go.rate, reason=go.reason, progress=self._hear
            )

        if self.state != "ready":
            raise Refused(f"the plan is {self.state}; only one that is ready can be run, and only once")
        if self.action == "discard":
            require_reason(go.reason, "discard")
        self.state, self._told["began"] = "running", show_time(now_ms())
        self._begin("result", act, "done")

    def _begin(self, key: str, work: Callable[[], dict[str, Any]], then: State) -> None:
        def run() -> None:
            try:
                self._told[key], self.state = work(), then
            except BaseException as error:  # A panic in Polars is no Exception.
                if not isinstance(error, HeadraceError):
                    log.error("a %s failed: %s", self.action, safe_traceback(error))
                self._told["error"], self.state = safe_message(error), "failed"

        threading.Thread(target=run, name=f"plan {self.id}", daemon=True).start()

    def _hear(self, doing: str, done: int, total: int | None) -> None:
        self._told["progress"] = {"doing": doing, "done": done, "total": total}


class QuarantinePlans:
    """The latest few, in memory."""

    def __init__(self) -> None:
        self._plans: dict[str, QuarantinePlan] = {}
        self._lock = threading.Lock()

    def draw(self, quarantine: Quarantine, draft: PlanForm) -> QuarantinePlan:
        plan = QuarantinePlan(quarantine, draft)
        with self._lock:
            self._require_room()
            for old in [one for one in self._plans.values() if not one.busy][: 1 - MOST_KEPT]:
                del self._plans[old.id]
            self._plans[plan.id] = plan
            plan.try_out()
        return plan

    def run(self, id: str, go: RunForm) -> QuarantinePlan:
        with self._lock:
            self._require_room()
            (plan := self.get(id)).carry_out(go)
        return plan

    def get(self, id: str) -> QuarantinePlan:
        if plan := self._plans.get(id):
            return plan
        raise Refused("that plan is no longer known; make another dry run")

    def begun(self, stream: str) -> list[dict[str, Any]]:
        """Newest first."""
        with self._lock:
            shown = [plan.shown() for plan in reversed(self._plans.values()) if plan.stream == stream]
        return [one for one in shown if one["began"]]

    def _require_room(self) -> None:
        if sum(plan.busy for plan in self._plans.values()) >= MOST_AT_ONCE:
            raise Refused(f"{MOST_AT_ONCE} dry runs or replays are under way here; wait for one to end")
