"""Targets for what we store and read back: cursors, checkpoints and the audit log's events."""

from fuzz.mutations import of_json
from fuzz.target import Target
from headrace.connectors.paging.cursor import SEEN_ROW, Checkpoint, Cursor, Gap, SeenRows
from headrace.connectors.runtime.cursor_store import ConnectorState
from headrace.governance import events
from headrace.governance.chain import AuditRecord, AuditRequest, ChainHead, Statement, encode, link
from headrace.governance.fold import fold
from headrace.governance.state import GovernanceState

_ID = "01900000-0000-7000-8000-000000000000"


def _cursor(data):
    """What is accepted is written back, and then reads the same."""
    if b"topic_id" in data:
        return bool(ConnectorState.load(data, "the cursor").metadata())
    model = Cursor if b"passes" in data else Checkpoint
    loaded = model.loads(data)
    assert model.loads(loaded.dumps()) == loaded
    if model is Cursor:
        SeenRows(loaded.seen).trim(loaded.since)
    return True


def _cursor_seeds():
    gaps = (Gap(1.5, "broken", "2", 0, None),)
    checkpoint = Checkpoint(query="q", token={"page": [2]}, index=3, recent=bytes(8), trail=("a",), gaps=gaps)
    cursor = Cursor(query="q", watermark=7, since=5, checkpoint=checkpoint, seen=SEEN_ROW.pack(1, 2.0, 3))
    texts = checkpoint.dumps(), cursor.dumps(), ConnectorState(topic_id="t", cursor=cursor).metadata()
    return [text.encode() for text in texts]


def _audit(data):
    """As a whole record, and as the statement in one. The fold raises nothing, not even our own errors."""
    values = data, link(ChainHead(), AuditRequest(data or b"0"))
    try:
        return None in {fold(GovernanceState(), AuditRecord(0, 1, value)).fault for value in values}
    except Exception as error:
        raise AssertionError("one record would stop every reader of the log") from error


def _audit_seeds():
    bodies = [
        events.AuditNote(action="replay", stream="orders", by="alice", details={"records": 3}),
        events.WorkerAck(proposal=_ID, step="canary", resource="orders", worker="w", partitions=(1,)),
        events.GovernanceInitialised(files={"ops/policy.yaml": "people: {}\nrules: []"}),
        events.StreamPaused(stream="orders", reason="a drill"),
    ]
    statements = [encode(Statement(id=_ID, body=body)) for body in bodies]
    return [*statements, link(ChainHead(), AuditRequest(statements[0]))]


CURSOR = Target(_cursor, _cursor_seeds, of_json)
AUDIT = Target(_audit, _audit_seeds, of_json)
