"""Who answers for a rule, and how soon what breaks it should be repaired."""

from datetime import timedelta
from typing import NamedTuple

from headrace.contracts.parts import Part
from headrace.documents import suggestion
from headrace.durations import parse_duration

OWNER, REPAIR = "owner", "repairWithin"


class Responsible(NamedTuple):
    owner: str | None = None
    repair_within: timedelta | None = None


def responsible(holder: Part, fallback: Responsible) -> Responsible:
    """What the customProperties of a contract, rule or service level say, over `fallback`."""
    owner, within = fallback
    for entry in holder["customProperties"].entries():
        name, value = entry["property"], entry["value"]
        if entry["vendor"].text.lower() not in ("", "headrace"):
            continue
        if name.text == OWNER and isinstance(value.value, str):
            owner = value.text
        elif name.text == OWNER:
            value.fault("owner must be a name or an address")
        elif name.text == REPAIR:
            with value.reporting(f"{REPAIR}: "):
                within = parse_duration(value.text)
        elif hint := suggestion(name.text, [REPAIR], sure=True):
            name.fault(f"unknown custom property {name.text}{hint}")
    return Responsible(owner, within)
