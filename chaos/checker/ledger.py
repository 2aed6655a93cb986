"""The ledgers' totals, against the checker's own count."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping

from chaos.checker.findings import Findings
from chaos.checker.history import History, Record
from chaos.checker.outcomes import rules_of


def check(history: History, duplicates: int, findings: Findings) -> None:
    topics = history.topics
    joined = len(topics["orders.validated"]) + len(topics["drivers.validated"])
    own = {
        "orders": _count(history, "orders") | {"duplicates": duplicates},
        "drivers": _count(history, "drivers") | {"duplicates": 0},
        "near": {
            "received": joined,
            "matches": len(topics["near.matches"]),
            "late": len(topics["near.late"]),
        },
    }
    for name, counts in own.items():
        totals = totals_of(topics[f"{name}.ledger"])
        for what in counts.keys() | {one for one in totals if one.startswith("rule ")}:
            if totals[what] != counts.get(what, 0):
                told = f"{name} has {totals[what]:,} for `{what}`, and the topics say {counts.get(what, 0):,}"
                findings.add("ledger", told)
    findings.counted.update({what: own["orders"][what] for what in ("received", "replayed", "recovered")})


def totals_of(ledger: Iterable[Record]) -> Counter[str]:
    """The sum of each partition's last entry."""
    totals: Counter[str] = Counter()
    for record in {one.partition: one for one in ledger}.values():
        entry = json.loads(record.value)["totals"]
        totals.update(entry["counts"])
        totals.update(
            {f"rule {rule}": n.get("quarantined", 0) for rule, n in entry["by"].get("rule", {}).items()}
        )
    return totals


def _count(history: History, stream: str) -> Mapping[str, int]:
    raw, validated, refused = (
        history.topics[f"{stream}.{role}"] for role in ("raw", "validated", "quarantine")
    )
    recovered = sum(one.attempt > 0 for one in validated)
    return {
        "received": len(raw),
        "accepted": len(validated),
        "quarantined": len(refused),
        "recovered": recovered,
        "replayed": recovered + sum(one.attempt > 0 for one in refused),
        **Counter(f"rule {rule}" for one in refused for rule in rules_of(one)),
    }
