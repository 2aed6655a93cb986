"""The gate's stages with no broker: partitions are lists, and state is a dict."""

from collections import defaultdict, deque
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from headrace.catalog import topic_configs
from headrace.catalog.ledger import LedgerTotals
from headrace.catalog.manifest import OffsetMove, StreamTopics
from headrace.contracts.workspace import Workspace
from headrace.ops.quarantine.record import QuarantinedRecord
from headrace.pipelines.gate.inbox import InboxUnpacker
from headrace.pipelines.gate.offline import transaction_over, unapplied_manifest
from headrace.pipelines.gate.pipeline import Gate
from headrace.pipelines.limits.limiter import RateLimiter
from headrace.pipelines.processor.batch import RecordBatch
from headrace.schemas.model.violations import UnknownSchema
from tests.events import avro, unframed, write_stream
from tests.schemas.wire import parse

NOW = 1_800_000_000_000


class DriverRecord(NamedTuple):
    value: bytes | None
    key: bytes | None
    partition: int
    timestamp: int
    headers: list


def driver_manifest(stream, limits=None):
    """Four slots, and topics that are named for their roles."""
    return msgspec.structs.replace(
        unapplied_manifest(stream),
        partitions=4,
        topics=StreamTopics(**{role: role for role in StreamTopics.__struct_fields__}),
        moves=(OffsetMove(0, "", "start", ()),),
        limits=limits or topic_configs.limits_of(topic_configs.configs_by_role(2**20)),
    )


class GateDriver:
    def __init__(self, root, pipeline="", *, limits=None, **contract):
        write_stream(root, pipeline=pipeline, **contract)
        stream = Workspace(root).stream("events")
        self.schemas = {1: stream.schema}
        manifest = msgspec.structs.replace(driver_manifest(stream, limits), schema_id=1)
        self.gate = Gate.create(stream, manifest, self._schema)
        self.clear()

    def clear(self):
        self.now = NOW
        self.queues, self.offsets = defaultdict(deque), defaultdict(int)
        self.state = {slot: {} for slot in range(4)}
        self.validated, self.quarantine, self.totals = [], [], LedgerTotals()

    def limit_through(self, url, prefix):
        """Takes a new limiter, as a worker that starts again would. Its clock is `self.now`."""
        limits = self.gate.stream.pipeline.rate_limits
        self.limiter = RateLimiter(limits, url, prefix, self.gate.manifest, lambda: self.now)
        self.gate = replace(self.gate, charge=self.limiter.charge)
        return self

    def register(self, schema):
        self.schemas[len(self.schemas) + 1] = parse(schema)
        return len(self.schemas)

    def send(self, *records, key=None, partition=0, at=NOW, headers=None):
        for record in records:
            value = avro(record, 1) if isinstance(record, dict) else record
            self.queues["raw", partition].append(DriverRecord(value, key, partition, at, headers))
        return self

    def command(self, record, action="replay", *, value=None, via=None, cell=0, superseded=""):
        """Sends the command for a record of `self.quarantine`, to its own slot or else along `via`."""
        quarantined = QuarantinedRecord.read(record.partition, 0, record.key, record.value, record.headers)
        first, *route = via or [quarantined.slot]
        command = quarantined.command(action, repaired=value is not None)
        command.time, command.route, command.cell = self.now, tuple(route), cell
        command.superseded = superseded
        value = avro(value, 1) if isinstance(value, dict) else record.value if value is None else value
        headers = [*quarantined.headers, command.header]
        self.queues["inbox", first].append(DriverRecord(value, record.key, first, self.now, headers))
        return self

    def step(self, queues, most=10**9, stamped=True, commit=True):
        """Takes `most` records of each queue. What is deferred, or not committed, goes back."""
        taken = [
            (queue[0], self._take(queue))
            for queue in queues
            for _ in range(min(most, len(self.queues[queue])))
        ]
        batch = RecordBatch(
            topics=[topic for topic, _ in taken],
            partitions=[record.partition for _, (_, record) in taken],
            offsets=[offset for _, (offset, _) in taken],
            keys=[record.key for _, (_, record) in taken],
            values=[record.value for _, (_, record) in taken],
            headers=[record.headers for _, (_, record) in taken],
            timestamps=[record.timestamp for _, (_, record) in taken],
            stamped=np.full(len(taken), stamped),
            time=self.now,
        )
        states, left = self.transactions(), range(len(taken))
        try:
            inbox = InboxUnpacker(batch, states, self.gate.manifest, 10**9)
            records, stop = inbox.records, most * len(queues)  # So `most` can end a batch inside a pack.
            result, _ = self.gate.process(
                records.only(range(stop)) if stop < len(records) else records, states
            )
            result = inbox.complete(replace(result, deferred=[*result.deferred, *range(stop, len(records))]))
            left = result.deferred if commit else left
        finally:
            for topic, (offset, record) in map(taken.__getitem__, reversed(left)):
                self.queues[topic, record.partition].appendleft(record)
                self.offsets[topic, record.partition] = offset
        if commit:
            self.keep(states)
            self._write(result)

    def transactions(self):
        return {slot: transaction_over(state) for slot, state in self.state.items()}

    def keep(self, states):
        for slot, transaction in states.items():
            self.state[slot] |= transaction.written().as_dict()

    def _write(self, result):
        for tally in result.tallies.values():
            self.totals = self.totals.plus(tally)
        self.validated += map(DriverRecord._make, result.outputs["validated"])
        self.quarantine += map(DriverRecord._make, result.outputs["quarantine"])
        for record in map(DriverRecord._make, result.outputs["inbox"]):
            self.queues["inbox", record.partition].append(record)

    @property
    def waiting(self):
        return sorted(queue for queue, records in self.queues.items() if records)

    def drain(self, **options):
        while self.waiting:
            self.step(self.waiting, **options)
        return self

    @property
    def accepted(self):
        return [record.value and unframed(record.value) for record in self.validated]

    @property
    def outcome_counts(self):
        return tuple(
            self.totals.counts.get(name, 0) for name in ("received", "accepted", "quarantined", "duplicates")
        )

    def _take(self, queue):
        self.offsets[queue] += 1
        return self.offsets[queue] - 1, self.queues[queue].popleft()

    def _schema(self, ref):
        if ref not in self.schemas:
            raise UnknownSchema(f"schema {ref} is not in the registry")
        return self.schemas[ref]
