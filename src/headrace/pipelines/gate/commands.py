"""What an operator asks of a quarantined record, as it travels through the inbox."""

from enum import IntEnum
from typing import Literal, NamedTuple, Self

import msgspec

from headrace.client import headers as h
from headrace.formats import require_version

VERSION = 1

Action = Literal["replay", "discard", "erase", "classify"]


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


class Command(msgspec.Struct, omit_defaults=True):
    """A replay comes with the record. It is judged in the last slot of its route."""

    version: int
    action: Action
    #: The entry that it is for. A record that fails again gets a new one.
    slot: int
    number: int
    #: When it was given.
    time: int
    #: The slots that it has yet to visit. Commands that take one route stay in order.
    route: tuple[int, ...] = ()
    stage: Stage = Stage.SENT
    #: The record's own timestamp.
    timestamp: int = 0
    #: How often the record has been replayed, this time included.
    attempts: int = 0
    repaired: bool = False
    #: What its entry held. To classify, the class alone.
    cell: int = 0
    #: The contract that quarantined the record, which may no longer be the current one.
    contract: str = ""

    @property
    def header(self) -> tuple[str, bytes]:
        return h.COMMAND, msgspec.json.encode(self)

    @classmethod
    def among(cls, headers: h.Headers | None, slots: int) -> Self | None:
        """The command is the last header. Only those of the inbox may be asked: others are anyone's."""
        if not headers or headers[-1][0] != h.COMMAND:
            return None
        try:
            command = msgspec.json.decode(headers[-1][1] or b"", type=cls)
        except msgspec.DecodeError:
            return None
        require_version(command.version, VERSION, "a command in the inbox")
        return command if all(0 <= slot < slots for slot in command.route) else None
