"""Stage: find duplicates and conflicts, in one pass in order, against accepted records only."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from headrace.client.homes import key_of
from headrace.contracts.stream import Stream
from headrace.durations import milliseconds
from headrace.pipelines.gate import sightings
from headrace.pipelines.gate.arrivals import Arrivals
from headrace.pipelines.gate.sightings import Judgement
from headrace.pipelines.gate.verdicts import ACCEPTED, DUPLICATE, Verdicts
from headrace.pipelines.state.overlay import Overlay, state_key
from headrace.schemas.decoder import Decoded
from headrace.schemas.violation import Violation

# No UTF-8 text holds these bytes, so they part a home key from what follows it without ambiguity.
_IDENTITY = b"\xff"
_LIFE = b"\xfe"


def identify(
    stream: Stream,
    arrivals: Arrivals,
    decoded: Decoded,
    homes: list[bytes | None],
    states: Mapping[int, Overlay],
    verdicts: Verdicts,
) -> None:
    dedupe = stream.pipeline.dedupe
    paths = stream.contract.primary_key + ((dedupe.version,) if dedupe.version else ())
    identities = np.full(len(homes), None, dtype=object)
    identities[decoded.rows] = key_of(decoded.frame, paths).to_list()
    fingerprints = np.zeros(len(homes), dtype=np.uint64)
    fingerprints[decoded.rows] = decoded.fingerprints(dedupe.ignore)
    valid = verdicts.having(ACCEPTED)
    for slot in np.unique(arrivals.slots[valid]).tolist():
        places = valid[arrivals.slots[valid] == slot]
        owners: list[bytes] = [homes[position] for position in places.tolist()]
        if stream.pipeline.tombstones == "pass":
            places, owners = _by_life(arrivals, places, owners, states[slot])
        keys = [
            state_key(owner + _IDENTITY + own) for owner, own in zip(owners, identities[places], strict=True)
        ]
        firsts = sightings.pack_each(arrivals.times[places], fingerprints[places])
        _judge(stream, places.tolist(), keys, firsts, states[slot], verdicts)


def _judge(
    stream: Stream,
    positions: list[int],
    keys: list[bytes],
    firsts: list[bytes],
    state: Overlay,
    verdicts: Verdicts,
) -> None:
    window, updates = milliseconds(stream.pipeline.dedupe.window), stream.pipeline.dedupe.updates == "accept"
    histories, changes = state.read(keys), state.changes
    for position, key, sighting in zip(positions, keys, firsts, strict=True):
        history = changes.get(key) or histories.get(key)
        if history is None:
            changes[key] = sighting
            continue
        judgement, after = sightings.judge(history, sighting, window, updates)
        if after != history:
            changes[key] = after
        if judgement is Judgement.DUPLICATE:
            verdicts.outcomes[position] = DUPLICATE
        elif judgement is Judgement.CONFLICT:
            message = "a record with this primary key and other values was accepted within the dedupe window"
            verdicts.refuse(
                position, [Violation("id_conflict", ",".join(stream.contract.primary_key), message)]
            )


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
