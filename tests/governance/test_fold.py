import msgspec
import pytest

from headrace.errors import Refused
from headrace.governance import events as e
from headrace.governance.book import Book
from headrace.governance.chain import LARGEST, Request, link
from headrace.governance.requests import unsigned
from tests.council import CONTRACT, Council, PassedOver, key, refold


def note(action="quarantine.replay"):
    return e.Note(action=action, stream="a", by="ann")


def test_forged_and_junk_records_are_reported_change_nothing_and_wedge_nothing():
    council, elsewhere = Council(), Council()
    id = council.propose()
    by_author, real = (council.sign(who, council.approval(id)) for who in ("ann", "bob"))
    forgeries = [
        by_author._replace(key=key("bob").key),
        real._replace(signature=""),
        real._replace(signature=real.signature[:90]),
        real._replace(statement=real.statement.replace(b'"reason":""', b'"reason":"x"')),
        unsigned(council.approval(id)),
        unsigned(note("change.approve")),
        elsewhere.sign("bob", council.approval(id)),
        Request(b'{"body": {"kind": "later"}}'),
    ]
    junk = [b"", b"\xff", b"[]", b'{"x":' + b"[" * 100_000, council.records[0].value]
    for request in forgeries:
        assert council.write(link(council.book.head, request)).fault
    assert all(council.write(value).fault for value in junk)
    assert "LogAppendTime" in council.write(link(council.book.head, real), broker_time=False).fault
    assert council.state(id) == "PENDING_APPROVAL"
    council.send(real)
    council.execute(id)
    book, faults = refold(council.records, council.book.pin)
    assert (book, len(faults)) == (council.book, len(forgeries) + len(junk) + 1)
    assert msgspec.json.decode(msgspec.json.encode(book), type=Book) == book


def test_an_edited_missing_or_reordered_event_is_found():
    council = Council()
    for _ in range(4):
        council.say(None, note())
    a, b, c, d, last = council.records
    edited = c._replace(value=c.value.replace(b'"ann"', b'"bob"'))
    assert "edited" in refold([a, b, edited, d, last])[1][0]
    assert "edited" in refold([a, b, c._replace(time=1), d, last])[1][0]
    assert "missing" in refold([a, b, d, last])[1][0]
    assert "reordered" in refold([a, c, b, d, last])[1][0]


def test_truncation_and_a_full_rewrite_show_only_against_a_head_kept_elsewhere():
    council = Council()
    council.say(None, note())
    kept, rewritten = council.book.head, Council()
    rewritten.say(None, note())
    for records in council.records[:1], rewritten.records:
        book, faults = refold(records)
        assert (faults, book.extends(kept)) == ([], False)
    council.say(None, note())
    assert council.book.extends(kept)
    assert not refold(rewritten.records, council.book.pin)[0].governed


def test_a_signature_holds_only_on_the_history_that_its_signer_saw():
    council = Council()
    id = council.approve(council.propose())
    council.say("bob", e.Paused(stream="a", reason="incident"))
    request = council.sign("cat", e.Leased(proposal=id))
    council.book, _ = refold(council.records[:-1])
    with pytest.raises(PassedOver, match="another history"):
        council.send(request)


def test_a_proposal_past_the_limit_is_refused_before_it_is_signed():
    with pytest.raises(Refused, match="the most is 4,194,304"):
        Council().propose(changes={CONTRACT: "x" * LARGEST})
