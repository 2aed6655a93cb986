"""What kind of trouble each open record is in, cached on disk. It holds no values and no messages."""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.client import headers as h
from headrace.ops.quarantine.access import Quarantine
from headrace.ops.quarantine.held import Held, held_in
from headrace.ops.quarantine.register import Register
from headrace.pipelines.gate.cells import CHUNK
from headrace.pipelines.ledger import label_of
from headrace.stackdir import data_directory

_VERSION = 1
#: For each cell of a chunk: its kind, counted from 1, and where the topic holds its record.
ROW = np.dtype([("kind", "<u4"), ("offset", "<i8")])


class Kind(NamedTuple):
    contract: str
    producer: str
    #: Rules and fields.
    broken: tuple[tuple[str, str], ...]


class Index(msgspec.Struct):
    version: int
    #: The ids of the topics that it was made from.
    of: tuple[str, str]
    register: Register = msgspec.field(default_factory=Register)
    read_to: dict[int, int] = {}
    kinds: list[Kind] = []
    blocks: dict[tuple[int, int], bytearray] = {}

    @classmethod
    def current(cls, quarantine: Quarantine) -> Self:
        """Reads only what is new since the last time. Without a usable disk it is merely slower."""
        index = cls(_VERSION, (quarantine.topic.id, quarantine.open_topic.id))
        with suppress(OSError, msgspec.DecodeError):
            saved = msgspec.msgpack.decode(path_of(quarantine).read_bytes(), type=cls)
            index = saved if (saved.version, saved.of) == (index.version, index.of) else index
        news = index.register.catch_up(quarantine.cluster, quarantine.open_topic, quarantine.topic.id)
        if index._catch_up(quarantine) or news:
            with suppress(OSError):
                save(path_of(quarantine), index)
        return index

    def rows(self, slot: int, chunk: int) -> NDArray[np.void]:
        if (slot, chunk) not in self.blocks:
            self.blocks[slot, chunk] = bytearray(CHUNK * ROW.itemsize)
        return np.frombuffer(self.blocks[slot, chunk], ROW)

    def _catch_up(self, quarantine: Quarantine) -> bool:
        spans = quarantine.spans()
        unread = {p: range(max(s.start, self.read_to.get(p.number, 0)), s.stop) for p, s in spans.items()}
        numbers = {kind: number for number, kind in enumerate(self.kinds, 1)}
        for portion in held_in(quarantine.cluster.read(unread)):
            for held in filter(lambda held: self._may_be_open(held.slot, held.number // CHUNK), portion):
                kind = numbers.setdefault(_kind_of(held), len(numbers) + 1)
                self.rows(held.slot, held.number // CHUNK)[held.number % CHUNK] = kind, held.offset
        self.kinds, self.read_to = list(numbers), {p.number: span.stop for p, span in spans.items()}
        self.blocks = {place: block for place, block in self.blocks.items() if self._may_be_open(*place)}
        return any(unread.values())

    def _may_be_open(self, slot: int, chunk: int) -> bool:
        """The register was read first, so the topic can be ahead of it."""
        head = self.register.slots[slot].head if slot in self.register.slots else None
        return head is None or chunk in head.live or chunk >= head.next // CHUNK


def _kind_of(held: Held) -> Kind:
    broken = tuple((one.rule, one.field) for one in held.violations)
    return Kind(held.text(h.CONTRACT), label_of(held.named.get(h.PRODUCER)), broken)


def path_of(quarantine: Quarantine) -> Path:
    """Not among the approved files of a governed environment, which move with each change."""
    cache = quarantine.cluster.env.cache
    return (
        data_directory(cache.parent if cache else quarantine.workspace.root)
        / "quarantine"
        / quarantine.topic.id
    )


def save(path: Path, cache: msgspec.Struct) -> None:
    path.parent.mkdir(exist_ok=True)
    with NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(msgspec.msgpack.encode(cache))
    os.replace(file.name, path)
