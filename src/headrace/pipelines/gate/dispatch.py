"""Stage: write each record out as its verdict says."""

from msgspec.structs import replace

from headrace.client import headers as h
from headrace.pipelines.engine.plan import Output
from headrace.pipelines.gate.arrivals import Arrivals, envelope, replay_marks
from headrace.pipelines.gate.commands import Stage
from headrace.pipelines.gate.forms import Form
from headrace.pipelines.gate.verdicts import ACCEPTED, FORWARDED, Verdicts
from headrace.schemas.violation import Violation

#: Headers that described the value as it came, and would mislead about the Avro that leaves in its place.
_OF_THE_JSON = (h.CONTENT_TYPE, "__value_schema_id")
_UNCOUNTED: h.Headers = [(h.UNCOUNTED, b"true")]


def accepted(forms: list[Form], arrivals: Arrivals, verdicts: Verdicts) -> dict[str, list[Output]]:
    """For each version's validated topic, and its masked one."""
    outputs, valid = {}, verdicts.having(ACCEPTED).tolist()
    for form in forms:
        positions = [at for at in valid if at not in form.absent] if form.absent else valid
        records = outputs[form.version.manifest.topics.validated] = _validated(
            form, positions, arrivals, verdicts
        )
        if form.converted or verdicts.observed or verdicts.overridden:
            for position, (*_, headers) in zip(positions, records, strict=True):
                headers += form.converted.get(position, ())
                for name, marks in (h.OBSERVED, verdicts.observed), (h.OVERRIDDEN, verdicts.overridden):
                    if position in marks:
                        headers.append((name, _names(marks[position])))
        if masker := form.version.masker:
            outputs[masker.topic] = masker.outputs(form.masked, records, positions)
    return outputs


def _validated(form: Form, positions: list[int], arrivals: Arrivals, verdicts: Verdicts) -> list[Output]:
    batch, cells, warnings, encoded = arrivals.batch, verdicts.cells, verdicts.warnings, form.decoded.encoded
    keys, values, timestamps, partitions = (
        batch.keys,
        batch.values,
        batch.timestamps,
        verdicts.partitions.tolist(),
    )
    contract, replays = (h.CONTRACT, form.version.stream.contract.label.encode()), arrivals.replays
    outputs: list[Output] = []
    for position in positions:
        value, theirs, cell = values[position], arrivals.headers[position], cells[position]
        headers: h.Headers = [contract] if cell is None else [contract, (h.GEOHASH, cell.encode())]
        if position in encoded:
            value, theirs = (
                encoded[position],
                [pair for pair in theirs or () if pair[0].lower() not in _OF_THE_JSON],
            )
        if position in warnings:
            headers.append(degraded(warnings[position]))
        if position in replays:
            headers += [*replay_marks(replays[position]), (h.REPLAY_KEY, arrivals.replay_key(position))]
        stamp = max(0, timestamps[position])
        outputs.append(
            (value, keys[position], partitions[position], stamp, theirs + headers if theirs else headers)
        )
    return outputs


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
