"""Stage: reject what the output topics would refuse, so that no record can stop a partition."""

from collections.abc import Collection
from itertools import chain
from operator import length_hint

import numpy as np
from numpy.typing import NDArray

from headrace.kafka.records import record_bytes, usable_bytes
from headrace.pipelines.gate.batch import GateBatch
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.violations import Violation

#: A record must still be young enough when its transaction is written.
_MARGIN_MS = 60_000

_NO_KEY = Violation("key", "", "the validated topic is compacted, so a record needs a key")
_TIMESTAMP = Violation("timestamp", "", "the validated topic refuses a timestamp this far from now")


def check_fit(batch: GateBatch) -> None:
    limits, verdicts, stamps = batch.manifest.limits, batch.verdicts, batch.records.stamps
    # A transition with the severity `warning` may yet add its name to a header.
    later = [rule.name for version in batch.stream.versions for rule in version.contract.transitions]
    most = usable_bytes(min(limits.validated_bytes, limits.inbox_bytes)) - _names_bytes(later)
    ahead = stamps - batch.records.time
    too_far = (stamps > 0) & ((ahead > limits.ahead_ms) | (_MARGIN_MS - ahead > limits.behind_ms))
    for version in batch.versions:
        sizes = _sizes(batch, version.decoded)
        for at in np.flatnonzero(sizes > most).tolist():
            message = f"{sizes[at]:,} bytes uncompressed is more than the {most:,} that can be passed on"
            verdicts.reject(at, [Violation("size", "", message)])
        verdicts.reject_each(np.flatnonzero(too_far).tolist(), _TIMESTAMP)
        if limits.needs_key:
            verdicts.reject_each((at for at, key in enumerate(batch.records.keys) if key is None), _NO_KEY)


def _sizes(batch: GateBatch, decoded: DecodedBatch) -> NDArray[np.int64]:
    """Of each record as it came or as it leaves, whichever is larger."""
    records, verdicts = batch.records, batch.verdicts
    sizes = _lengths(records.values)
    if decoded.encoded:
        positions = np.fromiter(decoded.encoded, np.intp)
        sizes[positions] = np.maximum(sizes[positions], _lengths(decoded.encoded.values()))
    if kept := decoded.kept:
        values, encoded = records.values, decoded.encoded
        sizes[list(kept)] = [max(len(values[at] or b""), len(encoded[at]) + len(kept[at])) for at in kept]
    sizes += _lengths(records.keys)
    if any(batch.headers):
        sizes += [record_bytes(None, None, headers) for headers in batch.headers]
    for at, marks in chain(verdicts.warnings.items(), verdicts.observed.items(), verdicts.overridden.items()):
        sizes[at] += _names_bytes([one.rule for one in marks])
    return sizes


def _names_bytes(rules: list[str]) -> int:
    return sum(len(name.encode()) + 1 for name in rules)


def _lengths(parts: Collection[bytes | None]) -> NDArray[np.int64]:
    """`length_hint` is `len`, but gives 0 for None."""
    return np.fromiter(map(length_hint, parts), np.int64, len(parts))
