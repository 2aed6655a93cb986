"""Stage: send each valid record to the partition that holds its state."""

import numpy as np

from headrace.client.homes import home_keys, home_partitions
from headrace.contracts.stream import Stream
from headrace.pipelines.gate.arrivals import Arrivals
from headrace.pipelines.gate.verdicts import ACCEPTED, FORWARDED, Verdicts
from headrace.schemas.decoder import Decoded
from headrace.schemas.violation import Violation


def go_home(
    stream: Stream, partitions: int, arrivals: Arrivals, decoded: Decoded, verdicts: Verdicts
) -> list[bytes | None]:
    """Gives the home key of every record that decoded, and of every tombstone."""
    homes = home_keys(stream.contract, decoded, arrivals.batch.keys)
    if stream.pipeline.tombstones == "pass" and stream.contract.partitioned:
        _require_key_is_home(stream, arrivals, homes, verdicts)
    valid = verdicts.having(ACCEPTED)
    verdicts.partitions[valid] = home_partitions([homes[position] for position in valid.tolist()], partitions)
    verdicts.outcomes[np.flatnonzero(verdicts.partitions != arrivals.slots)] = FORWARDED
    return homes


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
