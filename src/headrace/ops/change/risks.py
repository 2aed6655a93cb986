"""A change's risk, from the files alone, so that whoever verifies it finds the same."""

from headrace.governance.events import Files, Risk
from headrace.governance.resources import affected, changes_between


def assess(before: Files, after: Files) -> dict[str, Risk]:
    return dict.fromkeys(affected(before, changes_between(before, after)), "high")
