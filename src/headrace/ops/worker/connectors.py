"""A workspace's connectors as jobs of a worker, within its memory budget."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from headrace.catalog.catalog import Catalog
from headrace.connectors.config.files import connector_files, connector_warnings, target_stream
from headrace.connectors.paging.reader import BATCH_BYTES
from headrace.connectors.runtime.handle import open_connector
from headrace.connectors.runtime.task import ConnectorJob
from headrace.contracts.stream import Stream
from headrace.contracts.workspace import Workspace
from headrace.core.jobs import JobSpec
from headrace.kafka.membership import GroupMembership
from headrace.pipelines.processor.budget import MemoryAllowance, MemoryBudget

log = logging.getLogger(__name__)


def connector_jobs(
    workspace: Workspace,
    catalog: Catalog,
    streams: Sequence[Stream],
    worker: str,
    *,
    drain: bool,
    budget: MemoryBudget,
) -> dict[str, JobSpec]:
    """Each is named `connector NAME`, which no stream can be. One whose file is faulty stops alone."""
    by_name = {stream.name: stream for stream in streams}

    def start(name: str) -> ConnectorJob:
        handle = open_connector(workspace, catalog, name)
        store, stream = handle.store, target_stream(name, handle.connector, by_name[handle.connector.stream])
        store.require()
        for warning in connector_warnings(name, handle.connector, stream):
            log.warning("%s", warning)
        membership = GroupMembership(store.cluster.env, store.group, store.partition.topic, worker)
        return _BudgetedConnectorJob(handle, stream, membership, drain, allowance=budget.join())

    return {f"connector {name}": JobSpec(partial(start, name)) for name in connector_files(workspace)}


@dataclass(eq=False, kw_only=True)
class _BudgetedConnectorJob(ConnectorJob):
    allowance: MemoryAllowance

    def step(self) -> int:
        self.allowance.renew()
        # An item is in memory several times: as parsed, as decoded, and in the producer's queue.
        self.batch_bytes = min(BATCH_BYTES, self.allowance.batch_bytes // 8)
        return super().step()

    def close(self) -> None:
        self.allowance.close()
        super().close()
