"""Parsing the records of the quarantine topic."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice, starmap
from typing import Any, Self, TypeVar

import msgspec
from confluent_kafka import Message

from headrace.catalog import quarantine
from headrace.catalog.quarantine import HEADERS_VERSION, CommandAction, InboxCommand
from headrace.core.stored import require_version
from headrace.kafka import headers as h
from headrace.kafka.records import BATCH_RECORDS, message_batches
from headrace.schemas.model.types import overlaps
from headrace.schemas.model.violations import MASK, personal_digest

T = TypeVar("T")

#: A violation's message quotes only this many characters from the end of a path.
_QUOTED_PATH = 40
_FORMAT = b"%d" % HEADERS_VERSION


class StoredViolation(msgspec.Struct):
    rule: str
    field: str
    message: str

    def may_quote(self, paths: Collection[str]) -> bool:
        """A check's message quotes each field that it reads, as `path = value`."""
        if not self.field or overlaps(self.field, paths):
            return True
        return any(f"{path[-_QUOTED_PATH:]} = " in self.message for path in paths)


#: Takes the value of a record's violations header.
parse_violations = msgspec.json.Decoder(list[StoredViolation]).decode


class QuarantinedRecord(msgspec.Struct, gc=False):
    """One attempt of a record. A replay that is rejected again adds another, with the same `id`."""

    slot: int
    offset: int
    #: Its entry in the slot's open set.
    number: int
    key: bytes | None
    value: bytes | None
    #: Only the producer's headers.
    headers: h.Headers
    #: All headers by name, including those that the gate added.
    named: dict[str, Any]
    #: False for a record that was too big to copy, until `Quarantine.load_referenced` has read its source.
    loaded: bool
    #: Its cell in the open set, which is 0 once it is closed.
    cell: int = 0
    #: If this attempt is a failed repair: the earlier attempt whose key, value and headers replace its own.
    original: "QuarantinedRecord | None" = None

    @classmethod
    def read(cls, slot: int, offset: int, key: bytes | None, value: bytes | None, headers: h.Headers) -> Self:
        named: dict[str, Any] = dict(headers)
        if named[h.FORMAT] != _FORMAT:
            require_version(int(named[h.FORMAT]), HEADERS_VERSION, "a quarantined record")
        # The gate's headers follow the producer's, and start with the violations.
        own = headers[: headers.index((h.VIOLATIONS, named[h.VIOLATIONS]))]
        if h.VERSION in named:  # The gate wrote it, but a replay must carry it.
            own.append((h.VERSION, named[h.VERSION]))
        return cls(slot, offset, int(named[h.ENTRY]), key, value, own, named, h.BY_REFERENCE not in named)

    @property
    def id(self) -> str:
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
    def timestamp(self) -> int:
        """The Kafka timestamp that it has at its source."""
        return int(self.named[h.TIMESTAMP])

    @property
    def source(self) -> tuple[str, int, int]:
        topic, partition, offset = self.named[h.SOURCE].decode().split(":")
        return topic, int(partition), int(offset)

    @property
    def violations(self) -> list[StoredViolation]:
        return parse_violations(self.named[h.VIOLATIONS])

    def text(self, header: str) -> str:
        return str((self.named.get(header) or b"").decode(errors="replace"))

    def shown_violations(self, personal: Collection[str]) -> list[dict[str, str]]:
        """For JSON. Masks a message that may quote a field which was marked personal after it was written."""
        violations = self.violations
        if personal and self.named.get(h.PERSONAL) != personal_digest(personal):
            for one in violations:
                one.message = MASK if one.may_quote(personal) else one.message
        return [msgspec.structs.asdict(one) for one in violations]

    def command(self, action: CommandAction, repaired: bool = False) -> InboxCommand:
        """The sender must fill in the command's time and route."""
        return InboxCommand(
            quarantine.COMMAND_VERSION,
            action,
            self.slot,
            self.number,
            self.source,
            self.arrived,
            self.timestamp,
            self.attempts + 1,
            repaired or self.repaired,
            self.text(h.CONTRACT),
        )


QuarantinedBatch = list[QuarantinedRecord]


def parse_quarantined(messages: Iterable[Message]) -> Iterator[QuarantinedBatch]:
    """Skips other programs' records, which a topic that Headrace did not create may hold."""
    for batch in message_batches(messages):
        parts = (map(part, batch) for part in (Message.partition, Message.offset, Message.key, Message.value))
        rows: list[Any] = list(zip(*parts, h.read_headers(batch)[0], strict=True))
        try:
            records = list(starmap(QuarantinedRecord.read, rows))
        except (KeyError, TypeError):
            records = [QuarantinedRecord.read(*row) for row in rows if h.text_of(row[-1], h.ENTRY)]
        yield records


def batched(items: Iterable[T]) -> Iterator[list[T]]:
    pending = iter(items)
    while batch := list(islice(pending, BATCH_RECORDS)):
        yield batch
