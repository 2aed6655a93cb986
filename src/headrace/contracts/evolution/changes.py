"""One difference between a base and a candidate."""

from dataclasses import dataclass
from enum import IntEnum

from headrace.errors import Finding

PRODUCERS, CONSUMERS, BOTH = ("producers",), ("consumers",), ("producers", "consumers")


class Weight(IntEnum):
    #: Passes, at a low risk.
    SAFE = 0
    #: Passes, at a high risk.
    RISKY = 1
    #: Passes only in a new major version that stands beside the old.
    BREAKING = 2
    #: Never passes.
    REFUSED = 3


@dataclass(frozen=True)
class Change:
    weight: Weight
    kind: str
    #: A file and line of the candidate.
    place: Finding
    message: str
    fix: str = ""
    breaks: tuple[str, ...] = ()
    field: str = ""
    #: The declared consumers among those whom it breaks.
    consumers: tuple[str, ...] = ()
