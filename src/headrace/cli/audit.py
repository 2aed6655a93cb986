"""Reading and verifying the audit topic."""

import sys
from pathlib import Path
from typing import Any

import click

from headrace.cli.context import open_log
from headrace.cli.options import print_json, standard_options
from headrace.cli.tables import printable, printable_json


@click.group()
def audit() -> None:
    """Who did what, and whether the record of it is whole."""


@audit.command()
@click.option("--proposal", metavar="ID", help="Only this proposal's events.")
@click.option("--stream", help="Only this stream's events.")
@standard_options
def log(proposal: str | None, stream: str | None, env_name: str, as_json: bool) -> None:
    """Print the events, oldest first."""
    from headrace.ops.change.auditing import entries
    from headrace.ops.change.deciding import find

    topic = open_log(env_name)
    found = entries(topic, proposal=proposal and find(topic.governed(), proposal).id, stream=stream)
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
    from headrace.governance.chain import Head
    from headrace.ops.change.auditing import verify
    from headrace.ops.change.risks import assess

    if earlier and Path(earlier).is_file():
        earlier = Path(earlier).read_text(errors="replace")
    found = verify(open_log(env_name), assess, None if earlier is None else Head.parse(earlier), since=since)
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
