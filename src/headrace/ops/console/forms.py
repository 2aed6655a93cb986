"""What a request may say. A key that is not known is refused, lest a misspelt one choose every record."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from headrace.ops.quarantine.selection import Selection


class _StrictForm(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class HistoryForm(_StrictForm, frozen=True):
    minutes: Literal[5, 15, 60] = 60


class SelectionForm(_StrictForm, frozen=True):
    id: str | None = None
    rule: str | None = None
    field: str | None = None
    producer: str | None = None
    contract: str | None = None
    where: str | None = None

    def selection(self) -> Selection:
        told = {name: getattr(self, name) for name in SelectionForm.__struct_fields__}
        return Selection(ids=() if told.pop("id") is None else [self.id or ""], **told)


class RecordForm(SelectionForm, frozen=True):
    #: How many older records of the selection to pass over.
    skip: Annotated[int, Meta(ge=0, lt=1_000)] = 0


class PlanForm(_StrictForm, frozen=True):
    action: Literal["replay", "discard"]
    #: Empty for every open record.
    select: SelectionForm
    set: tuple[str, ...] = ()
    version: int | None = None


class RunForm(_StrictForm, frozen=True):
    reason: str = ""
    rate: Annotated[float, Meta(gt=0)] | None = None


class AckForm(_StrictForm, frozen=True):
    breach: str | None = None


class PauseForm(_StrictForm, frozen=True):
    paused: bool
    reason: str


class AuditForm(_StrictForm, frozen=True):
    proposal: str | None = None
