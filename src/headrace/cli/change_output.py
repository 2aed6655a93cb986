"""Proposals on a terminal."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from headrace.cli.options import print_json
from headrace.cli.tables import print_table, printable, printable_json

if TYPE_CHECKING:
    from headrace.client.audit_log import AuditLog


def print_listing(proposals: list[dict[str, Any]]) -> None:
    if not proposals:
        return click.echo("There are no proposals.")
    print_table(
        ["id", "state", "author", "resources", "reason"],
        (
            [one["id"], _state(one), one["author"], ", ".join(one["resources"]), one["reason"]]
            for one in proposals
        ),
    )


def print_proposal(log: "AuditLog", id: str, as_json: bool, *, whole: bool = False, **more: str) -> None:
    from headrace.ops.change.showing import show

    shown = show(log, id)
    if as_json:
        return print_json(shown | more)
    click.echo(f"{shown['id']} is {_state(shown)}")
    for title, text in _facts(shown):
        if whole or title in ("digest", "needs", "closed", "accepted"):
            click.echo(f"  {title:<10}{printable(text)}")
    for line in ["", *shown["diff"]] if whole else ():
        click.secho(printable(line), fg={"+": "green", "-": "red"}.get(line[:1]))


def _state(shown: dict[str, Any]) -> str:
    glass = (
        " (break-glass, not reviewed)"
        if shown["flagged"]
        else " (break-glass)"
        if shown["break_glass"]
        else ""
    )
    return f"{shown['state']}{glass}"


def _facts(shown: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "author", f"{shown['author']}, {shown['time']}"
    yield from ((key, shown[key]) for key in ("reason", "undoes", "digest", "expires", "needs") if shown[key])
    for resource, risk in shown["resources"].items():
        yield "changes", f"{resource}, from version {shown['base'][resource]}, at {risk} risk"
    yield from (("carries", f"{id}, which passed as a low risk and is a high one") for id in shown["carries"])
    yield from (("expects", f"{share:g}% {way}") for way, share in shown["expect"].items() if share)
    yield from (("finding", finding) for finding in shown["findings"])
    yield from (("impact", f"{name}: {printable_json(counts)}") for name, counts in shown["impact"].items())
    yield from (("approved", f"{one['by']}, {one['time']}") for one in shown["approvals"])
    if rollout := shown["rollout"]:
        yield from (
            ("step", f"{one['step']}: {one['verdict']} {one['reason']}") for one in rollout["judgements"]
        )
        yield from (("target", f"{name}: {one['status']}") for name, one in rollout["targets"].items())
        for span in (span for spans in rollout["accepted"].values() for span in spans):
            where = f"{span['topic']}:{span['partition']}, offsets {span['start']} to {span['stop'] - 1}"
            yield "accepted", f"under the withdrawn version: {where}"
    for title, word in ("closed", shown["closing"]), ("reviewed", shown["review"]):
        if word:
            yield title, f"{word['reason']} ({word['by']})"
