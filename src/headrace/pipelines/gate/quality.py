"""The ledger's counts behind completeness and the violation rate.

Both are shares of what was received, so a replay counts in neither.
"""

from collections.abc import Mapping
from itertools import chain

import numpy as np

from headrace.contracts.stream import Stream
from headrace.pipelines.gate.arrivals import Arrivals
from headrace.pipelines.gate.verdicts import ACCEPTED, DUPLICATE, QUARANTINED, Verdicts
from headrace.pipelines.ledger import Tally
from headrace.schemas.decoder import Decoded


def count_quality(
    stream: Stream, arrivals: Arrivals, decoded: Decoded, verdicts: Verdicts, tallies: Mapping[int, Tally]
) -> None:
    """Adds `incomplete`, and `waived` for records that broke a rule and were not quarantined for it."""
    if not (verdicts.violations or verdicts.observed or verdicts.overridden):
        return
    outcomes = verdicts.outcomes
    passed, refused = np.isin(outcomes, (ACCEPTED, DUPLICATE)), outcomes == QUARANTINED
    passed[list(arrivals.replays)] = refused[list(arrivals.replays)] = False
    waived = np.zeros_like(passed)
    waived[[*verdicts.observed, *verdicts.overridden]] = True
    lacking = refused.copy()  # Unless it decoded, under the current version or the previous one.
    lacking[decoded.rows] = lacking[list(arrivals.majors)] = False
    lacking[_without_required(stream, decoded, verdicts)] = True
    for name, marked in ("incomplete", lacking & (passed | refused)), ("waived", waived & passed):
        for slot, records in zip(*np.unique(arrivals.slots[marked], return_counts=True), strict=True):
            tallies[int(slot)].counts[name] += int(records)


def _without_required(stream: Stream, decoded: Decoded, verdicts: Verdicts) -> list[int]:
    """The positions with a required field that is missing, or whose JSON value does not fit the schema."""
    required = {rule.field.path for rule in stream.contract.rules if rule.name == "required"}
    judged = chain(verdicts.violations.items(), verdicts.observed.items(), verdicts.overridden.items())
    missing = [at for at, broken in judged for one in broken if one.rule == "required"]
    return missing + [
        at for at, found in decoded.violations.items() for one in found if one.field in required
    ]
