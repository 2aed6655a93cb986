"""Judges a campaign by its topics and its senders' notes. It imports nothing of Headrace."""

from chaos.checker import fleet, ledger, outcomes, pairs, sends
from chaos.checker.findings import Findings
from chaos.checker.history import History


def check(history: History) -> Findings:
    findings = Findings()
    sends.check(history, findings)
    duplicates = outcomes.check(history, findings)
    fleet.check(history, findings)
    pairs.check(history, findings)
    ledger.check(history, duplicates, findings)
    return findings
