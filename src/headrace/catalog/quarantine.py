"""What an operator asks of a quarantined record, as it travels through the inbox.

The stored form of a slot's open set: a head, and chunks that hold a cell for each quarantined record.

A cell is 0 once its record is closed. Until then it holds the time of the first quarantine, and the class.
"""

import zlib
from array import array
from enum import IntEnum
from typing import Annotated, Literal, NamedTuple, Self

import msgspec
import numpy as np

from headrace.catalog.catalog import Catalog
from headrace.catalog.manifest import Manifest
from headrace.core.clock import now_ms
from headrace.core.stored import load_json, require_version
from headrace.kafka import headers as h
from headrace.kafka.records import OFFSET_BITS

COMMAND_VERSION = 2

CommandAction = Literal["replay", "discard", "erase", "expire", "classify"]
Superseded = Literal["", "yes", "unknown"]

_Long = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Partition = Annotated[int, msgspec.Meta(ge=0, lt=2 ** (62 - OFFSET_BITS))]
_Offset = Annotated[int, msgspec.Meta(ge=0, lt=2**OFFSET_BITS)]


class QuarantineEvent(NamedTuple):
    """What happened to a quarantined record, in the ledger's word, and whose record it was."""

    name: str
    producer: bytes | None
    contract: str


class ReplayStage(IntEnum):
    #: It has yet to reach the slot that holds its entry, and counts nowhere.
    SENT = 0
    #: Its entry is closed, so it is owed an outcome.
    TAKEN = 1
    #: It has met the rules and paid the limits, and is on its way home.
    ADMITTED = 2


class InboxCommand(msgspec.Struct, array_like=True, gc=False):
    """A replay comes with the record. It is judged in the last slot of its route."""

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
    #: When it was given.
    time: _Long = 0
    #: The slots that it has yet to visit. Commands that take one route stay in order.
    route: tuple[int, ...] = ()
    stage: ReplayStage = ReplayStage.SENT
    #: What its entry held. To classify, the class alone.
    cell: _Long = 0
    #: Whether the sender found a later version of the record's row. Empty if it found that there is none.
    superseded: Superseded = ""

    @property
    def header(self) -> tuple[str, bytes]:
        return h.COMMAND, _encode(self)


_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(InboxCommand).decode


def command_among(headers: h.Headers | None, slots: int) -> InboxCommand | None:
    """The command is the last header. Only those of the inbox may be asked: others are anyone's."""
    if not headers or headers[-1][0] != h.COMMAND:
        return None
    try:
        command = _decode(headers[-1][1] or b"")
    except msgspec.DecodeError:
        return None
    if command.version != COMMAND_VERSION:
        require_version(command.version, COMMAND_VERSION, "a command in the inbox")
    return None if command.route and not 0 <= min(command.route) <= max(command.route) < slots else command


OPEN_SET_VERSION = 1
CHUNK = 4096
#: On the open topic, the key of a head. A chunk's key is its index.
HEAD = b"head"
#: The ends of an entry that leave no record in any other topic. On the open topic, keys that start with one
#: of these and a colon list such entries.
DISCARDED, DUPLICATED = b"discarded", b"duplicate"

CLASSES = (None, "producer-bug", "contract-defect", "expected-exception")


def cell_of(since: int, kind: int = 0) -> int:
    return since * len(CLASSES) + kind


def since_of(cell: int) -> int:
    return cell // len(CLASSES)


def class_of(cell: int) -> str | None:
    return CLASSES[cell % len(CLASSES)]


class OpenSetSummary(NamedTuple):
    open: int
    oldest: int


class OpenSetHead(msgspec.Struct, array_like=True):
    #: The ids of the quarantine topic whose records these are, and of the open topic that was told of them.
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
    """Slots and numbers."""
    return bytes([OPEN_SET_VERSION]) + zlib.compress(msgspec.msgpack.encode(entries), 1)


def unpack_entries(packed: bytes) -> list[tuple[int, int]]:
    require_version(packed[0], OPEN_SET_VERSION, "the quarantine's list of closed entries")
    return msgspec.msgpack.decode(zlib.decompress(packed[1:]), type=list[tuple[int, int]])


def summarise(cells: "array[int]") -> OpenSetSummary | None:
    values = np.asarray(cells)
    values = values[values > 0]
    return OpenSetSummary(len(values), since_of(int(values.min()))) if len(values) else None


#: Of the headers that we add in the inbox and in quarantine.
HEADERS_VERSION = 1

DEADLINES_VERSION = 1
DAY_MS = 86_400_000
_LONGEST_NOTICE_MS = 7 * DAY_MS


class QuarantineDeadlines(msgspec.Struct, frozen=True, kw_only=True):
    """As the catalog keeps them, under `expiry/STREAM`."""

    version: int = DEADLINES_VERSION
    #: 0 once the contract has none.
    retention_ms: int
    #: Nothing goes before this time, so that people have notice of a new or shorter retention.
    not_before: int

    def of(self, first_quarantined: int) -> int:
        return max(first_quarantined + self.retention_ms, self.not_before)


def deadlines(catalog: Catalog, manifest: Manifest) -> QuarantineDeadlines | None:
    """None if nothing expires. Until a worker has seen the retention, the notice counts from now."""
    if not (retention := quarantine_retention(manifest)):
        return None
    stored = stored_deadlines(catalog, manifest)
    not_before = stored.not_before if stored else 0
    if not (stored and 0 < stored.retention_ms <= retention):
        not_before = max(not_before, now_ms() + min(retention // 2, _LONGEST_NOTICE_MS))
    return QuarantineDeadlines(retention_ms=retention, not_before=not_before)


def quarantine_retention(manifest: Manifest) -> int | None:
    """A topic that we did not make is its owner's to set."""
    return manifest.retention_ms if manifest.topics.quarantine in manifest.own_topics else None


def stored_deadlines(catalog: Catalog, manifest: Manifest) -> QuarantineDeadlines | None:
    record = catalog.record(key := deadlines_key(manifest))
    return (
        load_json(record, QuarantineDeadlines, DEADLINES_VERSION, f"{key} in {catalog.topic}")
        if record
        else None
    )


def deadlines_key(manifest: Manifest) -> str:
    return f"expiry/{manifest.stream}"
