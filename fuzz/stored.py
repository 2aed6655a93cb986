"""Targets for what we store and read back: cursors, checkpoints and the audit log's events."""

from fuzz.mutations import of_json
from fuzz.target import Target
from headrace.connectors.checkpoint import Checkpoint, Gap
from headrace.connectors.cursor import Cursor
from headrace.connectors.saved import VERSION, Saved
from headrace.connectors.seen import ROW, Seen
from headrace.formats import load_json
from headrace.governance import events
from headrace.governance.book import Book
from headrace.governance.chain import Head, Record, Request, Statement, encode, link
from headrace.governance.fold import fold

_ID = "01900000-0000-7000-8000-000000000000"


def _cursor(data):
    """What is accepted is written back, and then reads the same."""
    if b"topic_id" in data:
        return bool(load_json(data, Saved, VERSION, "the cursor").metadata())
    model = Cursor if b"passes" in data else Checkpoint
    loaded = model.loads(data)
    assert model.loads(loaded.dumps()) == loaded
    if model is Cursor:
        Seen(loaded.seen).trim(loaded.since)
    return True


def _cursor_seeds():
    gaps = (Gap(1.5, "broken", "2", 0, None),)
    checkpoint = Checkpoint(query="q", token={"page": [2]}, index=3, recent=bytes(8), trail=("a",), gaps=gaps)
    cursor = Cursor(query="q", watermark=7, since=5, checkpoint=checkpoint, seen=ROW.pack(1, 2.0, 3))
    texts = checkpoint.dumps(), cursor.dumps(), Saved(topic_id="t", cursor=cursor).metadata()
    return [text.encode() for text in texts]


def _audit(data):
    """As a whole record, and as the statement in one. The fold raises nothing, not even our own errors."""
    values = data, link(Head(), Request(data or b"0"))
    try:
        return None in {fold(Book(), Record(0, 1, value)).fault for value in values}
    except Exception as error:
        raise AssertionError("one record would stop every reader of the log") from error


def _audit_seeds():
    bodies = [
        events.Note(action="replay", stream="orders", by="alice", details={"records": 3}),
        events.Acknowledged(proposal=_ID, step="canary", resource="orders", worker="w", partitions=(1,)),
        events.Initialised(files={"ops/policy.yaml": "people: {}\nrules: []"}),
        events.Paused(stream="orders", reason="a drill"),
    ]
    statements = [encode(Statement(id=_ID, body=body)) for body in bodies]
    return [*statements, link(Head(), Request(statements[0]))]


CURSOR = Target(_cursor, _cursor_seeds, of_json)
AUDIT = Target(_audit, _audit_seeds, of_json)
