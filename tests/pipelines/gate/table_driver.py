"""A GateDriver for change events."""

import zlib
from functools import partial

import msgspec

from headrace.catalog.manifest import OffsetMove
from headrace.catalog.quarantine import row_state_of
from headrace.kafka import headers as h
from headrace.pipelines.gate.pipeline import Gate
from headrace.pipelines.gate.quarantine_commands import OpenSets
from tests.connect_converters import AVRO
from tests.events import rules_of
from tests.gate_driver import GateDriver, driver_manifest
from tests.schemas.debezium.tables import PROPERTIES, TableStream

#: Below the balance that the contract allows.
BAD = -5000
RUN = "__debezium.context.runId"


def open_records(driver):
    """Each with its row's state."""
    sets = OpenSets(driver.transactions(), driver.gate.manifest, driver.now)
    cells = (sets[one.partition][int(dict(one.headers)[h.ENTRY])] for one in driver.quarantine)
    return [(one, row_state_of(cell)) for one, cell in zip(driver.quarantine, cells, strict=True) if cell]


class TableDriver(GateDriver):
    def __init__(self, root, converter=AVRO, table=None, pipeline="", properties=PROPERTIES, schema=None):
        self._files = partial(TableStream, root, converter, table, cdc=f"debezium\n{pipeline}", schema=schema)
        self.source = self._files(properties)
        self.table, self.gate = self.source.table, None
        self.use(properties)
        self.clear()

    def clear(self):
        super().clear()
        #: By key, value and run.
        self.events = {}
        self.stale = {}

    def use(self, properties):
        stream = self._files(properties).stream
        manifest = self.gate.manifest if self.gate else driver_manifest(stream)
        self.gate = Gate.create(stream, manifest, self.source.lookup)
        return self

    def mend(self):
        """Allows any balance."""
        return self.use(PROPERTIES | {"balance": "{logicalType: number, physicalType: 'numeric(12,2)'}"})

    def emit(self, *lists):
        """Partitions by the key's bytes, as a connector does."""
        for events in lists:
            for event, (key, value, headers) in zip(events, self.source.records(events), strict=True):
                self.events[key, value, h.text_of(headers, RUN)], self.now = event, self.now + 1
                self.send(value, key=key, partition=zlib.crc32(key or b"") % 4, at=self.now, headers=headers)
        return self

    def replay(self, *records):
        for record in records or [one for one, _ in open_records(self)]:
            self.command(record)
        return self.drain()

    def seek(self, raw):
        """Back to the start. `raw` is a copy of `queues` from before anything was read."""
        manifest, self.now = self.gate.manifest, self.now + 1
        moves = *manifest.moves, OffsetMove(self.now, "", "seek", ())
        self.gate = Gate.create(
            self.gate.stream, msgspec.structs.replace(manifest, moves=moves), self.source.lookup
        )
        for queue, records in raw.items():
            self.queues[queue], self.offsets[queue] = records.copy(), 0
        return self

    def step(self, queues, **options):
        """As a worker that holds only the slots of those queues."""
        whole, self.state = self.state, {slot: self.state[slot] for _, slot in queues}
        try:
            super().step(queues, **options)
        finally:
            self.state = whole

    def _write(self, result):
        super()._write(result)
        self.stale |= {
            slot: one.stale_rows for slot, one in result.tallies.items() if one.stale_rows is not None
        }

    @property
    def stale_rows(self):
        return sum(self.stale.values())

    @property
    def passed(self):
        return [self.events[one.key, one.value, h.text_of(one.headers, RUN)] for one in self.validated]

    @property
    def open(self):
        """The rule and the row's state of each open record."""
        return [(rules_of(one.headers)[0][0], state) for one, state in open_records(self)]
