"""A record as the quarantine topic holds it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self, TypeVar

import msgspec
from confluent_kafka import Message

from headrace.client import headers as h
from headrace.formats import require_version
from headrace.pipelines.gate import commands
from headrace.pipelines.gate.arrivals import FORMAT
from headrace.pipelines.gate.commands import Action, Command
from headrace.scans import offset_of
from headrace.schemas.violation import Violation

T = TypeVar("T")

_PORTION = 5_000
_PORTION_BYTES = 16 * 2**20
_ENVELOPE = (h.FORMAT, h.SOURCE, h.ARRIVED)
_THEIRS = (h.PRODUCER, h.BUILD, h.VERSION)


class _Listed(msgspec.Struct):
    rule: str
    field: str
    message: str


@dataclass(slots=True)
class Held:
    slot: int
    offset: int
    number: int
    key: bytes | None
    value: bytes | None
    #: The producer's own.
    headers: h.Headers
    #: All headers by name, the gate's evidence among them.
    named: dict[str, Any]
    #: False while the record is only a reference to its source.
    whole: bool
    #: What the open set has for it: 0 if it is closed.
    cell: int = 0

    @classmethod
    def read(cls, slot: int, offset: int, key: bytes | None, value: bytes | None, headers: h.Headers) -> Self:
        named: dict[str, Any] = dict(headers)
        require_version(int(named[h.FORMAT]), FORMAT, "a quarantined record")
        number, whole = int(named[h.ENTRY]), h.BY_REFERENCE not in named
        return cls(slot, offset, number, key, value, own_headers(headers), named, whole)

    @property
    def id(self) -> str:
        """The same in every attempt."""
        return self.text(h.REPLAY_KEY)

    @property
    def attempts(self) -> int:
        return int(self.named.get(h.REPLAYED, 0))

    @property
    def arrived(self) -> int:
        return int(self.named[h.ARRIVED])

    @property
    def source(self) -> tuple[str, int, int]:
        topic, partition, offset = self.named[h.SOURCE].decode().split(":")
        return topic, int(partition), int(offset)

    @property
    def violations(self) -> list[Violation]:
        return violations_in(self.named[h.VIOLATIONS])

    def text(self, header: str) -> str:
        return str((self.named.get(header) or b"").decode(errors="replace"))

    def travelling(self) -> h.Headers:
        """The headers with which it goes to the inbox, less the command."""
        return self.headers + [(name, self.named[name]) for name in _ENVELOPE]

    def command(
        self, action: Action, time: int, route: tuple[int, ...] = (), *, cell: int = 0, repaired: bool = False
    ) -> Command:
        return Command(
            commands.VERSION,
            action,
            self.slot,
            self.number,
            time,
            route,
            timestamp=int(self.named[h.TIMESTAMP]),
            attempts=self.attempts + 1,
            repaired=repaired or h.REPAIRED in self.named,
            cell=cell,
        )


def own_headers(headers: h.Headers | None) -> h.Headers:
    return [pair for pair in headers or () if not pair[0].startswith(h.OURS) or pair[0] in _THEIRS]


def violations_in(header: bytes) -> list[Violation]:
    return [
        Violation(one.rule, one.field, one.message) for one in msgspec.json.decode(header, type=list[_Listed])
    ]


def held_in(messages: Iterable[Message]) -> Iterator[list[Held]]:
    """A portion at a time. A topic that we did not make may hold others' records, which are left out."""
    for portion in message_portions(messages):
        yield [
            Held.read(message.partition() or 0, offset_of(message), message.key(), message.value(), headers)
            for message, headers in zip(portion, h.read_headers(portion)[0], strict=True)
            if headers and h.text_of(headers, h.ENTRY)
        ]


def message_portions(messages: Iterable[Message]) -> Iterator[list[Message]]:
    portion: list[Message] = []
    size = 0
    for message in messages:
        portion.append(message)
        size += len(message)
        if len(portion) == _PORTION or size > _PORTION_BYTES:
            yield portion
            portion, size = [], 0
    if portion:
        yield portion


def portions(items: Iterable[T]) -> Iterator[list[T]]:
    pending = iter(items)
    while portion := list(islice(pending, _PORTION)):
        yield portion
