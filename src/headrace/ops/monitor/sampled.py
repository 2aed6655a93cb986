"""The objectives that are judged on records: thresholds on metrics, and reconciliation."""

import polars as pl

from headrace.contracts.objectives import Counterpart, Objective
from headrace.ops.monitor.evidence import Reading
from headrace.ops.monitor.measures import compared, too_few
from headrace.ops.monitor.samples import MOST_RECONCILED

Total = tuple[int, float] | None


def threshold(objective: Objective, sample: pl.DataFrame, accepted: int) -> Reading:
    """A count of rows is scaled from the sample to all that the window accepted."""
    assert objective.counted is not None
    if sample.height < objective.least_records:
        return too_few(objective, sample.height)
    found = int(sample.with_columns(objective.counted.alias("#counted"))["#counted"].sum())
    if objective.unit == "percent":
        return compared(
            objective, 100 * found / sample.height, f"{{}} of {sample.height:,} sampled records count"
        )
    what = f"{{}} of {accepted:,} records count, going by {sample.height:,} of them"
    return compared(objective, round(found * accepted / sample.height), what)


def reconcile(
    objective: Objective, other: Counterpart, ours: Total, theirs: Total, *, personal: bool
) -> Reading:
    """The difference, as a share of the greater side."""
    if ours is None or theirs is None:
        return Reading(None, None, f"the window holds more than {MOST_RECONCILED:,} records; shorten it")
    if (records := max(ours[0], theirs[0])) < objective.least_records:
        return too_few(objective, records)
    gap = 100 * abs(ours[1] - theirs[1]) / (max(abs(ours[1]), abs(theirs[1])) or 1)
    what = f"the sum of {other.sums[0]}" if other.sums else "the count"
    if personal:
        met = objective.allows(gap)
        return Reading(met, None, f"{what} {'agrees' if met else 'does not agree'} with {other.stream}")
    sides = f"{ours[1]:,.15g} here and {theirs[1]:,.15g} in {other.stream}"
    return compared(objective, gap, f"{what} is {sides}, a difference of {{}}")
