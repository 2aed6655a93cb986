"""A proposal's states, and the one table that moves it.

DRAFT -> PENDING_APPROVAL <-> APPROVED -> EXECUTING -> SUCCEEDED or FAILED

Before EXECUTING it can be REVOKED, be EXPIRED, or go back to DRAFT when its base moves.
"""

from enum import StrEnum


class State(StrEnum):
    DRAFT = "DRAFT"
    PENDING_APPROVAL = "PENDING_APPROVAL"
    APPROVED = "APPROVED"
    EXECUTING = "EXECUTING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    REVOKED = "REVOKED"
    EXPIRED = "EXPIRED"


TRANSITIONS: dict[State, set[State]] = {
    State.DRAFT: {State.PENDING_APPROVAL, State.REVOKED, State.EXPIRED},
    State.PENDING_APPROVAL: {State.APPROVED, State.DRAFT, State.REVOKED, State.EXPIRED},
    State.APPROVED: {State.EXECUTING, State.PENDING_APPROVAL, State.DRAFT, State.REVOKED, State.EXPIRED},
    State.EXECUTING: {State.SUCCEEDED, State.FAILED},
    State.SUCCEEDED: set(),
    State.FAILED: set(),
    State.REVOKED: set(),
    State.EXPIRED: set(),
}
OPEN = (State.PENDING_APPROVAL, State.APPROVED)
