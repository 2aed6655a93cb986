"""Compares streams of change events, in which fields are the columns of a row."""

import re
from collections.abc import Iterable

from headrace.contracts.diff.model import BOTH, Changes, ComparedVersion, breaking, refused, risky
from headrace.schemas.debezium.logical import Annotation, annotations_of
from headrace.schemas.debezium.rows import RowSchema, row_annotations

_FORMS = {"envelope": "change events", "flat": "flattened rows", None: "plain JSON"}


def row_changes(old: ComparedVersion, new: ComparedVersion) -> Changes:
    """What the types of the columns do not show: the form of the events, and the units of their numbers."""
    before, after = old.stream.schema, new.stream.schema
    if not (isinstance(before, RowSchema) and isinstance(after, RowSchema)):
        return
    if before.form != after.form:
        message = f"the records were {_FORMS[before.form]} and are now {_FORMS[after.form]}"
        yield breaking("format", new.schema_place(""), message, "keep the connector's settings", BOTH)
        return
    written = [row_annotations(annotations_of(one.event), one.form or "flat") for one in (before, after)]
    for path in sorted(old.fields.keys() & new.fields.keys()):
        was, now = (_meaning(own.get(path)) for own in written)
        if was != now:
            message = (
                f"{path} was written as {was} and is now written as {now}, so its values would be misread"
            )
            yield breaking("meaning", new.schema_place(path), message, "add a new column instead", BOTH, path)
            continue
        was, now = (_meaning(one.declared.get(path)) for one in (before, after))
        if was != now and _meaning(written[1].get(path)) == _meaning(None):
            message, fix = f"{path} was read as {was} and is now read as {now}", "compare it with the table"
            yield risky("meaning", new.place(path), message, fix, BOTH, path)


def capture_changes(old: ComparedVersion, new: ComparedVersion) -> Changes:
    """For a stream that gains or loses `cdc`. Its records stay the same, and all their paths change."""
    place, fix = new.key_place("schema"), "see with --sample what would be quarantined"
    subject = "a table's row" if new.stream.pipeline.cdc else "the whole record"
    yield risky("cdc", place, f"the contract now describes {subject}", fix, BOTH)
    if old.stream.keeps_state:
        message = "the stream's state means something else with `cdc` than without"
        yield refused("identity", place, message, "undo this, or start another stream", BOTH)
    for path in sorted(
        (_columns(old.contract.personal) - _columns(new.contract.personal)) & _columns(new.fields)
    ):
        message = f"{path} is no longer personal, so its values would be shown"
        yield refused("privacy", place, message, "keep its tag", ("data subjects",), path)


def _columns(paths: Iterable[str]) -> set[str]:
    return {re.sub(r"^(payload\.)?(before\.|after\.)?", "", path) for path in paths}


def _meaning(note: Annotation | None) -> str:
    if not (note and note.logical):
        return "a plain value"
    return f"a decimal of scale {note.scale}" if note.logical == "decimal" else note.logical
