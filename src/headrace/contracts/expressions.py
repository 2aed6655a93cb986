"""SQL that computes values from a stream's records: an operator's, or a migration's."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from decimal import Context, Decimal
from typing import Any

import polars as pl

from headrace.config.documents import suggestion
from headrace.contracts.sql.exact import Ratio
from headrace.contracts.sql.terms import Term
from headrace.contracts.stream import Stream
from headrace.core.errors import ConfigError
from headrace.schemas.model.keys import column_at
from headrace.schemas.model.types import overlaps

_EXACT = Context(prec=80)
_EPOCH = datetime(1970, 1, 1)
SCALAR_KINDS = ("text", "boolean", "null", "float", "number", "timestamp", "date", "time")


@contextmanager
def compiling(option: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, pl.exceptions.PolarsError) as error:
        raise ConfigError(f"{option} cannot be used: {str(error).splitlines()[0]}") from None


class FieldResolver:
    """Finds fields by their names in the schema, and notes which were read."""

    def __init__(self, stream: Stream, hidden: Collection[str]) -> None:
        self._stream, self._hidden = stream, hidden
        self.read: set[str] = set()

    def path(self, name: str) -> str:
        """Case does not matter, unless two fields differ only by it. Raises ValueError."""
        known = [path for path in self._stream.schema.paths if path and "[" not in path and "{" not in path]
        alike = [path for path in known if path.lower() == name.lower()]
        if name in known or len(alike) == 1:
            return name if name in known else alike[0]
        hint = suggestion(name, known) or "; if it is text, put it in single quotes"
        raise ValueError(f"there is no field {name}{hint}")

    def resolve(self, names: Sequence[str]) -> Term:
        path = self.path(".".join(names))
        if overlaps(path, self._hidden):
            raise ValueError(f"{path} is personal; add --reveal and --reason to read it")
        self.read.add(path)
        dtype = self._stream.schema.empty_frame.select(column_at(path)).dtypes[0]
        return Term.read(column_at(path), dtype, self._stream.contract.timezones.get(path, "UTC"))


def evaluate(term: Term, frame: pl.DataFrame) -> list[Any]:
    """For each row, the value as a JSON record would give it; or a ValueError, where there is none."""

    def column(expression: pl.Expr) -> list[Any]:
        return frame.with_columns(expression.alias("#"))["#"].to_list()

    if isinstance(term.value, Ratio):
        pairs = zip(column(term.value.top.column()), column(term.value.bottom.column()), strict=True)
        values = [None if top is None else _spelled(term, int(top), int(bottom)) for top, bottom in pairs]
    else:
        values = [_float(one) if isinstance(one, float) else one for one in column(term.value)]
    faults = [False] * len(values) if term.fault is None else column(term.fault)
    return [ValueError() if fault else value for value, fault in zip(values, faults, strict=True)]


def _float(number: float) -> Decimal | ValueError:
    exact = Decimal(repr(number))
    return exact if exact.is_finite() else ValueError()


def _spelled(term: Term, top: int, bottom: int) -> Any:
    if term.kind == "number":
        return top // bottom if top % bottom == 0 else _EXACT.divide(top, bottom)
    seconds, nanos = divmod(top * 10**9 // bottom, 10**9)
    try:
        moment = _EPOCH + timedelta(seconds=seconds)
    except OverflowError:
        return ValueError()
    if term.kind == "date":
        return moment.date().isoformat()
    text = (moment.time() if term.kind == "time" else moment).isoformat() + f".{nanos:09}".rstrip("0").rstrip(
        "."
    )
    return f"{text}Z" if term.is_instant else text
