"""Proposing, approving and executing changes to a governed environment.

Proposals on a terminal.
"""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from headrace.cli.options import key_option, open_log, open_workspace, standard_options
from headrace.cli.output import print_json, print_table, printable, printable_json

if TYPE_CHECKING:
    from headrace.governance.audit_log import AuditLog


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
    from headrace.governance.reports import show_proposal

    shown = show_proposal(log, id)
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


_id = click.argument("id")
_reason = click.option("--reason", default="", help="Why; kept in the audit.")
_percent = click.FloatRange(0, 100)


@click.group()
def change() -> None:
    """Change a governed environment, with signed approval."""


@change.command()
@click.option("--afresh", is_flag=True, help="Begin anew, for those who then change their pin.")
@key_option()
@standard_options
def init(afresh: bool, signer: Any, env_name: str, as_json: bool) -> None:
    """Apply the workspace, and put the environment under ops/policy.yaml."""
    from headrace.governance.files import read_tree
    from headrace.governance.policy import POLICY_FILE, parse_policy
    from headrace.governance.proposals import init

    pin = init(workspace := open_workspace(), open_log(env_name), signer, afresh=afresh)
    if caution := parse_policy(read_tree(workspace.root)[POLICY_FILE], env_name).caution(env_name):
        click.echo(f"{POLICY_FILE}: warning: {caution}", err=True)
    if as_json:
        return print_json({"environment": env_name, "pin": pin})
    click.echo(f'{env_name} is governed. Add this to [env.{env_name}] in headrace.toml:\n\npin = "{pin}"')


@change.command()
@_reason
@click.option(
    "--stricter", type=_percent, default=0, help="The percentage of records that it is to refuse anew."
)
@click.option("--looser", type=_percent, default=0, help="The percentage that it is to accept anew.")
@click.option("--break-glass", is_flag=True, help="An emergency: one more person will do, until a review.")
@key_option()
@standard_options
def propose(
    reason: str, stricter: float, looser: float, break_glass: bool, signer: Any, env_name: str, as_json: bool
) -> None:
    """Propose the workspace as it stands."""
    from headrace.governance.events import ExpectedDifference
    from headrace.governance.proposals import propose

    workspace, log, expect = open_workspace(), open_log(env_name), ExpectedDifference(stricter, looser)
    id = propose(workspace, log, signer, reason=reason, expect=expect, break_glass=break_glass)
    print_proposal(log, id, as_json, whole=True)


@change.command("list")
@standard_options
def list_(env_name: str, as_json: bool) -> None:
    """List the proposals."""
    from headrace.governance.reports import list_proposals

    proposals = list_proposals(open_log(env_name))
    print_json({"proposals": proposals}) if as_json else print_listing(proposals)


@change.command()
@_id
@standard_options
def show(id: str, env_name: str, as_json: bool) -> None:
    """Show a proposal, with its findings, impact and diff."""
    print_proposal(open_log(env_name), id, as_json, whole=True)


@change.command()
@_id
@_reason
@click.option("--digest", help="Sign only if this is its digest.")
@key_option()
@standard_options
def approve(id: str, reason: str, digest: str | None, signer: Any, env_name: str, as_json: bool) -> None:
    """Approve someone else's proposal."""
    from headrace.governance.actions import approve

    print_proposal(log := open_log(env_name), approve(log, id, signer, reason, digest), as_json)


@change.command()
@_id
@_reason
@key_option()
@standard_options
def reject(id: str, reason: str, signer: Any, env_name: str, as_json: bool) -> None:
    """Turn a proposal down, for good."""
    from headrace.governance.actions import reject

    print_proposal(log := open_log(env_name), reject(log, id, signer, reason), as_json)


@change.command()
@_id
@_reason
@key_option()
@standard_options
def revoke(id: str, reason: str, signer: Any, env_name: str, as_json: bool) -> None:
    """Withdraw a proposal that has not been executed."""
    from headrace.governance.actions import revoke

    print_proposal(log := open_log(env_name), revoke(log, id, signer, reason), as_json)


@change.command()
@_id
@key_option()
@standard_options
def execute(id: str, signer: Any, env_name: str, as_json: bool) -> None:
    """Roll an approved proposal out, or resume that. Exits with 1 unless it has succeeded."""
    _execute(open_log(env_name), id, signer, as_json)


@change.command()
@_id
@_reason
@key_option()
@standard_options
def rollback(id: str, reason: str, signer: Any, env_name: str, as_json: bool) -> None:
    """Withdraw the running version, or a rollout under way."""
    from headrace.governance.actions import find_proposal
    from headrace.governance.executor import begin_rollback
    from headrace.governance.state import ProposalState

    due = begin_rollback(log := open_log(env_name), id, signer, reason)
    _execute(
        log,
        due,
        signer,
        as_json,
        ProposalState.FAILED if due == find_proposal(log.governed(), id).id else ProposalState.SUCCEEDED,
    )


def _execute(log: "AuditLog", id: str, signer: Any, as_json: bool, hoped: str = "SUCCEEDED") -> None:
    from headrace.governance.executor import execute
    from headrace.governance.lease import RolloutWaiting

    try:
        state = execute(log, id, signer, lambda news: click.echo(printable(news), err=as_json))
    except RolloutWaiting as waiting:
        print_proposal(log, id, as_json, waiting=str(waiting))
        click.echo(printable(f"headrace: {waiting}"), err=True)
        sys.exit(1)
    print_proposal(log, id, as_json)
    sys.exit(0 if state == hoped else 1)


@change.command()
@_id
@click.argument("word", type=click.Choice(["proceed", "stop", "done", "not-done"]))
@click.option("--target", help="The target that was `done` or `not-done`.")
@_reason
@key_option()
@standard_options
def decide(
    id: str, word: str, target: str | None, reason: str, signer: Any, env_name: str, as_json: bool
) -> None:
    """Let an inconclusive step proceed, stop a rollout, or say what became of a target."""
    from headrace.governance.actions import decide

    if word.endswith("done") != bool(target):
        raise click.UsageError("--target goes with done or not-done, and those with --target")
    log = open_log(env_name)
    print_proposal(log, decide(log, id, signer, word in ("proceed", "done"), reason, target), as_json)


@change.command()
@_id
@_reason
@key_option()
@standard_options
def review(id: str, reason: str, signer: Any, env_name: str, as_json: bool) -> None:
    """Record the review of a break-glass proposal, which takes its flag off."""
    from headrace.governance.actions import review

    print_proposal(log := open_log(env_name), review(log, id, signer, reason), as_json)
