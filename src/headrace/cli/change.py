"""Proposing, approving and executing changes to a governed environment."""

import sys
from typing import TYPE_CHECKING, Any

import click

from headrace.cli.change_output import print_listing, print_proposal
from headrace.cli.context import open_log, open_workspace
from headrace.cli.options import key_option, print_json, standard_options
from headrace.cli.tables import printable

if TYPE_CHECKING:
    from headrace.client.audit_log import AuditLog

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
    from headrace.governance.policy import FILE, parse_policy
    from headrace.ops.change.founding import init
    from headrace.ops.change.trees import read_tree

    pin = init(workspace := open_workspace(), open_log(env_name), signer, afresh=afresh)
    if caution := parse_policy(read_tree(workspace.root)[FILE], env_name).caution(env_name):
        click.echo(f"{FILE}: warning: {caution}", err=True)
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
    from headrace.governance.events import Expectation
    from headrace.ops.change.proposing import propose

    workspace, log, expect = open_workspace(), open_log(env_name), Expectation(stricter, looser)
    id = propose(workspace, log, signer, reason=reason, expect=expect, break_glass=break_glass)
    print_proposal(log, id, as_json, whole=True)


@change.command("list")
@standard_options
def list_(env_name: str, as_json: bool) -> None:
    """List the proposals."""
    from headrace.ops.change.showing import listing

    proposals = listing(open_log(env_name))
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
    from headrace.ops.change.deciding import approve

    print_proposal(log := open_log(env_name), approve(log, id, signer, reason, digest), as_json)


@change.command()
@_id
@_reason
@key_option()
@standard_options
def reject(id: str, reason: str, signer: Any, env_name: str, as_json: bool) -> None:
    """Turn a proposal down, for good."""
    from headrace.ops.change.deciding import reject

    print_proposal(log := open_log(env_name), reject(log, id, signer, reason), as_json)


@change.command()
@_id
@_reason
@key_option()
@standard_options
def revoke(id: str, reason: str, signer: Any, env_name: str, as_json: bool) -> None:
    """Withdraw a proposal that has not been executed."""
    from headrace.ops.change.deciding import revoke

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
    from headrace.governance.states import State
    from headrace.ops.change.deciding import find
    from headrace.ops.rollout.executing import begin_rollback

    due = begin_rollback(log := open_log(env_name), id, signer, reason)
    _execute(
        log, due, signer, as_json, State.FAILED if due == find(log.governed(), id).id else State.SUCCEEDED
    )


def _execute(log: "AuditLog", id: str, signer: Any, as_json: bool, hoped: str = "SUCCEEDED") -> None:
    from headrace.ops.rollout.executing import execute
    from headrace.ops.rollout.lease import Waiting

    try:
        state = execute(log, id, signer, lambda news: click.echo(printable(news), err=as_json))
    except Waiting as waiting:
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
    from headrace.ops.change.deciding import decide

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
    from headrace.ops.change.deciding import review

    print_proposal(log := open_log(env_name), review(log, id, signer, reason), as_json)
