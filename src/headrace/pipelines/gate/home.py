"""Stage: send each valid record to the partition that holds its state."""

import numpy as np
from numpy.typing import NDArray

from headrace.client.homes import home_keys, home_partitions, key_of
from headrace.contracts.stream import Stream
from headrace.pipelines.gate.arrivals import Arrivals
from headrace.pipelines.gate.verdicts import ACCEPTED, FORWARDED, Verdicts
from headrace.schemas.decoder import Decoded
from headrace.schemas.violation import Violation

_HOMELESS = Violation(
    "home_key",
    "",
    "transitions need a key that the record shares with those before it; "
    "send that as the Kafka key, or mark its field `partitioned: true` in the contract",
)


def find_homes(
    stream: Stream, partitions: int, arrivals: Arrivals, decoded: Decoded, verdicts: Verdicts
) -> list[bytes | None]:
    """Gives the home key of every record that decoded, and of every tombstone. Nothing has left yet."""
    homes = home_keys(stream.contract, decoded, arrivals.batch.keys)
    if stream.pipeline.tombstones == "pass" and stream.contract.partitioned:
        _require_key_is_home(stream, arrivals, homes, verdicts)
    if stream.contract.transitions and not stream.contract.partitioned:
        _require_shared_home(stream, decoded, homes, verdicts)
    valid = housed(stream, homes, verdicts)
    verdicts.partitions[valid] = home_partitions([homes[position] for position in valid.tolist()], partitions)
    return homes


def housed(stream: Stream, homes: list[bytes | None], verdicts: Verdicts) -> NDArray[np.intp]:
    """The accepted records that have a home key, as all do where there is a primary key."""
    valid = verdicts.having(ACCEPTED)
    if stream.contract.primary_key:
        return valid
    return np.array([position for position in valid.tolist() if homes[position] is not None], dtype=np.intp)


def go_home(arrivals: Arrivals, verdicts: Verdicts) -> None:
    verdicts.outcomes[(verdicts.outcomes == ACCEPTED) & (verdicts.partitions != arrivals.slots)] = FORWARDED


def _require_shared_home(
    stream: Stream, decoded: Decoded, homes: list[bytes | None], verdicts: Verdicts
) -> None:
    """With no home key, or one that no other record can have, a record follows nothing."""
    contract = stream.contract
    lonely: list[bytes | None] = [None] * len(decoded.rows)
    if contract.primary_key and not stream.moves_within_primary_key:
        lonely = key_of(decoded.frame, contract.primary_key).to_list()
    refuses = any(rule.severity == "error" for rule in contract.transitions)
    for position, own in zip(decoded.rows.tolist(), lonely, strict=True):
        if homes[position] in (None, own):
            if refuses:
                verdicts.refuse(position, [_HOMELESS])
            else:
                verdicts.warnings[position].append(_HOMELESS)


def _require_key_is_home(
    stream: Stream, arrivals: Arrivals, homes: list[bytes | None], verdicts: Verdicts
) -> None:
    """Or its tombstone would go elsewhere, and a row that came back would seem a duplicate."""
    violation = Violation(
        "key", stream.contract.partitioned[0], "the Kafka key must be the primary key, as text"
    )
    for position, (key, home) in enumerate(zip(arrivals.batch.keys, homes, strict=True)):
        if key is not None and home is not None and key != home:
            verdicts.refuse(position, [violation])
