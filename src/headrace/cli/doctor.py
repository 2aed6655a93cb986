"""Whether an environment is fit for a workspace, and the rights that it must give."""

import re
import sys
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import click

from headrace.cli.options import open_catalog, open_workspace, standard_options
from headrace.cli.output import print_json, printable
from headrace.ops.doctor.roles import ROLES

_role = click.Choice(list(ROLES))
_names = click.argument("names", nargs=-1, metavar="[STREAM]...")
_COLOURS = {"ok": "green", "skipped": None, "warning": "yellow", "error": "red", "unreachable": "red"}


def _plain_groups(_: click.Context, __: click.Parameter, groups: tuple[str, ...]) -> tuple[str, ...]:
    if not all(group.strip() and group.isprintable() for group in groups):
        raise click.BadParameter("a group's name must be one line of text")
    return groups


_groups = click.option(
    "--group", "groups", multiple=True, callback=_plain_groups, help="A consumer's group; may be repeated."
)


@click.command()
@_names
@click.option("--role", type=_role, default="worker", show_default=True, help="Whose rights the login needs.")
@_groups
@standard_options
def doctor(names: tuple[str, ...], role: str, groups: tuple[str, ...], env_name: str, as_json: bool) -> None:
    """Check an environment, and say what to fix. Changes nothing."""
    from headrace.contracts.workspace import Workspace
    from headrace.ops.doctor.checks import run_checks
    from headrace.ops.doctor.findings import exit_status

    findings = run_checks(Workspace(Path.cwd()), open_catalog(env_name).cluster, role, names, groups)
    status = exit_status(findings)
    if as_json:
        print_json({"ok": not status, "role": role, "findings": list(map(asdict, findings))})
        sys.exit(status)
    for (check, level, fix), alike in groupby(findings, lambda one: (one.check, one.level, one.fix)):
        for finding in alike:
            click.echo(f"{click.style(f'{level:12}', _COLOURS[level])}{check:14}{printable(finding.message)}")
        if fix:
            click.echo(f"{'':26}fix: {printable(fix)}")
    sys.exit(status)


@click.command()
@click.argument("role", type=_role, metavar="ROLE")
@_names
@click.option("--principal", required=True, metavar="User:NAME", help="Who gets the rights.")
@_groups
@standard_options
def acls(
    role: str, names: tuple[str, ...], principal: str, groups: tuple[str, ...], env_name: str, as_json: bool
) -> None:
    """Print the Kafka ACLs of a role. Asks no service.

    ROLE is producer, consumer, masked-consumer, viewer, approver, proposer, applier, executor, operator or
    worker. Each line holds the arguments of one run of kafka-acls:

    \b
    headrace acls worker --principal User:gate | xargs -L1 kafka-acls.sh --bootstrap-server HOST:PORT
    """
    from headrace.config.environment_file import read_environment
    from headrace.ops.doctor.acls import arguments, grants

    if not (re.fullmatch(r"\w+:\S(.*\S)?", principal) and principal.isprintable()):
        raise click.BadParameter("write it with its type, as in User:gate", param_hint="--principal")
    workspace = open_workspace(*names)
    granted = grants(workspace, read_environment(workspace.root, env_name)[0].prefix, role, names, groups)
    if as_json:
        listed = [{**one._asdict(), "operations": sorted(allowed)} for one, allowed in granted.items()]
        return print_json({"role": role, "principal": principal, "acls": listed})
    click.echo("\n".join(arguments(granted, principal)))
