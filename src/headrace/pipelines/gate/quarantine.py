"""Stage: write refused records to quarantine, whole and with their reasons."""

from collections.abc import Callable, Collection, Mapping
from functools import cache

import msgspec

from headrace.client import headers as h
from headrace.client.sizes import record_bytes, room
from headrace.pipelines.engine.plan import Output
from headrace.pipelines.gate.arrivals import Arrivals, envelope, replay_marks
from headrace.pipelines.gate.cells import DUPLICATED, cell_of, since_of
from headrace.pipelines.gate.dispatch import degraded
from headrace.pipelines.gate.open_set import OpenSet
from headrace.pipelines.gate.verdicts import DUPLICATE, QUARANTINED, Verdicts
from headrace.schemas.personal import personal_digest
from headrace.schemas.violation import Violation

_MOST_MESSAGE = 400
_MOST_BYTES = 64 * 1024


def quarantined(
    label: str,
    limit: int,
    arrivals: Arrivals,
    verdicts: Verdicts,
    sets: Mapping[int, OpenSet],
    personal: Collection[str] = (),
) -> list[Output]:
    """Each is stamped with the time of its quarantine; its own timestamp goes into a header."""
    batch, outputs, most, listed = arrivals.batch, list[Output](), room(limit), cache(_listed)
    unquoted: h.Headers = [(h.PERSONAL, personal_digest(personal))] if personal else []
    if arrivals.replays:
        _note_duplicates(arrivals, verdicts, sets)
    for position in verdicts.having(QUARANTINED).tolist():
        key, value, theirs = batch.keys[position], batch.values[position], arrivals.headers[position] or []
        ours = (
            _evidence(label, arrivals, position, verdicts, listed)
            + unquoted
            + _entry(arrivals, position, sets)
        )
        headers = theirs + ours
        if record_bytes(key, value, headers) > most:
            key, value, headers = (
                None,
                None,
                [*ours, (h.BY_REFERENCE, b"%d" % record_bytes(key, value, theirs))],
            )
        outputs.append((value, key, arrivals.slots.item(position), 0, headers))
    return outputs


def _note_duplicates(arrivals: Arrivals, verdicts: Verdicts, sets: Mapping[int, OpenSet]) -> None:
    for position in verdicts.having(DUPLICATE).tolist():
        if replay := arrivals.replays.get(position):
            sets[arrivals.slots.item(position)].note_end(DUPLICATED, replay.slot, replay.number)


def _entry(arrivals: Arrivals, position: int, sets: Mapping[int, OpenSet]) -> h.Headers:
    """A record that fails again keeps its age and class under a new number, which no old command names."""
    now, replay = arrivals.batch.time, arrivals.replays.get(position)
    number = sets[arrivals.slots.item(position)].add(replay.cell if replay else cell_of(now))
    return [
        (h.ENTRY, b"%d" % number),
        (h.QUARANTINED, b"%d" % now),
        *([(h.FIRST_QUARANTINED, b"%d" % since_of(replay.cell)), *replay_marks(replay)] if replay else ()),
    ]


def _evidence(
    label: str, arrivals: Arrivals, position: int, verdicts: Verdicts, listed: Callable[..., bytes]
) -> h.Headers:
    origin = h.text_of(arrivals.headers[position], h.ORIGIN)
    return [
        (h.VIOLATIONS, listed(tuple(verdicts.violations[position]), f" ({origin[-120:]})" if origin else "")),
        (h.CONTRACT, verdicts.labels.get(position, label).encode()),
        (h.REPLAY_KEY, arrivals.replay_key(position)),
        (h.TIMESTAMP, b"%d" % arrivals.batch.timestamps[position]),
        *envelope(arrivals, position),
        *([degraded(verdicts.warnings[position])] if position in verdicts.warnings else []),
        *([(h.REFUSED_BY, ":".join(side).encode())] if (side := verdicts.alone.get(position)) else []),
    ]


def _listed(violations: tuple[Violation, ...], suffix: str) -> bytes:
    """One entry for each rule and field. Past the bound, messages go first, and only then entries."""
    firsts = {(one.rule, one.field): one.message for one in reversed(violations)}
    entries = [
        {"rule": rule, "field": field, "message": firsts[rule, field][:_MOST_MESSAGE] + suffix}
        for rule, field in dict.fromkeys((one.rule, one.field) for one in violations)
    ]
    if len(listed := msgspec.json.encode(entries)) > _MOST_BYTES:
        entries = [{**entry, "message": ""} for entry in entries]
        while len(listed := msgspec.json.encode(entries)) > _MOST_BYTES:
            del entries[len(entries) * 9 // 10 :]
    return listed
