"""Changes that passed as a low risk and are a high one, on which a later proposal may rest."""

from collections.abc import Iterable, Mapping

from headrace.governance.book import Book, Proposal
from headrace.governance.events import Files, Risk
from headrace.governance.standing import doubts_about
from headrace.governance.states import OPEN


def doubts_of(book: Book, resources: Iterable[str]) -> list[str]:
    """Oldest first."""
    found = {id for name in resources for id in doubts_about(book, name, _assess)}
    return [id for id in book.verified if id in found]


def carried_by(book: Book, proposal: Proposal) -> list[str]:
    """Those that would begin to run along with it, once it has full approval."""
    is_open = proposal.state in OPEN and not proposal.content.undoes
    return doubts_of(book, proposal.after) if is_open else []


def _assess(before: Files, after: Files, time: int) -> Mapping[str, Risk]:
    from headrace.ops.change.risks import assess  # It takes a second to load, and is seldom needed.

    return assess(before, after, time)
