"""What is stored about a stream's quarantine: commands in the inbox, open sets, and retention deadlines.

Each quarantined record has an entry, a number in its slot's open set. The set is stored as a head, and chunks
that hold a cell for each entry. A cell is 0 once its entry is closed. Until then it holds the time of the
record's first quarantine, its class, and in a table whether a later version of its row has passed.
"""

import zlib
from array import array
from collections.abc import Iterable
from enum import IntEnum
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
import numpy as np
from confluent_kafka import Message

from headrace.catalog.catalog import Catalog
from headrace.catalog.manifest import Manifest
from headrace.core.clock import now_ms
from headrace.core.stored import StoredJson, require_version
from headrace.kafka import headers as h
from headrace.kafka.latest import last_record
from headrace.kafka.records import OFFSET_BITS

#: The format versions of the gate's headers in quarantine, of commands, and of open sets.
HEADERS_VERSION, COMMAND_VERSION, OPEN_SET_VERSION = 1, 2, 1

#: Entries in a chunk.
CHUNK = 4096
#: On the open topic, the key of a head. A chunk's key is its index.
HEAD = b"head"
#: The ways to close an entry that leave no record in any other topic. On the open topic, keys that start with
#: one of these and a colon list such entries.
DISCARDED, DUPLICATED = b"discarded", b"duplicate"
CLASSES = (None, "producer-bug", "contract-defect", "expected-exception")
#: Bits of a cell in a table. The first is set for a record whose row is known; neither is ever cleared.
OF_ROW, OVERTAKEN = 1 << 61, 1 << 62

DAY_MS = 86_400_000
_LONGEST_NOTICE_MS = 7 * DAY_MS

#: `truncate` goes from one slot to the others, and names no entry.
CommandAction = Literal["replay", "discard", "erase", "expire", "classify", "truncate"]
Superseded = Literal["", "yes", "unknown"]

_Long = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Partition = Annotated[int, msgspec.Meta(ge=0, lt=2 ** (62 - OFFSET_BITS))]
_Offset = Annotated[int, msgspec.Meta(ge=0, lt=2**OFFSET_BITS)]


class ReplayStage(IntEnum):
    #: It has yet to reach the slot that holds its entry, and counts nowhere.
    SENT = 0
    #: Its entry is closed, so it is owed an outcome.
    TAKEN = 1
    #: It has passed the rules, and is being forwarded to its home slot.
    ADMITTED = 2


class InboxCommand(msgspec.Struct, array_like=True, gc=False):
    """The last header of an inbox record. A replay has the record too; the last slot of its route gets it."""

    version: int
    action: CommandAction
    #: The entry that it is for. A record that fails again gets a new one.
    slot: int
    number: int
    #: Where and when the record first arrived, and its own timestamp.
    source: tuple[str, _Partition, _Offset]
    arrived: _Long
    timestamp: _Long
    #: How often the record has been replayed, this time included.
    attempts: int
    repaired: bool
    #: The contract that quarantined the record, which may no longer be the current one.
    contract: str
    #: When the command was given.
    time: _Long = 0
    #: The slots that it has yet to visit. Commands that take one route stay in order.
    route: tuple[int, ...] = ()
    stage: ReplayStage = ReplayStage.SENT
    #: The cell that its entry held. In a `classify` command, the class alone.
    cell: _Long = 0
    #: Whether the sender found a later version of the record's row. Empty if it found that there is none.
    superseded: Superseded = ""

    @property
    def found_later(self) -> Superseded:
        """What the open set knows of a later version, and else what the sender found."""
        if state := row_state_of(self.cell):
            return "yes" if state == "superseded" else ""
        return self.superseded

    @property
    def header(self) -> tuple[str, bytes]:
        return h.COMMAND, _encode(self)


_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(InboxCommand).decode


def command_among(headers: h.Headers | None, slots: int) -> InboxCommand | None:
    """The command, if it is valid. Use this on the inbox only: on the raw topic, anyone can set it."""
    if not headers or headers[-1][0] != h.COMMAND:
        return None
    try:
        command = _decode(headers[-1][1] or b"")
    except msgspec.DecodeError:
        return None
    if command.version != COMMAND_VERSION:
        require_version(command.version, COMMAND_VERSION, "a command in the inbox")
    return None if command.route and not 0 <= min(command.route) <= max(command.route) < slots else command


def cell_of(since: int, kind: int = 0) -> int:
    return since * len(CLASSES) + kind


def classified(cell: int, kind: int) -> int:
    return cell - cell % len(CLASSES) + kind


def since_of(cell: Any) -> Any:
    """Of a cell, or of each in an array."""
    return cell % OF_ROW // len(CLASSES)


def row_state_of(cell: int) -> Literal["stale", "superseded"] | None:
    """Whether consumers still lack this version of a row, or have a later one. None if that is not known."""
    return "superseded" if cell & OVERTAKEN else "stale" if cell & OF_ROW else None


def class_of(cell: int) -> str | None:
    return CLASSES[cell % len(CLASSES)]


class OpenSetSummary(NamedTuple):
    open: int
    oldest: int


class OpenSetHead(msgspec.Struct, array_like=True):
    #: The ids of the quarantine topic whose records these are, and of the open topic that has the copy.
    of: str
    told: str
    #: The number that the next record gets.
    next: int
    #: Every live chunk was written at this time or later.
    renewed: int
    #: The chunks that have an open cell. No other chunk is ever read.
    live: dict[int, OpenSetSummary] = {}

    def pack(self) -> bytes:
        return bytes([OPEN_SET_VERSION]) + msgspec.msgpack.encode(self)

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        require_version(packed[0], OPEN_SET_VERSION, "the quarantine's open set")
        return msgspec.msgpack.decode(packed[1:], type=cls)

    @property
    def summary(self) -> OpenSetSummary:
        chunks = self.live.values()
        return OpenSetSummary(sum(one.open for one in chunks), min((one.oldest for one in chunks), default=0))


def pack_chunk(cells: "array[int]") -> bytes:
    return zlib.compress(np.asarray(cells, "<i8").tobytes(), 1)


def unpack_chunk(packed: bytes | None) -> "array[int]":
    cells = np.frombuffer(zlib.decompress(packed), "<i8") if packed else np.zeros(CHUNK)
    return array("q", cells.astype(np.int64).tobytes())


def pack_entries(entries: list[tuple[int, int]]) -> bytes:
    """Each entry is a slot and a number."""
    return bytes([OPEN_SET_VERSION]) + zlib.compress(msgspec.msgpack.encode(entries), 1)


def unpack_entries(packed: bytes) -> list[tuple[int, int]]:
    require_version(packed[0], OPEN_SET_VERSION, "the quarantine's list of closed entries")
    return msgspec.msgpack.decode(zlib.decompress(packed[1:]), type=list[tuple[int, int]])


def summarise(cells: "array[int]") -> OpenSetSummary | None:
    values = np.asarray(cells)
    values = values[values > 0]
    return OpenSetSummary(len(values), int(since_of(values).min())) if len(values) else None


class QuarantineDeadlines(StoredJson, frozen=True, kw_only=True):
    """When quarantined records expire. The catalog keeps this under `expiry/STREAM`."""

    #: 0 once the contract has no retention.
    retention_ms: int
    #: Nothing expires before this time, so that people have notice of a new or shorter retention.
    not_before: int

    def of(self, first_quarantined: int) -> int:
        return max(first_quarantined + self.retention_ms, self.not_before)


def deadlines(catalog: Catalog, manifest: Manifest) -> QuarantineDeadlines | None:
    """None if nothing expires. Until a worker has seen the retention, the notice counts from now."""
    if not (retention := retention_of(manifest)):
        return None
    stored = catalog.load(_deadlines_key(manifest), QuarantineDeadlines)
    not_before = stored.not_before if stored else 0
    if not (stored and 0 < stored.retention_ms <= retention):
        not_before = max(not_before, now_ms() + min(retention // 2, _LONGEST_NOTICE_MS))
    return QuarantineDeadlines(retention_ms=retention, not_before=not_before)


def store_deadlines(catalog: Catalog, manifest: Manifest) -> None:
    """Fixes the notice for the manifest's retention, unless that is stored already."""

    def changed() -> QuarantineDeadlines | None:
        wanted, stored = deadlines(catalog, manifest), catalog.load(key, QuarantineDeadlines)
        if wanted is None and stored and stored.retention_ms:
            return QuarantineDeadlines(retention_ms=0, not_before=0)
        return None if wanted == stored else wanted

    catalog.update(key := _deadlines_key(manifest), changed)


def retention_of(manifest: Manifest) -> int | None:
    """None too for a topic that Headrace did not create, whose retention is its owner's to set."""
    return manifest.retention_ms if manifest.topics.quarantine in manifest.own_topics else None


def _deadlines_key(manifest: Manifest) -> str:
    return f"expiry/{manifest.stream}"


class QuarantineDepth(NamedTuple):
    open: int
    #: When the oldest open record was first quarantined, in milliseconds.
    oldest: int | None

    @classmethod
    def of(cls, heads: Iterable[Message]) -> "QuarantineDepth":
        """From the last record of each partition of the open topic."""
        slots = [(h.text_of(headers, h.DEPTH) or "0,0").split(",") for headers in h.read_headers(heads)[0]]
        times = [int(oldest) for count, oldest in slots if int(count)]
        return cls(sum(int(count) for count, _ in slots), min(times, default=None))


def quarantine_depth(catalog: Catalog, name: str) -> QuarantineDepth:
    """How many quarantined records are open, at a cost that does not grow with their number."""
    spans = catalog.cluster.topic_spans(catalog.get(name).topics.open)
    return QuarantineDepth.of(last_record(catalog.cluster, spans, wait=False).values())
