"""A worker's acknowledgements. They are written on a thread of their own, so that no batch waits for one."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from headrace.client.audit_log import AuditLog
from headrace.errors import HeadraceError, Unreachable, discreet
from headrace.governance.events import Acknowledged
from headrace.governance.requests import unsigned
from headrace.governance.standing import Standing

log = logging.getLogger(__name__)

_LONGEST_FAULT = 1_000


class Acks:
    def __init__(self, audit: AuditLog, worker: str) -> None:
        self._audit, self._worker, self._writer = audit, worker, ThreadPoolExecutor(1, "acks")
        self._said: dict[str, object] = {}

    def say(
        self, resource: str, standing: Standing, slots: Iterable[int] = (), fault: str | None = None
    ) -> None:
        """Once for each stage, and again if a fault shows later."""
        if self._is_news(resource, standing, fault):
            self._writer.submit(self._write, resource, standing, tuple(sorted(slots)), fault)

    def say_after(self, resource: str, standing: Standing, load: Callable[[], object]) -> None:
        """For a resource that has no trial: whether this worker could load it."""
        if self._is_news(resource, standing, None):
            self._writer.submit(lambda: self._write(resource, standing, (), fault_of(load)))

    def close(self) -> None:
        self._writer.shutdown(cancel_futures=True)

    def _is_news(self, resource: str, standing: Standing, fault: str | None) -> bool:
        before, self._said[resource] = self._said.get(resource), (standing.executing, standing.due, fault)
        return bool(standing.due) and before != self._said[resource]

    def _write(self, resource: str, standing: Standing, slots: tuple[int, ...], fault: str | None) -> None:
        assert standing.executing
        assert standing.due
        if fault:
            log.error("%s: cannot run %s: %s", resource, standing.executing, fault)
        body = Acknowledged(
            proposal=standing.executing,
            step=standing.due,
            resource=resource,
            worker=self._worker,
            partitions=slots,
            fault=fault and fault[:_LONGEST_FAULT],
        )
        try:
            self._audit.append(unsigned(body))
        except HeadraceError as error:  # Most often the rollout has gone on meanwhile.
            log.debug("%s: not acknowledged: %s", resource, error)


def fault_of(load: Callable[[], object]) -> str | None:
    """An outage is no fault of what is loaded, and is raised."""
    try:
        load()
    except (Unreachable, KeyboardInterrupt):
        raise
    except BaseException as error:  # A panic in Polars is no Exception.
        return discreet(error)
    return None
