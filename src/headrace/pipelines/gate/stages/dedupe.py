"""Stage: find duplicates, conflicts and illegal moves, in one ordered pass, against accepted records only."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import compress
from operator import is_not

import numpy as np
from numpy.typing import NDArray

from headrace.config.units import milliseconds
from headrace.contracts.home_key import key_of
from headrace.contracts.stream import Stream
from headrace.pipelines.gate.batch import DUPLICATE, QUARANTINED, Admit, Arrivals, BatchVerdicts
from headrace.pipelines.gate.stages import dedupe_history
from headrace.pipelines.gate.stages.dedupe_history import DedupeHistory, DedupeOutcome
from headrace.pipelines.gate.stages.forms import VersionRecords
from headrace.pipelines.gate.stages.route import housed
from headrace.pipelines.gate.stages.superseded import NewestVersions, row_keys, rows_change
from headrace.pipelines.gate.stages.transitions import BatchTransitions, SlotTransitions
from headrace.pipelines.state.changes import StateTransaction, state_key
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.violations import Violation

# No UTF-8 text holds these bytes, so they part a home key from what follows it without ambiguity.
_IDENTITY = b"\xff"
_LIFE = b"\xfe"

_CONFLICT = "a record with this primary key and other values was accepted within the dedupe window"


def identify(
    forms: list[VersionRecords],
    arrivals: Arrivals,
    homes: list[bytes | None],
    states: Mapping[int, StateTransaction],
    verdicts: BatchVerdicts,
    rivals: Sequence[BatchTransitions] = (),
    admit: Admit | None = None,
) -> None:
    """`rivals` are the transitions of a version on trial, which a record must meet too.

    `admit` is asked, in order, of each record that would be accepted. One that it refuses leaves no trace.
    """
    stream, size = forms[0].version.stream, len(homes)
    contract, identities = stream.contract, _identities(stream, forms[0].decoded, size)
    prints = DedupeHistory(forms if contract.primary_key else [], stream.pipeline.dedupe, size)
    machines = [*machines_of(forms, verdicts), *rivals]
    migrated = bool(forms[0].version.manifest.since)
    valid = housed(stream, homes, verdicts)
    if verdicts.lenient and contract.primary_key:  # With a null key, a record repeats nothing.
        known = [identities[at] is not None or arrivals.batch.values[at] is None for at in valid.tolist()]
        valid = valid[np.array(known, dtype=bool)]
    rows = row_keys(stream, forms[0].decoded, homes) if rows_change(stream) else None
    for slot in np.unique(arrivals.slots[valid]).tolist():
        places, state = valid[arrivals.slots[valid] == slot], states[slot]
        owners: list[bytes] = [homes[position] for position in places.tolist()]
        newest = NewestVersions(forms[0].version, arrivals, places, rows, state, verdicts) if rows else None
        if stream.pipeline.tombstones == "pass":
            places, owners = _by_life(
                arrivals, places, owners, state, newest.guard(admit) if newest else admit
            )
        times = arrivals.placed[places]
        moves = [SlotTransitions(machine, places, owners, times.tolist(), state) for machine in machines]
        last_check = newest.guard(admit) if newest else admit
        accept = partial(_accept, moves, last_check, verdicts) if moves or last_check else None
        if contract.primary_key:
            own = zip(owners, identities[places].tolist(), strict=True)
            keys = list(map(state_key, map(_IDENTITY.join, own)))
            firsts = dedupe_history.pack_each(times, prints.own[places], arrivals.origins[places])
            seen = prints.aligned(places.tolist(), keys, firsts, state) if migrated else firsts
            prints.enter(state)
            _judge(stream, prints, places.tolist(), keys, seen, accept, state, verdicts)
            if arrivals.in_transit and not (stream.pipeline.dedupe.updates == "accept" or verdicts.observing):
                # They may yet be conflicts, and only accepted records are remembered.
                for key in compress(keys, map(arrivals.in_transit.__contains__, places.tolist())):
                    state.changes.pop(key, None)
        elif accept:
            for index, position in enumerate(places.tolist()):
                accept(index, position)
        if newest:
            newest.remember()


def machines_of(forms: list[VersionRecords], verdicts: BatchVerdicts) -> list[BatchTransitions]:
    return [
        BatchTransitions(rule, rule.path in contract.personal, form.decoded, verdicts)
        for form in forms
        for contract in [form.version.stream.contract]
        for rule in contract.transitions
    ]


def _identities(stream: Stream, decoded: DecodedBatch, size: int) -> NDArray[np.object_]:
    """By position: each record's identity within its home key."""
    dedupe, primary = stream.pipeline.dedupe, stream.contract.primary_key
    identities = np.full(size, None, dtype=object)
    if primary:
        paths = primary + ((dedupe.version,) if dedupe.version else ())
        identities[decoded.rows] = key_of(decoded.frame, paths).to_list()
    return identities


def _judge(
    stream: Stream,
    prints: DedupeHistory,
    positions: list[int],
    keys: list[bytes],
    firsts: Iterable[bytes],
    accept: Callable[[int, int], bool] | None,
    state: StateTransaction,
    verdicts: BatchVerdicts,
) -> None:
    """Only a new record is put to `accept`, by index and position, and only one that passes is remembered."""
    window, updates = milliseconds(stream.pipeline.dedupe.window), stream.pipeline.dedupe.updates == "accept"
    histories, changes = state.read(keys), state.changes
    each: Iterable[tuple[int, bytes]] = enumerate(firsts)
    if not accept and isinstance(firsts, list):
        each = _remember_new(keys, firsts, histories, changes)
    for index, sighting in each:
        position, key = positions[index], keys[index]
        history = changes.get(key) or histories.get(key)
        if history is None:
            if not accept or accept(index, position):
                changes[key] = sighting
            continue
        judgement, after = prints.judge(position, key, history, sighting, window, updates)
        if judgement is DedupeOutcome.CONFLICT and verdicts.observing:
            judgement, after = prints.judge(position, key, history, sighting, window, updates=True)
            verdicts.breach(position, [conflict(stream)])
        if judgement is DedupeOutcome.DUPLICATE:
            verdicts.outcomes[position] = DUPLICATE
        elif judgement is DedupeOutcome.CONFLICT:
            verdicts.reject(position, [conflict(stream)])
        elif accept and not accept(index, position):
            continue
        if after != history:
            changes[key] = after


def _remember_new(
    keys: list[bytes], firsts: list[bytes], histories: Mapping[bytes, bytes], changes: dict[bytes, bytes]
) -> list[tuple[int, bytes]]:
    """Remembers the first record of each new identity, running no Python for it. Gives the rest by index."""
    stand_ins = dict.fromkeys(histories.keys() - changes.keys(), b"")
    changes |= stand_ins
    known = map(is_not, map(changes.setdefault, keys, firsts), firsts)
    rest = list(compress(enumerate(firsts), known))
    for key in stand_ins:
        del changes[key]
    return rest


def conflict(stream: Stream) -> Violation:
    return Violation("id_conflict", ",".join(stream.contract.primary_key), _CONFLICT)


def _accept(
    moves: list[SlotTransitions], admit: Admit | None, verdicts: BatchVerdicts, index: int, position: int
) -> bool:
    """Makes the record's moves under every rule, or else refuses it and makes none."""
    allowed = True
    for one in moves:
        if violation := one.objection(index):
            if one.refuses:
                allowed &= one.verdicts.breach(position, [violation])
            else:
                one.verdicts.warnings[position].append(violation)
    if not allowed or (admit and not admit(position)):
        verdicts.outcomes[position] = QUARANTINED  # Its violations may be in the other version's verdicts.
        return False
    for one in moves:
        one.make(index)
    return True


def _by_life(
    arrivals: Arrivals,
    places: NDArray[np.intp],
    homes: list[bytes],
    state: StateTransaction,
    admit: Admit | None,
) -> tuple[NDArray[np.intp], list[bytes]]:
    """A tombstone starts a new life for its key, in which no earlier record counts, of whatever version.

    Gives the records that are not tombstones, and for each its home key with its life.
    """
    keys = [state_key(home + _LIFE) for home in homes]
    lives = state.read(keys)
    records, owners = [], []
    for position, home, key in zip(places.tolist(), homes, keys, strict=True):
        if arrivals.batch.values[position] is None:
            if admit and not admit(position):
                continue
            lives[key] = state_key(f"{arrivals.source(position)}@{arrivals.times[position]}".encode())
        else:
            records.append(position)
            owners.append(home + _LIFE + lives[key] if key in lives else home)
        if key in lives:  # Written again with each record, so that it expires no sooner than they do.
            state.changes[key] = lives[key]
    return np.array(records, dtype=np.intp), owners
