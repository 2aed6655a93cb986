"""The custom property `overrides`: which roles may suspend which rule, and for how long."""

from datetime import timedelta
from typing import Annotated

from pydantic import BeforeValidator, ValidationError

from headrace.config.documents import Document, Section, describe_fault
from headrace.config.units import Duration
from headrace.core.errors import InvalidFiles

OVERRIDES = "overrides"


class OverrideAllowance(Section):
    rule: str
    field: str | None = None
    #: Roles of the governance policy.
    by: Annotated[tuple[str, ...], BeforeValidator(lambda by: [by] if isinstance(by, str) else by)]
    longest: Duration = timedelta(hours=4)


def allowances(contract: Document) -> list[OverrideAllowance]:
    """The entries of the contract's `overrides`. Raises InvalidFiles."""
    entries = contract.data.get("customProperties") if isinstance(contract.data, dict) else None
    found = []
    for number, entry in enumerate(entries if isinstance(entries, list) else ()):
        is_own = isinstance(entry, dict) and str(entry.get("vendor") or "headrace").lower() == "headrace"
        if is_own and entry.get("property") == OVERRIDES:
            values = entry["value"] if isinstance(entry.get("value"), list) else [entry.get("value")]
            for index, value in enumerate(values):
                try:
                    found.append(OverrideAllowance.model_validate(value))
                except ValidationError as error:
                    place = "customProperties", number, "value", index
                    raise InvalidFiles(
                        contract.finding(place, f"{OVERRIDES}: {describe_fault(fault, OverrideAllowance)}")
                        for fault in error.errors()
                    ) from None
    return found
