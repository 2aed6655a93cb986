from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from headrace.catalog.catalog import Catalog
from headrace.connectors.config.files import connector_files, connector_warnings, target_stream
from headrace.connectors.paging.reader import BATCH_BYTES
from headrace.connectors.runtime.handle import ConnectorHandle, open_connector
from headrace.connectors.runtime.task import ConnectorJob
from headrace.contracts.stream import Stream
from headrace.contracts.workspace import Workspace
from headrace.core.jobs import JobSpec
from headrace.kafka.membership import GroupMembership
from headrace.ops.connectors import log
from headrace.pipelines.processor.budget import MemoryAllowance, MemoryBudget


class _BudgetedConnectorJob(ConnectorJob):
    def __init__(
        self,
        handle: ConnectorHandle,
        stream: Stream,
        membership: GroupMembership,
        allowance: MemoryAllowance,
        *,
        drain: bool,
    ) -> None:
        self._allowance = allowance
        super().__init__(replace(handle, batch_bytes=self._batch_bytes), stream, membership, drain=drain)

    def close(self) -> None:
        self._allowance.close()
        super().close()

    def step(self) -> int:
        self._allowance.renew()
        return super().step()

    def _batch_bytes(self) -> int:
        """An item is held as parsed, as judged and in the producer's queue."""
        return min(BATCH_BYTES, self._allowance.batch_bytes // 8)


def connector_jobs(
    workspace: Workspace,
    catalog: Catalog,
    streams: Sequence[Stream],
    worker: str,
    *,
    drain: bool,
    budget: MemoryBudget | None = None,
) -> dict[str, JobSpec]:
    """Named `connector NAME`, which no stream can be. One whose file is faulty stops alone."""
    by_name = {stream.name: stream for stream in streams}

    def start(name: str) -> ConnectorJob:
        handle = open_connector(workspace, catalog, name)
        store, stream = handle.store, target_stream(name, handle.connector, by_name[handle.connector.stream])
        store.require()
        for caution in connector_warnings(handle.name, handle.connector, stream):
            log.warning("%s", caution)
        membership = GroupMembership(store.cluster.env, store.group, store.partition.topic, worker)
        return _BudgetedConnectorJob(
            handle, stream, membership, (budget or MemoryBudget()).join(), drain=drain
        )

    return {f"connector {name}": JobSpec(partial(start, name)) for name in connector_files(workspace)}
