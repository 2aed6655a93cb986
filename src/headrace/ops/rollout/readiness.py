"""What is looked at before a rollout begins. A refusal here leaves the proposal approved."""

import time

from headrace.client.catalog import Catalog
from headrace.clock import now_ms
from headrace.errors import Refused
from headrace.governance.book import Book, Proposal
from headrace.governance.quorum import empty_seats
from headrace.governance.standing import doubts_about, is_understated
from headrace.ops.change.proposing import require_sound
from headrace.ops.change.risks import assess
from headrace.ops.rollout.change import Change

#: For a worker that has only just been started.
_JOIN_SECONDS = 20.0


def require_ready(catalog: Catalog, book: Book, proposal: Proposal) -> None:
    change = Change(catalog, book, proposal)
    if not proposal.content.undoes:
        _require_no_doubt(book, proposal)
        require_sound(change.after)
    change.rehearse()
    deadline = time.monotonic() + min(_JOIN_SECONDS, book.policy.rollout.stall.total_seconds())
    for name in change.tried:
        while not catalog.cluster.members(change.approved.get(name).group):
            if time.monotonic() > deadline:
                raise Refused(f"no worker runs {name}, so nothing could try the change; start `headrace run`")
            time.sleep(0.3)


def _require_no_doubt(book: Book, proposal: Proposal) -> None:
    """Workers would not run it, unless it has all the approval that a high risk needs."""
    if not empty_seats(book, proposal, now_ms(), "high"):
        return
    doubts = [id for name in proposal.after for id in doubts_about(book, name, assess)]
    if doubts := doubts + [proposal.id] * is_understated(book, proposal, assess):
        raise Refused(
            f"{doubts[0]} passed as a low risk, and is a high one; "
            f"it needs `headrace change approve {doubts[0]}` first"
        )
