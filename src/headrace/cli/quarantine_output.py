"""What the quarantine's commands print."""

import time
from collections.abc import Mapping
from typing import Any

import click

from headrace.cli.options import print_json
from headrace.cli.quarantine_selection import Request
from headrace.cli.tables import print_table, printable, printable_json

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
_TITLES = ("count", "contract", "rule", "field", "producer", "age", "owner", "repair by", "example")


class Meter:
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
        print_table(_TITLES, map(_row, listing["groups"]))
    click.echo(f"{listing['open']:,} open")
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
    _print_notes(result)


def print_done(result: Mapping[str, Any], request: Request) -> None:
    if request.as_json:
        return print_json(result)
    click.echo(", ".join(f"{result[name]:,} {name.replace('_', ' ')}" for name in _COUNTS if name in result))
    _print_notes(result)
    if waiting := result.get("waiting"):
        click.echo(printable(f"The commands are queued: {waiting}"))


def _print_notes(result: Mapping[str, Any]) -> None:
    for reason, count in result.get("skipped", {}).items():
        click.echo(printable(f"{count:,} left as they are: {reason}"))
    if old := result.get("older_than_window"):
        click.echo(f"{old:,} arrived before the dedupe window; a copy accepted before it is not remembered")


def _row(group: Mapping[str, Any]) -> list[object]:
    seconds = group["age_seconds"]
    age = next((f"{seconds // size}{unit}" for unit, size in _AGES.items() if seconds >= size), f"{seconds}s")
    due = (group["repair_by"] or "")[:16] + (" overdue" if group["overdue"] else "")
    named = [group[column] for column in _TITLES[:5]]
    return [*named, age, group["owner"] or "", due, group["example"] or ""]
