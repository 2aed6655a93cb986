"""What an operator asks of a quarantined record, as it travels through the inbox."""

from enum import IntEnum
from typing import Annotated, Literal, NamedTuple

import msgspec

from headrace.client import headers as h
from headrace.formats import require_version
from headrace.pipelines.engine.batch import OFFSET_BITS

VERSION = 2

Action = Literal["replay", "discard", "erase", "expire", "classify"]
Superseded = Literal["", "yes", "unknown"]

_Long = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Partition = Annotated[int, msgspec.Meta(ge=0, lt=2 ** (62 - OFFSET_BITS))]
_Offset = Annotated[int, msgspec.Meta(ge=0, lt=2**OFFSET_BITS)]


class Event(NamedTuple):
    """What happened to a quarantined record, in the ledger's word, and whose record it was."""

    name: str
    producer: bytes | None
    contract: str


class Stage(IntEnum):
    #: It has yet to reach the slot that holds its entry, and counts nowhere.
    SENT = 0
    #: Its entry is closed, so it is owed an outcome.
    TAKEN = 1
    #: It has met the rules and paid the limits, and is on its way home.
    ADMITTED = 2


class Command(msgspec.Struct, array_like=True, gc=False):
    """A replay comes with the record. It is judged in the last slot of its route."""

    version: int
    action: Action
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
    stage: Stage = Stage.SENT
    #: What its entry held. To classify, the class alone.
    cell: _Long = 0
    #: Whether the sender found a later version of the record's row. Empty if it found that there is none.
    superseded: Superseded = ""

    @property
    def header(self) -> tuple[str, bytes]:
        return h.COMMAND, _encode(self)


_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(Command).decode


def command_among(headers: h.Headers | None, slots: int) -> Command | None:
    """The command is the last header. Only those of the inbox may be asked: others are anyone's."""
    if not headers or headers[-1][0] != h.COMMAND:
        return None
    try:
        command = _decode(headers[-1][1] or b"")
    except msgspec.DecodeError:
        return None
    if command.version != VERSION:
        require_version(command.version, VERSION, "a command in the inbox")
    return None if command.route and not 0 <= min(command.route) <= max(command.route) < slots else command
