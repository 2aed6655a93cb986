"""The rules of pauses, seeks, overrides and the review of broken glass."""

from headrace.contracts.overrides import Allowance, allowances
from headrace.documents import parse_document
from headrace.durations import milliseconds
from headrace.errors import Refused
from headrace.governance import events as e
from headrace.governance.book import Act, Book, Handling, Override, Word, require_reason
from headrace.governance.proposals import SKEW_MS
from headrace.governance.quorum import state_at
from headrace.governance.resources import contract_of, resources_of
from headrace.governance.states import OPEN, State


def pause(book: Book, act: Act, body: e.Paused) -> Handling:
    book.require(act.by, "pause")
    require_reason(body.reason)
    files_of(book, body.stream)
    yield
    book.pauses.setdefault(body.stream, Word(act.by, act.time, body.reason))


def resume(book: Book, act: Act, body: e.Resumed) -> Handling:
    book.require(act.by, "resume")
    require_reason(body.reason)
    yield
    book.pauses.pop(body.stream, None)


def steer(book: Book, act: Act, body: e.Steered) -> Handling:
    book.require(act.by, "steer")
    yield


def override(book: Book, act: Act, body: e.Overridden) -> Handling:
    require_reason(body.reason)
    if not body.evidence.strip():
        raise Refused("an override needs --evidence, such as a link to the incident")
    if not (allowed := allowed_to(book, act.by, body, files_of(book, body.stream))):
        raise Refused(
            f"the running contract of {body.stream} does not let {act.by} override {body.rule} "
            f"{f'on {body.field}' if body.field else 'with no --field'}; see its custom property `overrides`"
        )
    longest = max(one.longest for one in allowed)
    if not act.time < body.expires <= act.time + milliseconds(longest) + SKEW_MS:
        raise Refused(f"{body.rule} may be overridden for at most {longest}")
    yield
    book.overrides = {id: one for id, one in book.overrides.items() if one.terms.expires > act.time}
    book.overrides[act.id] = Override(act.id, act.by, act.time, body)


def lift(book: Book, act: Act, body: e.Lifted) -> Handling:
    """Anyone in the policy may put a rule back in force."""
    if body.override not in book.overrides or book.overrides[body.override].terms.stream != body.stream:
        raise Refused(f"{body.stream} has no override {body.override}")
    yield
    del book.overrides[body.override]


def live_overrides(book: Book, stream: str, now: int, files: e.Files) -> list[Override]:
    """`files` are those that the stream runs. One ends early when its giver loses the right to it."""
    return [
        one
        for one in book.overrides.values()
        if one.terms.stream == stream
        and now < one.terms.expires
        and any(now < one.time + milliseconds(a.longest) for a in allowed_to(book, one.by, one.terms, files))
    ]


def allowed_to(book: Book, name: str, terms: e.Overridden, files: e.Files) -> list[Allowance]:
    return [
        one
        for path, text in contract_of(files)
        for one in allowances(parse_document(text, path))
        if one.rule == terms.rule and one.field in (None, terms.field) and book.policy.roles(name) & {*one.by}
    ]


def review(book: Book, act: Act, body: e.Reviewed) -> Handling:
    proposal = book.proposal(body.proposal)
    book.require(act.by, "review")
    require_reason(body.reason)
    if not proposal.flagged:
        raise Refused(f"{proposal.id} awaits no review")
    if book.aliases(act.by) & {proposal.author, *proposal.approvals}:
        raise Refused(f"{act.by} helped to break the glass; someone else must review it")
    if state_at(book, proposal, act.time) in (*OPEN, State.EXECUTING):
        raise Refused(f"{proposal.id} can still take effect; review it afterwards")
    yield
    proposal.review = Word(act.by, act.time, body.reason)


def files_of(book: Book, stream: str) -> e.Files:
    if not (files := resources_of(book.tree).get(f"stream/{stream}")):
        raise Refused(f"{book.environment} runs no stream {stream}")
    return files
