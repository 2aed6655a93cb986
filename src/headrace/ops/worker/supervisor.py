"""A worker: one thread a job, so that one job's outage stalls no other."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from headrace.core.errors import (
    NEEDS_A_PERSON,
    Blocked,
    HeadraceError,
    Refused,
    Unreachable,
    safe_message,
    safe_traceback,
)
from headrace.core.jobs import Job, JobSpec
from headrace.pipelines.processor.tasks import OffsetGap

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 3.0
_REMIND_SECONDS = 30.0
_ROSTER_SECONDS = 0.5
#: How long a drain retries while Blocked. Brokers learn of a new topic, right or password with some delay.
_BLOCKED_SECONDS = 5.0
#: After so long without Blocked, the next one is a new trouble, and gets that time anew.
_UNBLOCKED_SECONDS = 20.0


def run_jobs(specs: Mapping[str, JobSpec], stop: threading.Event, *, drain: bool) -> None:
    """Runs until `stop` is set or every job has ended. Then raises what ended a job, if anything did."""
    ended = {name: threading.Event() for name in specs}
    runners = [
        _JobThread(
            name,
            spec,
            stop,
            ended[name],
            [ended[one] for one in spec.after if one in ended] if drain else None,
        )
        for name, spec in specs.items()
    ]
    for runner in runners:
        runner.start()
    essential = [runner for runner in runners if not specs[runner.name].auxiliary]
    for runner in essential:
        runner.join()
    if len(essential) < len(runners) and any(runner.failure for runner in essential):
        stop.set()
    for runner in runners:
        runner.join()
    for runner in runners:
        if runner.failure:
            raise runner.failure


def run_changing_jobs(roster: Callable[[], Mapping[str, JobSpec]], stop: threading.Event) -> None:
    """As `work`, for duties that change. Ends with an error only once all real work has failed."""
    runners: dict[str, _JobThread] = {}
    try:
        while not stop.is_set():
            specs = roster()
            for name in [name for name, runner in runners.items() if not runner.does(specs.get(name))]:
                _dismiss([runners.pop(name)])
                log.info("%s: %s", name, "starts anew" if name in specs else "is no longer run")
            for name in specs.keys() - runners.keys():
                runners[name] = _JobThread(name, specs[name], threading.Event(), threading.Event(), None)
                runners[name].start()
            essential = [name for name in runners if not specs[name].auxiliary] or runners
            if (failures := [runners[name].failure for name in essential]) and all(failures) and failures[0]:
                raise failures[0]
            stop.wait(_ROSTER_SECONDS)
    finally:
        _dismiss(list(runners.values()))


def _dismiss(runners: "list[_JobThread]") -> None:
    for runner in runners:
        runner.halt.set()
    for runner in runners:
        runner.join()


class _JobThread(threading.Thread):
    def __init__(
        self,
        name: str,
        spec: JobSpec,
        stop: threading.Event,
        ended: threading.Event,
        feeders: list[threading.Event] | None,
    ) -> None:
        """`feeders` is None unless the job is to end once drained."""
        super().__init__(name=name, daemon=True)
        self.failure: BaseException | None = None
        self._duty, self.halt, self._ended, self._feeders = spec, stop, ended, feeders
        self._job: Job | None = None
        self._setbacks = 0
        self._records = 0
        self._reason = ""
        self._blocked_since = self._blocked_last = math.inf
        self._told = time.monotonic()

    def does(self, spec: JobSpec | None) -> bool:
        return spec is not None and (
            spec.revision == self._duty.revision or (spec.reloads and self.is_alive())
        )

    def run(self) -> None:
        try:
            while not self.halt.is_set() and not self._attempt():
                pass
        except BaseException as error:
            self.failure = error
            log.error("%s: stopped: %s", self.name, safe_message(error))
            self._say(error)
        finally:
            try:
                if self._job:
                    self._job.close()
            finally:
                self._ended.set()

    def _attempt(self) -> bool:
        """One step. True once a drain is over."""
        if time.monotonic() - self._blocked_last > _UNBLOCKED_SECONDS:
            self._blocked_since = math.inf
        try:
            job = self._job = self._job or self._duty.start()
            self._note_progress(job.step())
            return self._feeders is not None and all(one.is_set() for one in self._feeders) and job.drained()
        except BaseException as error:  # A panic in Polars is no Exception.
            if not self._worth_waiting(error):
                raise
            if isinstance(error, Blocked) and self._feeders is not None:
                self._blocked_since = min(self._blocked_since, time.monotonic())
                if time.monotonic() - self._blocked_since >= _BLOCKED_SECONDS:
                    raise Refused(f"{self.name} was not drained: {error}") from None
            self._wait(error)
            if isinstance(error, Blocked):
                self._blocked_last = time.monotonic()
            return False

    def _worth_waiting(self, error: BaseException) -> bool:
        """Only a worker that runs on waits at a gap, or after an error that we did not foresee."""
        return isinstance(error, Unreachable) or (_needs_a_person(error) and self._feeders is None)

    def _wait(self, error: BaseException) -> None:
        reason = _reason(error, safe_traceback(error))
        if not self._setbacks or reason != self._reason or time.monotonic() - self._told > _REMIND_SECONDS:
            log.warning("%s: waiting: %s", self.name, reason)
            self._told, self._reason = time.monotonic(), reason
        if not self.halt.is_set():  # Saying it takes a transaction, which the outage may hold up.
            self._say(error)
        self.halt.wait(min(_LONGEST_PAUSE, 0.1 * 2 ** min(self._setbacks, 10)))
        self._setbacks += 1

    def _say(self, error: BaseException) -> None:
        # The text of an error that we did not write may hold a record's values.
        reason = _reason(error, f"{type(error).__name__}; see the worker's log")
        if self._job:
            with suppress(HeadraceError):
                self._job.report_waiting(reason)

    def _note_progress(self, records: int) -> None:
        self._records += records
        if records:
            self._blocked_since = math.inf
        if self._setbacks and records:
            log.info("%s: going on", self.name)
            self._setbacks = 0
        if self._records and time.monotonic() - self._told > _REMIND_SECONDS:
            log.info("%s: handled %s more records", self.name, f"{self._records:,}")
            self._told, self._records = time.monotonic(), 0


def _needs_a_person(error: BaseException) -> bool:
    return isinstance(error, Blocked | OffsetGap) or not isinstance(error, HeadraceError)


def _reason(error: BaseException, if_unforeseen: str) -> str:
    text = str(error) if isinstance(error, HeadraceError) else if_unforeseen
    return text if isinstance(error, Unreachable) and not _needs_a_person(error) else NEEDS_A_PERSON + text
