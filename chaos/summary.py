"""A campaign's figures, as Markdown."""

from collections.abc import Iterator, Mapping

from chaos.campaign import Campaign
from chaos.checker.findings import KINDS, Findings
from chaos.checker.history import History
from chaos.checker.ledger import totals_of
from chaos.lanes import KINDS as FAULTS


def summary(campaign: Campaign, history: History, findings: Findings) -> Iterator[str]:
    storm, counted, phases = campaign.storm, findings.counted, campaign.phases
    early = totals_of(one for one in history.topics["orders.ledger"] if one.timestamp < campaign.healed_ms)
    yield f"Seed {campaign.options.seed}, {sum(phases.values()):.0f} s.\n"
    yield "| Fault | Fired | Without evidence, so not counted |\n|---|---|---|"
    yield from (f"| `{kind}` | {storm.fired[kind]} | {storm.missed[kind]} |" for kind in FAULTS)
    yield f"| All | {storm.fired.total()} | {storm.missed.total()} |\n"
    rows = {
        "Sends": _listed(counted, "sends "),
        "Orders in the raw topic": f"{counted['received']:,}",
        "Of those, read before the last fault had healed": f"{early['received']:,}",
        "Verdicts due": _listed(counted, "due "),
        "Replays": f"{counted['replayed']:,}, of which {counted['recovered']:,} were accepted",
        "Connector's items": f"{counted['items']:,}",
        "Join's pairs": f"{counted['pairs']:,}",
        "Rollouts": "; ".join(campaign.rollouts.ended) or "none",
        "Seconds": _listed(phases),
        "Found wrong": _listed({kind: findings.wrong[kind] for kind in KINDS}),
    }
    yield "| What | Count |\n|---|---|"
    yield from (f"| {what} | {count} |" for what, count in rows.items())


def _listed(counts: Mapping[str, float], stem: str = "") -> str:
    return "; ".join(
        f"{name.removeprefix(stem)} {n:,.0f}" for name, n in counts.items() if name.startswith(stem)
    )
