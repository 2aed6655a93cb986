"""A reading, with all that it takes to find its cause."""

from headrace.client.health import Result, Verdict
from headrace.contracts.contract import Contract
from headrace.contracts.objectives import HOUR_MS, Objective
from headrace.ops.monitor.evidence import Evidence, Reading

#: The ledger's count that points at the cause, where that is not `accepted`: for partitions, then builds.
_BLAME = {
    "completeness": ("incomplete", "quarantined"),
    "violationRate": ("quarantined", "quarantined"),
    "quarantineAge": ("quarantined", "quarantined"),
}
_MOST_BUILDS = 5


def result_of(objective: Objective, contract: str, reading: Reading, evidence: Evidence) -> Result:
    """Partitions and builds are those of the window, or of its last hour: the ledger keeps no more."""
    slots, builds = _BLAME.get(objective.kind, ("accepted", "accepted"))
    window = evidence.windows[HOUR_MS if reading.met is False and _is_quiet(objective) else recent(objective)]
    return Result(
        rule=objective.name,
        kind=objective.kind,
        verdict=_verdict(reading),
        value=reading.value,
        summary=reading.words,
        contract=contract,
        window=(evidence.now - objective.window_ms, evidence.now),
        partitions=reading.partitions or tuple(sorted(window.by_slot(slots))),
        builds=tuple(build for build, _ in window.builds(builds).most_common(_MOST_BUILDS)),
    )


def built_in_result(kind: str, contract: Contract, reading: Reading, now: int) -> Result:
    """For a check that every stream has. It is named for its kind, unless an objective has that name."""
    taken = any(one.name == kind for one in contract.objectives)
    return Result(
        rule=f"headrace.{kind}" if taken else kind,
        kind=kind,
        verdict=_verdict(reading),
        value=reading.value,
        summary=reading.words,
        contract=contract.label,
        window=(now, now),
        partitions=reading.partitions,
    )


def _verdict(reading: Reading) -> Verdict:
    return "unknown" if reading.met is None else "met" if reading.met else "breached"


def recent(objective: Objective) -> int:
    return min(objective.window_ms, HOUR_MS)


def _is_quiet(objective: Objective) -> bool:
    """Such a breach means that the window is empty, so whoever stopped is found before it."""
    return objective.kind in ("freshness", "frequency", "silentPartition")
