"""Stage: find duplicates, conflicts and illegal moves, in one ordered pass, against accepted records only."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from headrace.client.homes import key_of
from headrace.contracts.stream import Stream
from headrace.durations import milliseconds
from headrace.pipelines.gate import sightings
from headrace.pipelines.gate.arrivals import Arrivals
from headrace.pipelines.gate.home import housed
from headrace.pipelines.gate.moves import Machine, Moves
from headrace.pipelines.gate.sightings import Judgement
from headrace.pipelines.gate.verdicts import DUPLICATE, Verdicts
from headrace.pipelines.state.overlay import Overlay, state_key
from headrace.schemas.decoder import Decoded
from headrace.schemas.violation import Violation

# No UTF-8 text holds these bytes, so they part a home key from what follows it without ambiguity.
_IDENTITY = b"\xff"
_LIFE = b"\xfe"

_CONFLICT = "a record with this primary key and other values was accepted within the dedupe window"


def identify(
    stream: Stream,
    arrivals: Arrivals,
    decoded: Decoded,
    homes: list[bytes | None],
    states: Mapping[int, Overlay],
    verdicts: Verdicts,
) -> None:
    contract, size = stream.contract, len(homes)
    identities, fingerprints = _identities(stream, decoded, size)
    machines = [Machine(rule, rule.path in contract.personal, decoded, size) for rule in contract.transitions]
    valid = housed(stream, homes, verdicts)
    for slot in np.unique(arrivals.slots[valid]).tolist():
        places, state = valid[arrivals.slots[valid] == slot], states[slot]
        owners: list[bytes] = [homes[position] for position in places.tolist()]
        if stream.pipeline.tombstones == "pass":
            places, owners = _by_life(arrivals, places, owners, state)
        times = arrivals.placed[places]
        moves = [Moves(machine, places, owners, times.tolist(), state) for machine in machines]
        if contract.primary_key:
            own = zip(owners, identities[places], strict=True)
            keys = [state_key(owner + _IDENTITY + identity) for owner, identity in own]
            firsts = sightings.pack_each(times, fingerprints[places], arrivals.origins[places])
            _judge(stream, places.tolist(), keys, firsts, moves, state, verdicts)
        else:
            for index, position in enumerate(places.tolist()):
                _move(moves, index, position, verdicts)


def _identities(
    stream: Stream, decoded: Decoded, size: int
) -> tuple[NDArray[np.object_], NDArray[np.uint64]]:
    """By position: each record's identity within its home key, and the fingerprint of its values."""
    dedupe, primary = stream.pipeline.dedupe, stream.contract.primary_key
    identities, fingerprints = np.full(size, None, dtype=object), np.zeros(size, dtype=np.uint64)
    if primary:
        paths = primary + ((dedupe.version,) if dedupe.version else ())
        identities[decoded.rows] = key_of(decoded.frame, paths).to_list()
        fingerprints[decoded.rows] = decoded.fingerprints(dedupe.ignore)
    return identities, fingerprints


def _judge(
    stream: Stream,
    positions: list[int],
    keys: list[bytes],
    firsts: list[bytes],
    moves: list[Moves],
    state: Overlay,
    verdicts: Verdicts,
) -> None:
    """Only a new record can make a move, and only one that makes it is remembered."""
    window, updates = milliseconds(stream.pipeline.dedupe.window), stream.pipeline.dedupe.updates == "accept"
    histories, changes = state.read(keys), state.changes
    for index, (position, key, sighting) in enumerate(zip(positions, keys, firsts, strict=True)):
        history = changes.get(key) or histories.get(key)
        if history is None:
            if not moves or _move(moves, index, position, verdicts):
                changes[key] = sighting
            continue
        judgement, after = sightings.judge(history, sighting, window, updates)
        if judgement is Judgement.DUPLICATE:
            verdicts.outcomes[position] = DUPLICATE
        elif judgement is Judgement.CONFLICT:
            verdicts.refuse(
                position, [Violation("id_conflict", ",".join(stream.contract.primary_key), _CONFLICT)]
            )
        elif not _move(moves, index, position, verdicts):
            continue
        if after != history:
            changes[key] = after


def _move(moves: list[Moves], index: int, position: int, verdicts: Verdicts) -> bool:
    """Makes the record's moves under every rule, or else refuses it and makes none."""
    allowed = True
    for one in moves:
        if violation := one.objection(index):
            if one.refuses:
                verdicts.refuse(position, [violation])
                allowed = False
            else:
                verdicts.warnings[position].append(violation)
    if allowed:
        for one in moves:
            one.make(index)
    return allowed


def _by_life(
    arrivals: Arrivals, places: NDArray[np.intp], homes: list[bytes], state: Overlay
) -> tuple[NDArray[np.intp], list[bytes]]:
    """A tombstone starts a new life for its key, in which no earlier record counts, of whatever version.

    Gives the records that are not tombstones, and for each its home key with its life.
    """
    keys = [state_key(home + _LIFE) for home in homes]
    lives = state.read(keys)
    records, owners = [], []
    for position, home, key in zip(places.tolist(), homes, keys, strict=True):
        if arrivals.batch.values[position] is None:
            lives[key] = state_key(f"{arrivals.source(position)}@{arrivals.times[position]}".encode())
        else:
            records.append(position)
            owners.append(home + _LIFE + lives[key] if key in lives else home)
        if key in lives:  # Written again with each record, so that it expires no sooner than they do.
            state.changes[key] = lives[key]
    return np.array(records, dtype=np.intp), owners
