"""Suspending a rule for a while."""

from typing import Any

import click

from headrace.cli.context import open_log
from headrace.cli.options import key_option, print_json, standard_options
from headrace.cli.tables import print_table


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
    from headrace.durations import parse_duration
    from headrace.ops.change import exceptions

    if (rule and lifted) or ((rule or lifted) and not signer):
        raise click.UsageError("give either RULE or --lift, and your SSH key with --key")
    try:
        length = parse_duration(duration)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--for") from None
    log = open_log(env_name)
    id = exceptions.override(log, stream, rule, signer, duration=length, **terms) if rule else None
    if lifted:
        exceptions.lift(log, stream, lifted, signer, terms["reason"])
    live = exceptions.overrides(log, stream)
    if as_json:
        return print_json({"id": id, "overrides": live})
    if not live:
        return click.echo(f"No rule of {stream} is overridden.")
    titles = ["id", "rule", "field", "by", "expires", "reason"]
    print_table(titles, ([one[title] or "" for title in titles] for one in live))
