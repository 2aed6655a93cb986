"""Terminal output. Text from a record or a file is never taken for markup or a control code."""

import json
from collections.abc import Iterable, Sequence

import click

_to_json = json.JSONEncoder(ensure_ascii=False).encode


def printable(text: object) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def printable_json(value: object) -> str:
    if (text := _to_json(value)).isprintable():
        return text
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)


def echo(*lines: str, err: bool = False) -> None:
    for line in lines:
        click.echo(printable(line), err=err)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers are aligned to the right."""
    values = list(rows)
    cells = [[f"{cell:,}" if isinstance(cell, int) else printable(cell) for cell in row] for row in values]
    numeric = [isinstance(cell, int) for cell in (values[0] if values else titles)]
    widths = [max(map(len, column)) for column in zip(titles, *cells, strict=True)]
    for number, row in enumerate([titles, *cells]):
        parts = zip(row, widths, numeric, strict=True)
        line = "  ".join(cell.rjust(width) if right else cell.ljust(width) for cell, width, right in parts)
        click.secho(line.rstrip(), bold=number == 0)
