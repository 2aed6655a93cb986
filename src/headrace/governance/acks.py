"""Workers' acknowledgements of a rollout's steps.

They travel on `headrace.monitor`, because only workers may write that topic. The audit topic would not do:
every approver, proposer and operator writes there.
"""

import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import msgspec

from headrace.catalog.monitor import monitor_state_topic
from headrace.core.errors import ConfigError, HeadraceError, Unreachable, safe_message
from headrace.core.stored import load_json
from headrace.governance.events import WorkerAck
from headrace.governance.versions import ResourceVersion
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import offset_of
from headrace.kafka.sender import Sender

log = logging.getLogger(__name__)

VERSION = 1

#: The monitor's own records are keyed by stream, and no stream's name holds a slash.
_KEY = b"rollout/"
_LONGEST_FAULT = 1_000
_RETRY_SECONDS = 2.0


class _StoredAck(msgspec.Struct, frozen=True):
    version: int
    ack: WorkerAck


def write_ack(cluster: Cluster, ack: WorkerAck) -> None:
    """Compaction keeps the last one of each resource and worker."""
    key, value = _KEY + f"{ack.resource}/{ack.worker}".encode(), msgspec.json.encode(_StoredAck(VERSION, ack))
    with Sender(cluster.env) as sender:
        sender.send(cluster.topic(monitor_state_topic(cluster)).name, 0, key, value)


class AckReader:
    """One proposal's acknowledgements. Each call reads only what is new in the topic."""

    def __init__(self, cluster: Cluster, proposal: str) -> None:
        self._cluster, self._proposal = cluster, proposal
        self._offset = 0
        self._latest: dict[tuple[str, str], WorkerAck] = {}

    def latest(self) -> list[WorkerAck]:
        """The last one of each resource and worker. A record that cannot be read is logged and skipped."""
        partition = self._cluster.topic(monitor_state_topic(self._cluster)).partitions[0]
        span = self._cluster.spans([partition])[partition]
        for message in self._cluster.read({partition: range(max(span.start, self._offset), span.stop)}):
            if (message.key() or b"").startswith(_KEY):
                try:
                    ack = load_json(
                        message.value(), _StoredAck, VERSION, f"{partition}:{offset_of(message)}"
                    ).ack
                except ConfigError as error:
                    log.warning("skipped an acknowledgement: %s", error)
                    continue
                if ack.proposal == self._proposal:
                    self._latest[ack.resource, ack.worker] = ack
        self._offset = span.stop
        return list(self._latest.values())


class AckWriter:
    """A worker's own. They are written on a separate thread, so that no batch waits for one."""

    def __init__(self, cluster: Cluster, worker: str) -> None:
        self._cluster, self._worker, self._writer = cluster, worker, ThreadPoolExecutor(1, "acks")
        self._said: dict[str, object] = {}
        self._closed = threading.Event()

    def say(
        self, resource: str, standing: ResourceVersion, slots: Iterable[int] = (), fault: str | None = None
    ) -> None:
        """Once for each stage, and again if a fault shows later."""
        if news := self._news(resource, standing, fault):
            self._writer.submit(self._write, resource, standing, tuple(sorted(slots)), lambda: fault, news)

    def say_after(self, resource: str, standing: ResourceVersion, load: Callable[[], object]) -> None:
        """For a resource that has no trial: whether this worker could load it."""
        if news := self._news(resource, standing, None):
            self._writer.submit(self._write, resource, standing, (), lambda: fault_of(load), news)

    def close(self) -> None:
        self._closed.set()
        self._writer.shutdown(cancel_futures=True)

    def _news(self, resource: str, standing: ResourceVersion, fault: str | None) -> object:
        """What there is to say of the resource, unless it has been said."""
        before, self._said[resource] = self._said.get(resource), (standing.executing, standing.due, fault)
        return self._said[resource] if standing.due and before != self._said[resource] else None

    def _write(
        self,
        resource: str,
        standing: ResourceVersion,
        slots: tuple[int, ...],
        find_fault: Callable[[], str | None],
        news: object,
    ) -> None:
        """After an outage it goes to the back of the queue, until there is something newer to say."""
        assert standing.executing
        assert standing.due
        try:
            if fault := find_fault():
                log.error("%s: cannot run %s: %s", resource, standing.executing, fault)
            ack = WorkerAck(
                proposal=standing.executing,
                step=standing.due,
                resource=resource,
                worker=self._worker,
                partitions=slots,
                fault=fault and fault[:_LONGEST_FAULT],
            )
            write_ack(self._cluster, ack)
        except HeadraceError as error:
            log.warning("%s: cannot acknowledge %s yet: %s", resource, standing.executing, error)
            if not self._closed.wait(_RETRY_SECONDS) and self._said[resource] == news:
                self._writer.submit(self._write, resource, standing, slots, find_fault, news)


def fault_of(load: Callable[[], object]) -> str | None:
    """An outage is no fault of what is loaded, and is raised."""
    try:
        load()
    except (Unreachable, KeyboardInterrupt):
        raise
    except BaseException as error:  # A panic in Polars is no Exception.
        return safe_message(error)
    return None
