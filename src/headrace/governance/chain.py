"""The audit topic's record format: a signed statement, and the hash of the record before it."""

import re
from typing import NamedTuple, Self

import msgspec
from msgspec import Raw, Struct

from headrace.core.errors import ConfigError, Refused
from headrace.governance.events import AuditEvent, digest_of

VERSION = 1
MAX_EVENT_BYTES = 4 * 2**20


class ChainHead(Struct, frozen=True):
    """How many events a chain has, and the hash of the last."""

    count: int = 0
    hash: str = ""

    def __str__(self) -> str:
        return f"{self.count}:{self.hash}"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads the output of `audit head`, as text or as JSON. Raises ConfigError."""
        if not (match := re.search(r"\b(?:([1-9]\d{0,17}):([0-9a-f]{64})\b|0:(?!\w))", text.lower())):
            raise ConfigError("a head is COUNT:HASH as `headrace audit head` prints it, or a file with that")
        return cls(int(match[1] or 0), match[2] or "")


class Statement(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a signature covers."""

    #: An idempotency key: a repeated request counts once.
    id: str
    body: AuditEvent
    environment: str = ""
    #: The digest of the statement that began governance.
    pin: str = ""
    policy: int = 0
    #: How far the signer had read, so the signature also covers the log up to there.
    seen: ChainHead = ChainHead()
    #: The broker must have stored it by then, so that one held back cannot be used later.
    deadline: int = 0


class AuditRequest(NamedTuple):
    """A statement's exact bytes, with the public key that signed them."""

    statement: bytes
    key: str = ""
    signature: str = ""

    def read(self) -> Statement:
        try:
            return msgspec.json.decode(self.statement, type=Statement)
        except (ValueError, RecursionError):
            raise Refused("it is no event that this release knows") from None

    @property
    def digest(self) -> str:
        return digest_of(self.statement)


class AuditRecord(NamedTuple):
    offset: int
    time: int
    value: bytes
    #: False if `time` is the producer's, and not the broker's append time.
    broker_time: bool = True

    @property
    def hash(self) -> str:
        return digest_of(b"%d\n%s" % (self.time, self.value))


class _ChainLink(Struct, frozen=True):
    version: int
    previous: ChainHead
    statement: Raw
    key: str
    signature: str


def encode(statement: Statement) -> bytes:
    data = msgspec.json.encode(statement)
    if len(data) > MAX_EVENT_BYTES:
        raise Refused(
            f"this would put {len(data):,} bytes into one audit event, and the most is {MAX_EVENT_BYTES:,}; "
            "split it into smaller changes"
        )
    return data


def link(previous: ChainHead, request: AuditRequest) -> bytes:
    """The value of the record that appends `request` after `previous`."""
    return msgspec.json.encode(_ChainLink(VERSION, previous, Raw(request.statement), *request[1:]))


def unlink(record: AuditRecord, head: ChainHead) -> AuditRequest:
    """Raises Refused unless the record is the one that follows `head`."""
    try:
        found = msgspec.json.decode(record.value, type=_ChainLink)
    except (ValueError, RecursionError):
        raise Refused("it was not written by Headrace") from None
    if found.version != VERSION:
        raise Refused(f"it has format version {found.version}, and this release reads {VERSION}")
    if found.previous.count != head.count:
        raise Refused(
            f"it calls itself event {found.previous.count + 1}, where {head.count + 1} is due: "
            "an event is missing, reordered or out of turn"
        )
    if found.previous != head:
        raise Refused(f"it does not follow event {head.count} as that now reads: one of them was edited")
    return AuditRequest(bytes(found.statement), found.key, found.signature)
