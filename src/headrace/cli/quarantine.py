"""Looking into the records that were refused, and dealing with them.

The options by which the quarantine's commands choose records.

What the quarantine's commands print.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from headrace.cli.options import open_catalog, open_running, standard_options, version_option
from headrace.cli.output import print_json, print_table, printable, printable_json
from headrace.core.clock import now_ms, parse_time

if TYPE_CHECKING:
    from headrace.ops.quarantine import Quarantine
    from headrace.ops.quarantine.selection import RecordSelector

CLASSES = ("producer-bug", "contract-defect", "expected-exception")
_CRITERIA = ("ids", "rule", "field", "producer", "contract", "of_class", "since", "until", "where", "keys")


def open_quarantine(name: str, env_name: str, version: int | None = None) -> "Quarantine":
    from headrace.ops.quarantine import Quarantine

    return Quarantine(open_running(env_name, name), open_catalog(env_name), name, version)


@dataclass(frozen=True)
class QuarantineRequest:
    name: str
    env_name: str
    as_json: bool
    everything: bool
    reveal: bool
    reason: str
    version: int | None
    criteria: dict[str, Any]

    def selector(self, command: str, *, or_all: bool = False) -> "RecordSelector":
        from headrace.ops.quarantine.selection import RecordSelector, Selection
        from headrace.ops.records.display import reveal

        selection = Selection(**self.criteria)
        if selection == Selection() and not (self.everything or or_all):
            raise click.UsageError("say which records: --all, or --rule, --producer, --since, --where, --key")
        opened, display = open_quarantine(self.name, self.env_name, self.version), None
        if self.reveal:
            what = f"quarantine {command}"
            display = reveal(opened.cluster, opened.stream, what, self.reason, selection=selection.recorded())
        return RecordSelector(opened, selection, display)


def _moment(ctx: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    from headrace.config.units import milliseconds, parse_duration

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
        command(QuarantineRequest(*rest, criteria=criteria), **given)  # type: ignore[misc]

    decorated: Callable[..., None] = with_request
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


_COUNTS = (
    "selected",
    "exported",
    "replayed",
    "recovered",
    "duplicates",
    "failed_again",
    "discarded",
    "erased",
)
_AGES = {"d": 86_400, "h": 3_600, "m": 60}
_TITLES = ("count", "contract", "rule", "field", "producer", "age", "owner", "repair by")


class ProgressPrinter:
    """Progress on standard error, a line a second at most."""

    def __init__(self) -> None:
        self._shown = time.monotonic()

    def __call__(self, doing: str, done: int, total: int | None) -> None:
        if time.monotonic() - self._shown > 1:
            self._shown = time.monotonic()
            click.echo(f"{doing} {done:,}" + (f" of {total:,}" if total else ""), err=True)


def print_quarantine(listing: Mapping[str, Any], as_json: bool = False) -> None:
    if as_json:
        return print_json(listing)
    if listing["groups"]:
        expiring = bool(listing["groups"][0]["expires"])
        print_table((*_TITLES, *["expires"] * expiring, "example"), map(_row, listing["groups"]))
    click.echo(f"{listing['open']:,} open")
    if first := min(filter(None, (group["expires"] for group in listing["groups"])), default=None):
        click.echo(f"The contract's retention deletes the oldest at {first}; replay or export it before then")
    if listing["missing"]:
        click.echo(f"{listing['missing']:,} more are not closed, and the topic no longer holds them")


def print_record(record: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json(record)
    for name, value in record.items():
        if name == "violations":
            for one in value:
                click.echo(printable(f"{'broke':<13}{one['rule']} {one['field']}: {one['message']}"))
        elif value is not None:
            click.echo(f"{name:<13}{printable(value) if isinstance(value, str) else printable_json(value)}")


def print_rehearsal(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json(result)
    click.echo(
        f"Of {result['selected']:,}, {result['would_pass']:,} would pass, {result['duplicates']:,} would be "
        f"duplicates and {result['would_fail']:,} would fail again. Rate limits were not tried."
    )
    if result["groups"]:
        columns = ("count", "rule", "field", "example")
        print_table(columns, ([group[column] for column in columns] for group in result["groups"]))
    if result["sample"]:
        click.echo(f"What the repair makes of {len(result['sample'])} of them:")
        rows = (
            (one["id"], *change)
            for one in result["sample"]
            for change in list(_changes("", one["before"], one["after"]))
            or [("(no change that is shown)", "", "")]
        )
        print_table(("id", "field", "before", "after"), rows)
    _print_notes(result)


def print_done(result: Mapping[str, Any], request: QuarantineRequest) -> None:
    if request.as_json:
        return print_json(result)
    click.echo(", ".join(f"{result[name]:,} {name.replace('_', ' ')}" for name in _COUNTS if name in result))
    _print_notes(result)
    if waiting := result.get("waiting"):
        click.echo(printable(f"The commands are queued: {waiting}"))


def _changes(path: str, before: Any, after: Any) -> Iterator[tuple[str, str, str]]:
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            yield from _changes(f"{path}.{name}".lstrip("."), before.get(name), after.get(name))
    elif before != after:
        yield path, printable_json(before), printable_json(after)


def _print_notes(result: Mapping[str, Any]) -> None:
    if again := result.get("repaired_before"):
        click.echo(f"{again:,} had a repair that failed; it is left out, and they start from the original")
    for reason, count in result.get("skipped", {}).items():
        click.echo(printable(f"{count:,} left as they are: {reason}"))
    if old := result.get("older_than_window"):
        click.echo(f"{old:,} arrived before the dedupe window; a copy accepted before it is not remembered")


def _row(group: Mapping[str, Any]) -> list[object]:
    seconds = group["age_seconds"]
    age = next((f"{seconds // size}{unit}" for unit, size in _AGES.items() if seconds >= size), f"{seconds}s")
    due = (group["repair_by"] or "")[:16] + (" overdue" if group["overdue"] else "")
    named = [group[column] for column in _TITLES[:5]]
    expires = [group["expires"][:16]] if group["expires"] else []
    return [*named, age, group["owner"] or "", due, *expires, group["example"] or ""]


@click.group()
def quarantine() -> None:
    """Look into the records that were refused, repair them and replay them."""


@quarantine.command("list")
@click.argument("name", metavar="STREAM")
@standard_options
def list_(name: str, env_name: str, as_json: bool) -> None:
    """Group open records by contract, rule, field and producer."""
    from headrace.ops.quarantine.listing import list_quarantine

    print_quarantine(list_quarantine(open_quarantine(name, env_name)), as_json)


@quarantine.command()
@selecting
def show(request: QuarantineRequest) -> None:
    """Print the oldest of the chosen records, decoded, with its evidence."""
    from headrace.ops.quarantine.export import show_record

    print_record(show_record(request.selector("show", or_all=True)), request.as_json)


@quarantine.command()
@selecting
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def export(request: QuarantineRequest, file: Path) -> None:
    """Write the chosen records to a new file, to edit and give to `replay --file`."""
    from headrace.ops.quarantine.export import export_records

    print_done({"exported": export_records(request.selector("export"), file)}, request)


@quarantine.command()
@selecting
@click.option("--set", "sets", multiple=True, metavar="FIELD=EXPRESSION", help="Repair a field with SQL.")
@click.option(
    "--file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An export, as you edited it.",
)
@click.option("--rate", type=click.FloatRange(0, min_open=True), help="At most this many records a second.")
@click.option("--dry-run", is_flag=True, help="Say what would pass, and change nothing.")
def replay(
    request: QuarantineRequest, sets: tuple[str, ...], file: Path | None, rate: float | None, dry_run: bool
) -> None:
    """Have the gate judge the chosen records again, in their original order."""
    from headrace.ops.quarantine.export import EditedFile
    from headrace.ops.quarantine.repair import Assignments
    from headrace.ops.quarantine.replay import dry_run_replay, replay_records

    if sets and file:
        raise click.UsageError("give --set or --file, not both")
    selector = request.selector("replay", or_all=file is not None)
    repair = EditedFile(file, selector) if file else Assignments(sets, selector) if sets else None
    if dry_run:
        return print_rehearsal(dry_run_replay(selector, repair), request.as_json)
    print_done(
        replay_records(selector, repair, rate=rate, reason=request.reason, progress=ProgressPrinter()),
        request,
    )


@quarantine.command()
@selecting
def discard(request: QuarantineRequest) -> None:
    """Close the chosen records without replaying them. Needs --reason."""
    from headrace.ops.quarantine.commands import discard_records

    print_done(discard_records(request.selector("discard"), request.reason, ProgressPrinter()), request)


@quarantine.command()
@selecting
@click.option("--as", "kind", required=True, type=click.Choice(CLASSES), help="What they are.")
def classify(request: QuarantineRequest, kind: str) -> None:
    """Class the chosen records. They stay open."""
    from headrace.ops.quarantine.commands import classify_records

    print_done(
        classify_records(request.selector("classify"), kind, request.reason, ProgressPrinter()), request
    )


@quarantine.command()
@selecting
def erase(request: QuarantineRequest) -> None:
    """Remove the chosen records, open or closed, from the quarantine topic for good. Needs --reason."""
    from headrace.ops.quarantine.erase import erase_records

    print_done(erase_records(request.selector("erase"), request.reason), request)
