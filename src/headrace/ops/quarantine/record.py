"""A record as the quarantine topic holds it."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice, starmap
from typing import Any, Self, TypeVar

import msgspec
from confluent_kafka import Message

from headrace.catalog import quarantine
from headrace.catalog.quarantine import HEADERS_VERSION, CommandAction, InboxCommand
from headrace.core.stored import require_version
from headrace.kafka import headers as h
from headrace.pipelines.gate.quarantine_deletion import PORTION, message_portions
from headrace.schemas.model.types import overlaps
from headrace.schemas.model.violations import MASK, Violation, personal_digest

T = TypeVar("T")

#: A message has only the end of a longer path.
_QUOTED_PATH = 40
_FORMAT = b"%d" % HEADERS_VERSION
_THEIRS = (h.PRODUCER, h.BUILD, h.VERSION, h.UNKNOWN_FIELDS)


class _StoredViolation(msgspec.Struct):
    rule: str
    field: str
    message: str


class QuarantinedRecord(msgspec.Struct, gc=False):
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
    loaded: bool
    #: What the open set has for it: 0 if it is closed.
    cell: int = 0
    #: Only where the last attempt was a repair that failed: the attempt whose contents stand in for it.
    original: "QuarantinedRecord | None" = None

    @classmethod
    def read(cls, slot: int, offset: int, key: bytes | None, value: bytes | None, headers: h.Headers) -> Self:
        named: dict[str, Any] = dict(headers)
        if named[h.FORMAT] != _FORMAT:
            require_version(int(named[h.FORMAT]), HEADERS_VERSION, "a quarantined record")
        # The gate's evidence follows the producer's headers, and starts with the violations.
        own = headers[: headers.index((h.VIOLATIONS, named[h.VIOLATIONS]))]
        if h.VERSION in named:  # It is among the evidence, and a replay must name it.
            own.append((h.VERSION, named[h.VERSION]))
        return cls(slot, offset, int(named[h.ENTRY]), key, value, own, named, h.BY_REFERENCE not in named)

    @property
    def id(self) -> str:
        """The same in every attempt."""
        return self.text(h.REPLAY_KEY)

    @property
    def attempts(self) -> int:
        return int(self.named.get(h.REPLAYED, 0))

    @property
    def repaired(self) -> bool:
        return h.REPAIRED in self.named

    @property
    def arrived(self) -> int:
        return int(self.named[h.ARRIVED])

    @property
    def source(self) -> tuple[str, int, int]:
        topic, partition, offset = self.named[h.SOURCE].decode().split(":")
        return topic, int(partition), int(offset)

    @property
    def violations(self) -> list[Violation]:
        return parse_violations(self.named[h.VIOLATIONS])

    def text(self, header: str) -> str:
        return str((self.named.get(header) or b"").decode(errors="replace"))

    def evidence(self, hidden: Collection[str]) -> list[dict[str, str]]:
        """A message that was written while other fields were personal may quote one that is personal now."""
        stale = bool(hidden) and self.named.get(h.PERSONAL) != personal_digest(hidden)
        return [
            {
                "rule": one.rule,
                "field": one.field,
                "message": MASK if stale and _may_quote(one, hidden) else one.message,
            }
            for one in self.violations
        ]

    def command(self, action: CommandAction, repaired: bool = False) -> InboxCommand:
        """Its time and route are for the sender to fill in."""
        named = self.named
        return InboxCommand(
            quarantine.COMMAND_VERSION,
            action,
            self.slot,
            self.number,
            self.source,
            int(named[h.ARRIVED]),
            int(named[h.TIMESTAMP]),
            int(named.get(h.REPLAYED, 0)) + 1,
            repaired or self.repaired,
            named[h.CONTRACT].decode(errors="replace"),
        )


def producer_headers(headers: h.Headers | None) -> h.Headers:
    return [pair for pair in headers or () if not pair[0].startswith(h.PREFIX) or pair[0] in _THEIRS]


def _may_quote(violation: Violation, hidden: Collection[str]) -> bool:
    """A check quotes each field that it reads, as `path = value`."""
    if not violation.field or overlaps(violation.field, hidden):
        return True
    return any(f"{path[-_QUOTED_PATH:]} = " in violation.message for path in hidden)


def parse_violations(header: bytes) -> list[Violation]:
    return [
        Violation(one.rule, one.field, one.message)
        for one in msgspec.json.decode(header, type=list[_StoredViolation])
    ]


def parse_quarantined(messages: Iterable[Message]) -> Iterator[list[QuarantinedRecord]]:
    """A portion at a time. A topic that we did not make may hold others' records, which are left out."""
    for portion in message_portions(messages):
        headers = h.read_headers(portion)[0]
        parts = (
            map(part, portion) for part in (Message.partition, Message.offset, Message.key, Message.value)
        )
        rows: Iterable[Any] = zip(*parts, headers, strict=True)
        try:
            records = list(starmap(QuarantinedRecord.read, rows))
        except (KeyError, TypeError):
            records = [
                QuarantinedRecord.read(one.partition() or 0, one.offset() or 0, one.key(), one.value(), own)
                for one, own in zip(portion, headers, strict=True)
                if own and h.text_of(own, h.ENTRY)
            ]
        yield records


def parse_inbox(messages: Iterable[Message], slots: int) -> Iterator[tuple[str, str, InboxCommand | None]]:
    """For each record of the inbox: its source, its time of first arrival, and its command if it has one."""
    for portion in message_portions(messages):
        for headers in h.read_headers(portion)[0]:
            if command := quarantine.command_among(headers, slots):
                yield ":".join(map(str, command.source)), str(command.arrived), command
            else:
                yield h.text_of(headers, h.SOURCE) or "", h.text_of(headers, h.ARRIVED) or "", None


def portions(items: Iterable[T]) -> Iterator[list[T]]:
    pending = iter(items)
    while portion := list(islice(pending, PORTION)):
        yield portion
