"""Stage: send each valid record to the partition that holds its state."""

import numpy as np
from numpy.typing import NDArray

from headrace.client.homes import Home, home_partitions
from headrace.client.judging import key_faults
from headrace.client.manifest import Manifest
from headrace.contracts.stream import Stream
from headrace.pipelines.gate.arrivals import Arrivals
from headrace.pipelines.gate.inference import HomeInference
from headrace.pipelines.gate.verdicts import ACCEPTED, FORWARDED, Verdicts
from headrace.schemas.decoder import Decoded


def assign_homes(
    stream: Stream,
    manifest: Manifest,
    inference: HomeInference | None,
    arrivals: Arrivals,
    decoded: Decoded,
    verdicts: Verdicts,
) -> list[bytes | None]:
    """Gives the home key of every record that decoded, and of every tombstone. Nothing has left yet."""
    if not stream.keeps_state:
        return []
    home, keys = Home.of(manifest.keys), arrivals.batch.keys
    homes = home.keys(decoded, keys)
    verdicts.note(*key_faults(stream, home, decoded, keys, homes))
    if inference:
        homes = inference.homes(manifest, arrivals, decoded, verdicts, homes)
    valid = housed(stream, homes, verdicts)
    partitions = np.fromiter(home_partitions(homes, manifest.partitions), np.intp, len(homes))
    verdicts.partitions[valid] = partitions[valid]
    return homes


def housed(stream: Stream, homes: list[bytes | None], verdicts: Verdicts) -> NDArray[np.intp]:
    """The accepted records that have a home key, as all do where a primary key is enforced."""
    valid = verdicts.having(ACCEPTED)
    if stream.contract.primary_key and not verdicts.lenient:
        return valid
    return np.array([position for position in valid.tolist() if homes[position] is not None], dtype=np.intp)


def go_home(arrivals: Arrivals, verdicts: Verdicts) -> None:
    verdicts.outcomes[(verdicts.outcomes == ACCEPTED) & (verdicts.partitions != arrivals.slots)] = FORWARDED
