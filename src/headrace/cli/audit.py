"""`audit` and `override`."""

import sys
from pathlib import Path
from typing import Any

import click

from headrace.cli.options import EnvGroup, Invocation, command, key_option
from headrace.cli.output import echo, print_json, print_table, printable_json

_NOT_SHOWN = "findings", "impact", "lease", "delegate", "marks", "expires", "expect"
_SHOWN_IF_FALSE = "proceed", "verified"


@click.group(cls=EnvGroup)
def audit() -> None:
    """Who did what, and whether the record of it is whole."""


@audit.command()
@click.option("--proposal", metavar="ID", help="Only this proposal's events.")
@click.option("--stream", help="Only this stream's events.")
def log(call: Invocation, proposal: str | None, stream: str | None) -> None:
    """Print the events, oldest first."""
    from headrace.governance.actions import find_proposal
    from headrace.governance.reports import audit_entries

    id = proposal and find_proposal(call.audit_log.governed(), proposal).id
    entries = audit_entries(call.audit_log, proposal=id, stream=stream)
    if call.as_json:
        return print_json({"events": list(entries)})
    for entry in entries:
        echo(f"{entry['offset']:>4}  {entry['time']}  {_describe(entry)}")


def _describe(entry: dict[str, Any]) -> str:
    if entry["passed_over"]:
        return f"PASSED OVER {entry['action']}: {entry['passed_over']}"
    shown = [(key, value) for key, value in entry["details"].items() if key not in _NOT_SHOWN]
    details = {key: value for key, value in shown if value or key in _SHOWN_IF_FALSE}
    parts = (
        entry["action"],
        f"{entry['by']}{'' if entry['signed'] else ' (unsigned)'}",
        entry["proposal"] or ", ".join(entry["resources"]),
        entry["digest"] and f"digest {entry['digest'][:16]}",
        details and printable_json(details),
    )
    return "  ".join(str(part) for part in parts if part)


@audit.command()
def head(call: Invocation) -> None:
    """Print the log's head. Keep it outside Kafka, for `audit verify --head`."""
    found = call.audit_log.read().head
    call.report({"head": str(found), "events": found.count}, str(found))


@audit.command()
@click.option("--head", "earlier", metavar="HEAD|FILE", help="What `audit head` printed earlier.")
@click.option("--since", type=click.IntRange(0), default=0, help="List faulty records from this offset on.")
def verify(call: Invocation, earlier: str | None, since: int) -> None:
    """Check every hash and signature. Exits with 1 if anything is amiss."""
    from headrace.governance.chain import ChainHead
    from headrace.governance.reports import verify
    from headrace.ops.risk import assess_risk

    if earlier and Path(earlier).is_file():
        earlier = Path(earlier).read_text(errors="replace")
    known = None if earlier is None else ChainHead.parse(earlier)
    found = verify(call.audit_log, assess_risk, known, since=since)
    call.report(
        {"ok": not found.faults, "head": str(found.head), "faults": found.faults, "flagged": found.flagged},
        *found.faults,
        *(f"{id} broke the glass, and awaits review" for id in found.flagged),
        f"{found.head.count:,} events; {'NOT verified' if found.faults else 'verified'}",
    )
    sys.exit(1 if found.faults else 0)


@command
@click.argument("stream")
@click.argument("rule", required=False)
@click.option("--field", help="Suspend the rule on this field alone.")
@click.option("--for", "duration", default="1h", show_default=True, help="How long.")
@click.option("--reason", default="", help="Why; kept in the audit.")
@click.option("--evidence", default="", help="Such as a link to the incident.")
@click.option("--lift", metavar="ID", help="End this override now.")
@key_option()
def override(
    call: Invocation,
    stream: str,
    rule: str | None,
    duration: str,
    lift: str | None,
    signer: Any,
    **terms: Any,
) -> None:
    """Suspend a governed stream's rule, if its contract lets you. With no RULE, list the live overrides."""
    from headrace.config.units import parse_duration
    from headrace.governance import actions

    if (rule and lift) or ((rule or lift) and not signer):
        raise click.UsageError("give either RULE or --lift, and your SSH key with --key")
    try:
        length = parse_duration(duration)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--for") from None
    id = actions.override(call.audit_log, stream, rule, signer, duration=length, **terms) if rule else None
    if lift:
        actions.lift(call.audit_log, stream, lift, signer, terms["reason"])
    live = actions.overrides(call.audit_log, stream)
    if call.as_json or not live:
        return call.report({"id": id, "overrides": live}, f"No rule of {stream} is overridden.")
    titles = ["id", "rule", "field", "by", "expires", "reason"]
    print_table(titles, ([one[title] or "" for title in titles] for one in live))
