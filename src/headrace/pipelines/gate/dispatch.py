"""Stage: write each record out as its verdict says."""

from itertools import compress

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.client import headers as h
from headrace.pipelines.engine.plan import Output
from headrace.pipelines.gate.arrivals import Arrivals, envelope, replay_marks
from headrace.pipelines.gate.commands import Stage
from headrace.pipelines.gate.decoding import count_headers
from headrace.pipelines.gate.forms import Form
from headrace.pipelines.gate.verdicts import ACCEPTED, FORWARDED, Verdicts
from headrace.schemas.framing import SCHEMA_HEADER
from headrace.schemas.violation import Violation

#: Headers that described the value as it came, and would mislead about the Avro that leaves in its place.
_OF_THE_ORIGINAL = (h.CONTENT_TYPE, SCHEMA_HEADER)
_FROM_JSON, _FROM_AVRO, _ONE_ID = ((h.REWRITTEN, what) for what in (b"json", b"avro", b"headers"))
_UNCOUNTED: h.Headers = [(h.UNCOUNTED, b"true")]


def accepted(forms: list[Form], arrivals: Arrivals, verdicts: Verdicts) -> dict[str, list[Output]]:
    """For each version's validated topic, and its masked one."""
    outputs = {}
    for form in forms:
        leaving = verdicts.outcomes == ACCEPTED
        leaving[list(form.absent)] = False
        records = outputs[form.version.manifest.topics.validated] = _validated(
            form, leaving, arrivals, verdicts
        )
        if form.converted or verdicts.observed or verdicts.overridden:
            for position, (*_, headers) in zip(np.flatnonzero(leaving).tolist(), records, strict=True):
                headers += form.converted.get(position, ())
                for name, marks in (h.OBSERVED, verdicts.observed), (h.OVERRIDDEN, verdicts.overridden):
                    if position in marks:
                        headers.append((name, _names(marks[position])))
        if masker := form.version.masker:
            outputs[masker.topic] = masker.outputs(form.masked, records, np.flatnonzero(leaving).tolist())
    return outputs


def _validated(
    form: Form, leaving: NDArray[np.bool_], arrivals: Arrivals, verdicts: Verdicts
) -> list[Output]:
    batch, encoded = arrivals.batch, form.decoded.encoded
    values = list(map(encoded.get, range(len(batch)), batch.values)) if encoded else batch.values
    stamps = batch.stamps.clip(0).tolist() if (batch.stamps < 0).any() else batch.timestamps
    headers = _headers(form, arrivals, verdicts)
    outputs = zip(values, batch.keys, verdicts.partitions.tolist(), stamps, headers, strict=True)
    return list(compress(outputs, leaving.tolist()))


def _headers(form: Form, arrivals: Arrivals, verdicts: Verdicts) -> list[h.Headers]:
    """Those that each record would leave with. Each kind visits only the records that have it."""
    contract, name = (h.CONTRACT, form.version.stream.contract.label.encode()), h.GEOHASH
    headers: list[h.Headers] = [[contract, (name, cell)] if cell else [contract] for cell in verdicts.cells]
    if arrivals.rows_change:
        for own, source in zip(headers, arrivals.sources(), strict=True):
            own.append((h.SOURCE, source))
    for position, warnings in verdicts.warnings.items():
        headers[position].append(degraded(warnings))
    for position, command in arrivals.replays.items():
        headers[position] += [*replay_marks(command), (h.REPLAY_KEY, arrivals.replay_key(position))]
    _mark_rewritten(form, headers)
    encoded, by_header = form.decoded.encoded, count_headers(arrivals.headers, SCHEMA_HEADER) > 1
    drops = form.version.stream.contract.drops_unknown and count_headers(arrivals.headers, h.UNKNOWN_FIELDS)
    for position, theirs in compress(enumerate(arrivals.headers), arrivals.headers):
        if position in encoded:
            theirs = [pair for pair in theirs or () if pair[0].lower() not in _OF_THE_ORIGINAL]
        elif by_header and theirs and len(theirs) > 1:
            theirs = _with_one_schema_id(theirs)
        if drops:
            theirs = [pair for pair in theirs or () if pair[0] != h.UNKNOWN_FIELDS]
        headers[position][:0] = theirs or ()
    return headers


def _mark_rewritten(form: Form, headers: list[h.Headers]) -> None:
    """A conversion from another major version has a label of its own."""
    decoded = form.decoded
    avro = {at for part in decoded.parts if part.rewritten for at in part.positions.tolist()}
    for position in decoded.encoded.keys() - form.converted.keys():
        headers[position].append(_FROM_AVRO if position in avro else _FROM_JSON)
    for position, kept in decoded.kept.items():
        headers[position].append((h.UNKNOWN_FIELDS, kept))


def _with_one_schema_id(headers: h.Headers) -> h.Headers:
    """Java's deserializer goes by the last such header, as the gate does, and Python's by the first."""
    ids = [pair for pair in headers if pair[0] == SCHEMA_HEADER]
    if len(set(ids)) < 2:
        return headers
    return [*(pair for pair in headers if pair[0] != SCHEMA_HEADER), ids[-1], _ONE_ID]


def forwarded(arrivals: Arrivals, verdicts: Verdicts) -> list[Output]:
    """Records go home as they came, and are judged there again, by the contract in force there."""
    batch, partitions, replays = arrivals.batch, verdicts.partitions.tolist(), arrivals.replays
    return [
        (
            batch.values[position],
            batch.keys[position],
            partitions[position],
            max(0, batch.timestamps[position]),
            (arrivals.headers[position] or [])
            + envelope(arrivals, position)
            + (_UNCOUNTED if position in arrivals.uncounted else [])
            + ([replace(replays[position], stage=Stage.ADMITTED).header] if position in replays else []),
        )
        for position in verdicts.having(FORWARDED).tolist()
    ]


def degraded(warnings: list[Violation]) -> tuple[str, bytes]:
    return h.DEGRADED, _names(warnings)


def _names(broken: list[Violation]) -> bytes:
    """The rules' names, between commas. A comma within a name becomes a semicolon."""
    return ",".join(dict.fromkeys(one.rule.replace(",", ";") for one in broken)).encode()
