"""What the quarantine's commands print."""

import time
from collections.abc import Iterator, Mapping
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
_TITLES = ("count", "contract", "rule", "field", "producer", "age", "owner", "repair by")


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


def print_done(result: Mapping[str, Any], request: Request) -> None:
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
