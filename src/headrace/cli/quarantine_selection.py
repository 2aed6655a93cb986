"""The options by which the quarantine's commands choose records."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from headrace.cli.context import open_catalog, open_running
from headrace.cli.options import standard_options, version_option
from headrace.clock import now_ms, parse_time

if TYPE_CHECKING:
    from headrace.ops.quarantine import Quarantine
    from headrace.ops.quarantine.selection import Chooser

CLASSES = ("producer-bug", "contract-defect", "expected-exception")
_CRITERIA = ("ids", "rule", "field", "producer", "contract", "of_class", "since", "until", "where", "keys")


def open_quarantine(name: str, env_name: str, version: int | None = None) -> "Quarantine":
    from headrace.ops.quarantine import Quarantine

    return Quarantine(open_running(env_name, name), open_catalog(env_name), name, version)


@dataclass(frozen=True)
class Request:
    name: str
    env_name: str
    as_json: bool
    everything: bool
    reveal: bool
    reason: str
    version: int | None
    criteria: dict[str, Any]

    def chooser(self, command: str, *, or_all: bool = False) -> "Chooser":
        from headrace.client.display import reveal
        from headrace.ops.quarantine.selection import Chooser, Selection

        selection = Selection(**self.criteria)
        if selection == Selection() and not (self.everything or or_all):
            raise click.UsageError("say which records: --all, or --rule, --producer, --since, --where, --key")
        opened, display = open_quarantine(self.name, self.env_name, self.version), None
        if self.reveal:
            what = f"quarantine {command}"
            display = reveal(opened.cluster, opened.stream, what, self.reason, selection=selection.recorded())
        return Chooser(opened, selection, display)


def _moment(ctx: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    from headrace.durations import milliseconds, parse_duration

    if text is None:
        return None
    try:
        return now_ms() - milliseconds(parse_duration(text)) if text[-1:] in "smhdw" else parse_time(text)
    except ValueError:
        raise click.BadParameter("write a time like 2026-03-01T12:00Z, or how long ago, like 2h") from None


_OPTIONS = (
    click.argument("name", metavar="STREAM"),
    click.option("--all", "everything", is_flag=True, help="Every record."),
    click.option("--id", "ids", multiple=True, help="The record with this replay key; may be repeated."),
    click.option("--rule", help="Those that broke this rule."),
    click.option("--field", help="Those that broke a rule on this field."),
    click.option("--producer", help="Those of this producer."),
    click.option("--contract", metavar="VERSION", help="Those refused under this version of the contract."),
    click.option("--class", "of_class", type=click.Choice(CLASSES), help="Those of this class."),
    click.option("--since", metavar="TIME", callback=_moment, help="Those that first arrived then or later."),
    click.option("--until", metavar="TIME", callback=_moment, help="Those that first arrived before then."),
    click.option("--where", metavar="SQL", help="Those that meet this condition."),
    click.option(
        "--key", "keys", multiple=True, help="Those with this Kafka, home or primary key; may be repeated."
    ),
    click.option("--reveal", is_flag=True, help="Show and search personal data. This is recorded."),
    click.option("--reason", default="", help="Why; it goes into the audit."),
    version_option,
    standard_options,
)


def selecting(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the stream and the options that choose records, which arrive together as a Request."""

    @wraps(command)
    def with_request(**given: Any) -> None:
        criteria = {name: given.pop(name) for name in _CRITERIA}
        rest = (
            given.pop(name)
            for name in ("name", "env_name", "as_json", "everything", "reveal", "reason", "version")
        )
        command(Request(*rest, criteria=criteria), **given)  # type: ignore[misc]

    decorated: Callable[..., None] = with_request
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
