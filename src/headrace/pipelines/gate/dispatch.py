"""Stage: write each record out as its verdict says."""

from msgspec.structs import replace

from headrace.client import headers as h
from headrace.pipelines.engine.plan import Output
from headrace.pipelines.gate.arrivals import Arrivals, envelope, replay_marks
from headrace.pipelines.gate.commands import Stage
from headrace.pipelines.gate.verdicts import ACCEPTED, FORWARDED, Verdicts
from headrace.schemas.decoder import Decoded
from headrace.schemas.violation import Violation

#: Headers that described the JSON, and would mislead about the Avro that leaves in its place.
_OF_THE_JSON = (h.CONTENT_TYPE, "__value_schema_id")
_UNCOUNTED: h.Headers = [(h.UNCOUNTED, b"true")]


def validated(label: str, arrivals: Arrivals, decoded: Decoded, verdicts: Verdicts) -> list[Output]:
    batch, cells, warnings, encoded = arrivals.batch, verdicts.cells, verdicts.warnings, decoded.encoded
    keys, values, timestamps, partitions = (
        batch.keys,
        batch.values,
        batch.timestamps,
        verdicts.partitions.tolist(),
    )
    contract, replays = (h.CONTRACT, label.encode()), arrivals.replays
    outputs: list[Output] = []
    for position in verdicts.having(ACCEPTED).tolist():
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
    """The rules' names, between commas. A comma within a name becomes a semicolon."""
    names = dict.fromkeys(warning.rule.replace(",", ";") for warning in warnings)
    return h.DEGRADED, ",".join(names).encode()
