"""Stage: judge each decoded record by the contract's rules."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from headrace.clock import now_ms
from headrace.contracts.contract import ARRIVED
from headrace.contracts.stream import Stream
from headrace.pipelines.gate.verdicts import Verdicts
from headrace.schemas.decoder import Decoded
from headrace.schemas.violation import Violation


def apply_rules(
    stream: Stream, decoded: Decoded, verdicts: Verdicts, times: NDArray[np.int64] | None = None
) -> None:
    """`times` are the first arrivals, by position. Records that have none yet are judged as arriving now."""
    arrived = pl.Series(
        ARRIVED, np.full(len(decoded.rows), now_ms()) if times is None else times[decoded.rows]
    )
    errors, warnings = stream.rules.judge(decoded.frame.hstack([arrived]))
    for row, broken in errors.items():
        position = int(decoded.rows[row])
        verdicts.refuse(position, _not_echoes(broken, decoded.violations.get(position)))
    for row, broken in warnings.items():
        position = int(decoded.rows[row])
        if broken := _not_echoes(broken, decoded.violations.get(position)):
            verdicts.warnings[position] += broken
    if stream.contract.forbids_unknown:
        for position, paths in decoded.unknown.items():
            message = f"the contract forbids fields that it does not list: {', '.join(paths)}"
            verdicts.refuse(position, [Violation("unknownFields", "", message)])


def _not_echoes(broken: list[Violation], misfits: list[Violation] | None) -> list[Violation]:
    """A field that did not fit its type is null in the frame; rules about it would only say so again."""
    if not misfits:
        return broken
    fields = {misfit.field for misfit in misfits if "[]" not in misfit.field}
    told = {(misfit.rule, misfit.field) for misfit in misfits}
    return [one for one in broken if one.field not in fields and (one.rule, one.field) not in told]
