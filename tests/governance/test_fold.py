import msgspec
import pytest

from headrace.core.errors import Refused
from headrace.governance import events as e
from headrace.governance.chain import MAX_EVENT_BYTES, AuditRequest, link
from headrace.governance.state import GovernanceState, unsigned
from tests.governance.driver import CONTRACT, EventSkipped, GovernanceDriver, key, refold


def note(action="quarantine.replay"):
    return e.AuditNote(action=action, stream="a", by="ann")


def test_forged_and_junk_records_are_reported_change_nothing_and_wedge_nothing():
    driver, elsewhere = GovernanceDriver(), GovernanceDriver()
    id = driver.propose()
    by_author, real = (driver.sign(who, driver.approval(id)) for who in ("ann", "bob"))
    forgeries = [
        by_author._replace(key=key("bob").key),
        real._replace(signature=""),
        real._replace(signature=real.signature[:90]),
        real._replace(statement=real.statement.replace(b'"reason":""', b'"reason":"x"')),
        unsigned(driver.approval(id)),
        unsigned(note("change.approve")),
        elsewhere.sign("bob", driver.approval(id)),
        AuditRequest(b'{"body": {"kind": "later"}}'),
    ]
    junk = [b"", b"\xff", b"[]", b'{"x":' + b"[" * 100_000, driver.records[0].value]
    for request in forgeries:
        assert driver.write(link(driver.state.head, request)).fault
    assert all(driver.write(value).fault for value in junk)
    assert "LogAppendTime" in driver.write(link(driver.state.head, real), broker_time=False).fault
    assert driver.state_of(id) == "PENDING_APPROVAL"
    driver.send(real)
    driver.execute(id)
    state, faults = refold(driver.records, driver.state.pin)
    assert (state, len(faults)) == (driver.state, len(forgeries) + len(junk) + 1)
    assert msgspec.json.decode(msgspec.json.encode(state), type=GovernanceState) == state


def test_an_edited_missing_or_reordered_event_is_found():
    driver = GovernanceDriver()
    for _ in range(4):
        driver.submit(None, note())
    a, b, c, d, last = driver.records
    edited = c._replace(value=c.value.replace(b'"ann"', b'"bob"'))
    assert "edited" in refold([a, b, edited, d, last])[1][0]
    assert "edited" in refold([a, b, c._replace(time=1), d, last])[1][0]
    assert "missing" in refold([a, b, d, last])[1][0]
    assert "reordered" in refold([a, c, b, d, last])[1][0]


def test_truncation_and_a_full_rewrite_show_only_against_a_head_kept_elsewhere():
    driver = GovernanceDriver()
    driver.submit(None, note())
    kept, rewritten = driver.state.head, GovernanceDriver()
    rewritten.submit(None, note())
    for records in driver.records[:1], rewritten.records:
        state, faults = refold(records)
        assert (faults, state.extends(kept)) == ([], False)
    driver.submit(None, note())
    assert driver.state.extends(kept)
    assert not refold(rewritten.records, driver.state.pin)[0].governed


def test_a_signature_holds_only_on_the_history_that_its_signer_saw():
    driver = GovernanceDriver()
    id = driver.approve(driver.propose())
    driver.submit("bob", e.StreamPaused(stream="a", reason="incident"))
    request = driver.sign("cat", e.LeaseTaken(proposal=id))
    driver.state, _ = refold(driver.records[:-1])
    with pytest.raises(EventSkipped, match="another history"):
        driver.send(request)


def test_a_proposal_past_the_limit_is_refused_before_it_is_signed():
    with pytest.raises(Refused, match="the most is 4,194,304"):
        GovernanceDriver().propose(changes={CONTRACT: "x" * MAX_EVENT_BYTES})
