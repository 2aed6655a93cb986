"""Workers' acknowledgements of a rollout's steps.

They travel on `headrace.monitor`, because only workers may write that topic. The audit topic would not do:
every approver, proposer and operator writes there.
"""

import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka import Message
from msgspec.structs import replace

from headrace.core.errors import ConfigError, HeadraceError, Unreachable, safe_message
from headrace.core.stored import StoredJson
from headrace.governance.events import WorkerAck
from headrace.governance.versions import ResourceVersion
from headrace.kafka.clients import Sender
from headrace.kafka.cluster import Cluster
from headrace.kafka.latest import LatestByKey
from headrace.kafka.records import offset_of

log = logging.getLogger(__name__)

#: The monitor's own records are keyed by stream, and no stream's name holds a slash.
_KEY_PREFIX = b"rollout/"
_LONGEST_FAULT = 1_000
_RETRY_SECONDS = 2.0


class _StoredAck(StoredJson, frozen=True, kw_only=True):
    ack: WorkerAck


def monitor_state_topic(cluster: Cluster) -> str:
    """It holds the monitor's state, and the acknowledgements."""
    return f"{cluster.env.prefix}headrace.monitor"


def write_ack(cluster: Cluster, ack: WorkerAck) -> None:
    """Compaction keeps the last one of each resource and worker."""
    key = _KEY_PREFIX + f"{ack.resource}/{ack.worker}".encode()
    with Sender(cluster.env) as sender:
        sender.send(cluster.topic(monitor_state_topic(cluster)).name, 0, key, _StoredAck(ack=ack).dump())


class AckReader:
    def __init__(self, cluster: Cluster, proposal: str) -> None:
        self._cluster, self._topic, self._proposal = cluster, monitor_state_topic(cluster), proposal
        self._table = LatestByKey(cluster, self._topic, accept=self._accepts)

    def latest(self) -> list[WorkerAck]:
        """The last one of each resource and worker. Raises if the topic is missing."""
        self._cluster.topic(self._topic)
        return [self._parse(message) for message in self._table.snapshot().values()]

    def _accepts(self, message: Message) -> bool:
        is_ack = (message.key() or b"").startswith(_KEY_PREFIX)
        try:
            return is_ack and self._parse(message).proposal == self._proposal
        except ConfigError as error:
            log.warning("skipped an acknowledgement: %s", error)
            return False

    def _parse(self, message: Message) -> WorkerAck:
        return _StoredAck.load(message.value(), f"{message.topic()}:0:{offset_of(message)}").ack


class AckWriter:
    """Writes one worker's acknowledgements on a separate thread, so that no batch waits for one."""

    def __init__(self, cluster: Cluster, worker: str) -> None:
        self._cluster, self._worker, self._pool = cluster, worker, ThreadPoolExecutor(1, "acks")
        #: By resource, the proposal, stage and fault that were last submitted.
        self._latest: dict[str, object] = {}
        self._closed = threading.Event()

    def acknowledge(
        self,
        resource: str,
        version: ResourceVersion,
        slots: Iterable[int] = (),
        fault: str | None = None,
        probe: Callable[[], object] | None = None,
    ) -> None:
        """Writes once for each stage, and again if `fault` changes. What `probe` raises is the fault."""
        status = version.executing, version.due, fault
        before, self._latest[resource] = self._latest.get(resource), status
        if version.executing and version.due and before != status:
            ack = WorkerAck(
                version.executing, version.due, resource, self._worker, tuple(sorted(slots)), fault
            )
            self._pool.submit(self._write, ack, probe)

    def close(self) -> None:
        self._closed.set()
        self._pool.shutdown(cancel_futures=True)

    def _write(self, ack: WorkerAck, probe: Callable[[], object] | None) -> None:
        """After an outage it is queued again, unless a newer acknowledgement has replaced it."""
        try:
            if fault := fault_of(probe) if probe else ack.fault:
                log.error("%s: cannot run %s: %s", ack.resource, ack.proposal, fault)
            write_ack(self._cluster, replace(ack, fault=fault and fault[:_LONGEST_FAULT]))
        except HeadraceError as error:
            log.warning("%s: cannot acknowledge %s yet: %s", ack.resource, ack.proposal, error)
            closed = self._closed.wait(_RETRY_SECONDS)
            if not closed and self._latest[ack.resource] == (ack.proposal, ack.step, ack.fault):
                self._pool.submit(self._write, ack, probe)


def fault_of(load: Callable[[], object]) -> str | None:
    """What `load` raises, as a message without record values. An outage is no fault, and is raised."""
    try:
        load()
    except (Unreachable, KeyboardInterrupt):
        raise
    except BaseException as error:  # A panic in Polars is no Exception.
        return safe_message(error)
    return None
