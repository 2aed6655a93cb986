"""Stage: judge each decoded record by the contract's rules."""

import numpy as np
from numpy.typing import NDArray

from headrace.client.judging import rule_faults
from headrace.contracts.stream import Stream
from headrace.pipelines.gate.verdicts import Verdicts
from headrace.schemas.decoder import Decoded


def apply_rules(
    stream: Stream, decoded: Decoded, verdicts: Verdicts, times: NDArray[np.int64] | None = None
) -> None:
    verdicts.note(*rule_faults(stream, decoded, times))
