"""Stage: decode each record with its writer's schema."""

from collections.abc import Collection, Sequence
from itertools import chain
from operator import countOf, itemgetter
from typing import cast

from headrace.client import headers as h
from headrace.contracts.stream import Stream
from headrace.pipelines.gate.arrivals import Arrivals
from headrace.pipelines.gate.verdicts import Verdicts
from headrace.schemas.decoder import Decoded, Decoder
from headrace.schemas.json_text import parse_object
from headrace.schemas.types import Misfit, within
from headrace.schemas.unknown import to_json
from headrace.schemas.violation import Violation

_TOMBSTONE = Violation("tombstone", "", "the value is null; set `tombstones: pass` if that means a deletion")
_KEYLESS = Violation("tombstone", "", "the value is null, and there is no key to say what was deleted")
_HEADERS = Violation("headers", "", "the name of a header is not UTF-8, so the headers cannot be passed on")


def decode(
    stream: Stream, decoder: Decoder, arrivals: Arrivals, verdicts: Verdicts, among: list[int] | None = None
) -> Decoded:
    """A tombstone has no row in the frame."""
    batch = arrivals.batch
    values, headers = cast(list[bytes], batch.values), arrivals.headers
    if not all(values):  # With no headers to name its schema, an empty value is sure to be refused.
        headers = [None if value is None else own for value, own in zip(batch.values, headers, strict=True)]
        values = [value or b"" for value in batch.values]
    decoded = (
        decoder.decode(values, headers) if among is None else decoder.decode_among(values, headers, among)
    )
    for position, violations in decoded.violations.items():
        if batch.values[position] is not None:
            verdicts.refuse(position, violations)
        elif stream.pipeline.tombstones != "pass":
            verdicts.refuse(position, [_TOMBSTONE])
        elif batch.keys[position] is None:
            verdicts.refuse(position, [_KEYLESS])
    verdicts.refuse_all(dict.fromkeys(batch.unreadable, (_HEADERS,)))
    if not stream.contract.drops_unknown and count_headers(headers, h.UNKNOWN_FIELDS):
        # They were kept by the stream before this one, and are part of what a repeat must repeat.
        for position in decoded.rows.tolist():
            kept = [text or b"" for name, text in headers[position] or () if name == h.UNKNOWN_FIELDS]
            if mark := b"".join(_less(text, stream.pipeline.dedupe.ignore) for text in kept):
                decoded.marks[position] = decoded.marks.get(position, b"") + mark
    return decoded


def _less(kept: bytes, ignore: Collection[str]) -> bytes:
    """The header's JSON without the paths that dedupe ignores."""
    try:
        members = parse_object(kept).items() if ignore else None
    except Misfit:  # A producer can set this header too.
        members = None
    if members is None:
        return kept
    counted = {path: value for path, value in members if not any(within(path, one) for one in ignore)}
    return to_json(counted) if counted else b""


def count_headers(headers: Sequence[h.Headers | None], name: str) -> int:
    """Runs no Python for each record."""
    return countOf(map(itemgetter(0), chain.from_iterable(filter(None, headers))), name)
