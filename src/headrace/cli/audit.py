"""Reading and verifying the audit topic.

Suspending a rule for a while.
"""

import sys
from pathlib import Path
from typing import Any

import click

from headrace.cli.options import key_option, open_log, standard_options
from headrace.cli.output import print_json, print_table, printable, printable_json


@click.group()
def audit() -> None:
    """Who did what, and whether the record of it is whole."""


@audit.command()
@click.option("--proposal", metavar="ID", help="Only this proposal's events.")
@click.option("--stream", help="Only this stream's events.")
@standard_options
def log(proposal: str | None, stream: str | None, env_name: str, as_json: bool) -> None:
    """Print the events, oldest first."""
    from headrace.governance.actions import find_proposal
    from headrace.governance.reports import audit_entries

    topic = open_log(env_name)
    found = audit_entries(
        topic, proposal=proposal and find_proposal(topic.governed(), proposal).id, stream=stream
    )
    if as_json:
        return print_json({"events": list(found)})
    for entry in found:
        click.echo(printable(_line(entry)))


def _line(entry: dict[str, Any]) -> str:
    start = f"{entry['offset']:>4}  {entry['time']}"
    if entry["passed_over"]:
        return f"{start}  PASSED OVER {entry['action']}: {entry['passed_over']}"
    left_out = "findings", "impact", "lease", "delegate", "marks", "expires", "expect"
    answers = "proceed", "verified"
    details = {
        key: value
        for key, value in entry["details"].items()
        if (value or key in answers) and key not in left_out
    }
    parts = (
        entry["action"],
        f"{entry['by']}{'' if entry['signed'] else ' (unsigned)'}",
        entry["proposal"] or ", ".join(entry["resources"]),
        entry["digest"] and f"digest {entry['digest'][:16]}",
        details and printable_json(details),
    )
    return "  ".join([start, *(str(part) for part in parts if part)])


@audit.command()
@standard_options
def head(env_name: str, as_json: bool) -> None:
    """Print the log's head. Keep it outside Kafka, for `audit verify --head`."""
    found = open_log(env_name).book().head
    print_json({"head": str(found), "events": found.count}) if as_json else click.echo(str(found))


@audit.command()
@click.option("--head", "earlier", metavar="HEAD|FILE", help="What `audit head` printed earlier.")
@click.option("--since", type=click.IntRange(0), default=0, help="List faulty records from this offset on.")
@standard_options
def verify(earlier: str | None, since: int, env_name: str, as_json: bool) -> None:
    """Check every hash and signature. Exits with 1 if anything is amiss."""
    from headrace.governance.chain import ChainHead
    from headrace.governance.reports import verify
    from headrace.ops.risk import assess_risk

    if earlier and Path(earlier).is_file():
        earlier = Path(earlier).read_text(errors="replace")
    found = verify(
        open_log(env_name), assess_risk, None if earlier is None else ChainHead.parse(earlier), since=since
    )
    if as_json:
        print_json(
            {
                "ok": not found.faults,
                "head": str(found.head),
                "faults": found.faults,
                "flagged": found.flagged,
            }
        )
    else:
        for line in (*found.faults, *(f"{id} broke the glass, and awaits review" for id in found.flagged)):
            click.echo(printable(line))
        click.echo(f"{found.head.count:,} events; {'NOT verified' if found.faults else 'verified'}")
    if found.faults:
        sys.exit(1)


@click.command()
@click.argument("stream")
@click.argument("rule", required=False)
@click.option("--field", help="Suspend the rule on this field alone.")
@click.option("--for", "duration", default="1h", show_default=True, help="How long.")
@click.option("--reason", default="", help="Why; kept in the audit.")
@click.option("--evidence", default="", help="Such as a link to the incident.")
@click.option("--lift", "lifted", metavar="ID", help="End this override now.")
@key_option(required=False)
@standard_options
def override(
    stream: str,
    rule: str | None,
    duration: str,
    lifted: str | None,
    signer: Any,
    env_name: str,
    as_json: bool,
    **terms: Any,
) -> None:
    """Suspend a governed stream's rule, if its contract lets you. With no RULE, list the live overrides."""
    from headrace.config.units import parse_duration
    from headrace.governance import actions

    if (rule and lifted) or ((rule or lifted) and not signer):
        raise click.UsageError("give either RULE or --lift, and your SSH key with --key")
    try:
        length = parse_duration(duration)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--for") from None
    log = open_log(env_name)
    id = actions.override(log, stream, rule, signer, duration=length, **terms) if rule else None
    if lifted:
        actions.lift(log, stream, lifted, signer, terms["reason"])
    live = actions.overrides(log, stream)
    if as_json:
        return print_json({"id": id, "overrides": live})
    if not live:
        return click.echo(f"No rule of {stream} is overridden.")
    titles = ["id", "rule", "field", "by", "expires", "reason"]
    print_table(titles, ([one[title] or "" for title in titles] for one in live))
