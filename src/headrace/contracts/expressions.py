"""SQL over a stream's records, for quarantine selections, repairs and migrations."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Context, Decimal
from typing import Any

import polars as pl

from headrace.contracts.sql.compiler import match_name
from headrace.contracts.sql.exact import Ratio
from headrace.contracts.sql.terms import Term
from headrace.contracts.stream import Stream, is_plain
from headrace.core.errors import ConfigError
from headrace.schemas.model.keys import column_at
from headrace.schemas.model.types import overlaps

_EXACT = Context(prec=80)
_EPOCH = datetime(1970, 1, 1)
SCALAR_KINDS = ("text", "boolean", "null", "float", "number", "timestamp", "date", "time")


@contextmanager
def compiling(option: str) -> Iterator[None]:
    """Turn an error in SQL into a ConfigError that names the command's option."""
    try:
        yield
    except (ValueError, pl.exceptions.PolarsError) as error:
        raise ConfigError(f"{option} cannot be used: {str(error).splitlines()[0]}") from None


@dataclass
class FieldResolver:
    """Resolves names in SQL to the fields of a stream's schema that lie outside any array or map."""

    stream: Stream
    #: The personal paths, which the SQL may not read.
    hidden: Collection[str]
    #: The paths that `resolve` has returned, which are those that the SQL reads.
    read: set[str] = field(default_factory=set)

    def path(self, name: str) -> str:
        """The field that a name in SQL means. Raises ValueError."""
        return match_name(name, {path: path for path in self.stream.schema.paths if is_plain(path)})

    def resolve(self, names: Sequence[str]) -> Term:
        path = self.path(".".join(names))
        if overlaps(path, self.hidden):
            raise ValueError(f"{path} is personal; add --reveal and --reason to read it")
        self.read.add(path)
        zone = self.stream.contract.timezones.get(path, "UTC")
        return Term.read(column_at(path), self.stream.dtype(path), zone)


def evaluate(term: Term, frame: pl.DataFrame) -> list[Any]:
    """For each row, the value as a JSON record would give it, or a ValueError if it cannot be computed."""

    def column(expression: pl.Expr) -> list[Any]:
        return frame.with_columns(expression.alias("#"))["#"].to_list()

    if isinstance(term.value, Ratio):
        pairs = zip(column(term.value.top.column()), column(term.value.bottom.column()), strict=True)
        values = [None if top is None else _as_json(term, int(top), int(bottom)) for top, bottom in pairs]
    else:
        values = [_float(one) if isinstance(one, float) else one for one in column(term.value)]
    faults = [False] * len(values) if term.fault is None else column(term.fault)
    return [ValueError() if fault else value for value, fault in zip(values, faults, strict=True)]


def _float(number: float) -> Decimal | ValueError:
    exact = Decimal(repr(number))
    return exact if exact.is_finite() else ValueError()


def _as_json(term: Term, top: int, bottom: int) -> Any:
    if term.kind == "number":
        return top // bottom if top % bottom == 0 else _EXACT.divide(top, bottom)
    seconds, nanos = divmod(top * 10**9 // bottom, 10**9)
    try:
        moment = _EPOCH + timedelta(seconds=seconds)
    except OverflowError:
        return ValueError()
    if term.kind == "date":
        return moment.date().isoformat()
    text = (moment.time() if term.kind == "time" else moment).isoformat()
    text += f".{nanos:09}".rstrip("0").rstrip(".")
    return f"{text}Z" if term.is_instant else text
