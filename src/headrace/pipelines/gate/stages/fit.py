"""Stage: refuse what the validated topic would refuse, so that no record can stop a partition."""

from collections.abc import Collection
from operator import length_hint

import numpy as np
from numpy.typing import NDArray

from headrace.catalog.manifest import TopicLimits
from headrace.contracts.stream import Stream
from headrace.kafka.records import record_bytes, usable_bytes
from headrace.pipelines.gate.batch import Arrivals, BatchVerdicts
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.violations import Violation

#: A record must still be young enough when its transaction is written.
_MARGIN_MS = 60_000

_NO_KEY = Violation("key", "", "the validated topic is compacted, so a record needs a key")
_TIMESTAMP = Violation("timestamp", "", "the validated topic refuses a timestamp this far from now")


def check_fit(
    stream: Stream, limits: TopicLimits, arrivals: Arrivals, decoded: DecodedBatch, verdicts: BatchVerdicts
) -> None:
    batch = arrivals.batch
    moves = [rule for one in stream.versions for rule in one.contract.transitions]
    later_warnings = sum(len(rule.name.encode()) + 1 for rule in moves)
    _check_sizes(
        usable_bytes(min(limits.validated_bytes, limits.inbox_bytes)) - later_warnings,
        arrivals,
        decoded,
        verdicts,
    )
    stamps = batch.stamps
    wild = (stamps > 0) & (
        (stamps - batch.time > limits.ahead_ms) | (batch.time + _MARGIN_MS - stamps > limits.behind_ms)
    )
    verdicts.reject_all(dict.fromkeys(np.flatnonzero(wild).tolist(), (_TIMESTAMP,)))
    if limits.needs_key:
        verdicts.reject_all({position: (_NO_KEY,) for position, key in enumerate(batch.keys) if key is None})


def _check_sizes(most: int, arrivals: Arrivals, decoded: DecodedBatch, verdicts: BatchVerdicts) -> None:
    batch = arrivals.batch
    sizes = _lengths(batch.values)
    if decoded.encoded:
        places = np.fromiter(decoded.encoded, np.intp)
        sizes[places] = np.maximum(sizes[places], _lengths(decoded.encoded.values()))
    if decoded.kept:
        sizes[list(decoded.kept)] = [
            max(len(batch.values[at] or b""), len(decoded.encoded[at]) + len(kept))
            for at, kept in decoded.kept.items()
        ]
    sizes += _lengths(batch.keys)
    if any(arrivals.headers):
        sizes += [record_bytes(None, None, headers) for headers in arrivals.headers]
    for position, warnings in (
        *verdicts.warnings.items(),
        *verdicts.observed.items(),
        *verdicts.overridden.items(),
    ):
        sizes[position] += sum(len(warning.rule.encode()) + 1 for warning in warnings)
    for position in np.flatnonzero(sizes > most).tolist():
        message = f"{sizes[position]:,} bytes uncompressed is more than the {most:,} that can be passed on"
        verdicts.reject(position, [Violation("size", "", message)])


def _lengths(parts: Collection[bytes | None]) -> NDArray[np.int64]:
    """`length_hint` is `len`, but gives 0 for None."""
    return np.fromiter(map(length_hint, parts), np.int64, len(parts))
