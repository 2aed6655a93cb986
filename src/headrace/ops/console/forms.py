"""What a request may say. A key that is not known is refused, lest a misspelt one choose every record."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from headrace.ops.quarantine.selection import Selection


class _Form(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Reach(_Form, frozen=True):
    minutes: Literal[5, 15, 60] = 60


class Choice(_Form, frozen=True):
    id: str | None = None
    rule: str | None = None
    field: str | None = None
    producer: str | None = None
    contract: str | None = None
    where: str | None = None

    def selection(self) -> Selection:
        told = {name: getattr(self, name) for name in Choice.__struct_fields__}
        return Selection(ids=() if told.pop("id") is None else [self.id or ""], **told)


class Pick(Choice, frozen=True):
    #: How many older records of the selection to pass over.
    skip: Annotated[int, Meta(ge=0, lt=1_000)] = 0


class Draft(_Form, frozen=True):
    action: Literal["replay", "discard"]
    #: Empty for every open record.
    select: Choice
    set: tuple[str, ...] = ()
    version: int | None = None


class Go(_Form, frozen=True):
    reason: str = ""
    rate: Annotated[float, Meta(gt=0)] | None = None


class Ack(_Form, frozen=True):
    breach: str | None = None


class Brake(_Form, frozen=True):
    paused: bool
    reason: str


class Trail(_Form, frozen=True):
    proposal: str | None = None
