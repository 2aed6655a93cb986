"""What can be said of a record by itself. The gate and the clients both judge by this."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from headrace.contracts.home_key import HomeKeyExtractor, key_of
from headrace.contracts.pipeline import Geohash
from headrace.contracts.rules.rule import ARRIVED
from headrace.contracts.stream import Stream
from headrace.core.clock import now_ms
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.keys import column_at
from headrace.schemas.model.violations import Violation

#: By position in the batch.
ViolationsByPosition = dict[int, list[Violation]]
KafkaKeys = Sequence[bytes | None]

_HOMELESS = Violation(
    "home_key",
    "",
    "transitions need a key that the record shares with those before it; "
    "send that as the Kafka key, or name its field as the pipeline's `home`",
)


def check_rules(
    stream: Stream, decoded: DecodedBatch, times: NDArray[np.int64] | None = None
) -> tuple[ViolationsByPosition, ViolationsByPosition]:
    """Errors and warnings. `times` are the first arrivals, by position; without them, all arrive now."""
    arrived = pl.Series(
        ARRIVED, np.full(len(decoded.rows), now_ms()) if times is None else times[decoded.rows]
    )
    errors, warnings = (
        _by_position(by_row, decoded) for by_row in stream.rules.validate(decoded.frame.hstack([arrived]))
    )
    if decoded.defaulted:  # A consumer with the pipeline's schema reads an enum's default instead.
        for faults, by_row in zip(
            (errors, warnings), stream.rules.validate(decoded.resolved.hstack([arrived])), strict=True
        ):
            for position, broken in _by_position(by_row, decoded).items():
                told = {one[:2] for one in faults.setdefault(position, [])}
                faults[position] += [one for one in broken if one[:2] not in told]
    if stream.contract.forbids_unknown:
        for position, paths in decoded.unknown.items():
            message = f"the contract forbids fields that it does not list: {', '.join(paths)}"
            errors.setdefault(position, []).append(Violation("unknownFields", "", message))
    return errors, warnings


def check_position(geohash: Geohash | None, decoded: DecodedBatch) -> ViolationsByPosition:
    """Positions that are not on Earth."""
    faults: ViolationsByPosition = defaultdict(list)
    axes = ((geohash.lat, "latitude", 90), (geohash.lon, "longitude", 180)) if geohash else ()
    for path, name, bound in axes:
        degrees = decoded.frame.select(column_at(path)).to_series().cast(pl.Float64)
        outside = ~degrees.is_between(-bound, bound).fill_null(True)
        violation = Violation("geohash", path, f"a {name} lies between -{bound} and {bound}")
        for position in decoded.rows[outside.to_numpy()].tolist():
            faults[position].append(violation)
    return faults


def check_keys(
    stream: Stream, home: HomeKeyExtractor, decoded: DecodedBatch, keys: KafkaKeys, homes: KafkaKeys
) -> tuple[ViolationsByPosition, ViolationsByPosition]:
    """Errors and warnings."""
    contract = stream.contract
    if stream.pipeline.tombstones == "pass" and home.fields:
        # Or its tombstone would go elsewhere, and a row that came back would seem a duplicate.
        wrong = Violation("key", home.fields[0], "the Kafka key must be the primary key, as text")
        pairs = enumerate(zip(keys, homes, strict=True))
        return {at: [wrong] for at, (key, own) in pairs if None not in (key, own) and key != own}, {}
    never_null = home.fields and set(home.fields) <= {*contract.partitioned, *contract.primary_key}
    if contract.transitions and not never_null:
        homeless = _HOMELESS
        if home.fields:
            homeless = Violation("home_key", home.fields[0], "transitions go by this field, and it is null")
        faults = {position: [homeless] for position in _lonely(stream, decoded, homes)}
        refuses = any(rule.severity == "error" for rule in contract.transitions)
        return (faults, {}) if refuses else ({}, faults)
    return {}, {}


def _lonely(stream: Stream, decoded: DecodedBatch, homes: KafkaKeys) -> Iterator[int]:
    """With no home key, or one that no other record can have, a record follows nothing."""
    unshared: list[bytes | None] = [None] * len(decoded.rows)
    if stream.contract.primary_key and not stream.moves_within_primary_key:
        unshared = key_of(decoded.frame, stream.contract.primary_key).to_list()
    rows = zip(decoded.rows.tolist(), unshared, strict=True)
    return (position for position, own in rows if homes[position] in (None, own))


def _by_position(by_row: ViolationsByPosition, decoded: DecodedBatch) -> ViolationsByPosition:
    faults = {}
    for row, broken in by_row.items():
        position = int(decoded.rows[row])
        if broken := _not_echoes(broken, decoded.violations.get(position)):
            faults[position] = broken
    return faults


def _not_echoes(broken: list[Violation], misfits: list[Violation] | None) -> list[Violation]:
    """A field that did not fit its type is null in the frame; rules about it would only say so again."""
    if not misfits:
        return broken
    fields = {misfit.field for misfit in misfits if "[]" not in misfit.field}
    told = {(misfit.rule, misfit.field) for misfit in misfits}
    return [one for one in broken if one.field not in fields and (one.rule, one.field) not in told]
