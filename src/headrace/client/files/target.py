"""The fields that a file is read into, found by the names that people give them."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache

import polars as pl

from headrace.client.files.cells import Column
from headrace.client.files.options import FileOptions

FieldPath = tuple[str, ...]
MOST_NAMES = 20


@lru_cache(maxsize=1024)
def loose(name: str) -> str:
    """The same for `Total Amount`, `total_amount` and `totalAmount`."""
    return re.sub(r"[\s_.\-\ufeff\u200b]", "", name).casefold()


def listed(names: Iterable[str]) -> str:
    shown = [repr(name[:60]) for name in names]
    return ", ".join(shown[:MOST_NAMES]) + (" and more" if len(shown) > MOST_NAMES else "")


class Target:
    """The schema's fields, and what the user said about the file and should hear about it."""

    def __init__(
        self,
        columns: pl.Schema,
        required: Collection[str],
        options: FileOptions,
        notice: Callable[[str], None],
        aliases: Mapping[str, str] = {},
    ) -> None:
        self.names = columns.names()
        self.required = [name for name in self.names if name in required]
        self.options = options
        self.notice = notice
        self.dtypes = dict(_fields(columns.items()))
        self._by_loose_name: dict[str, list[FieldPath]] = {}
        for path in self.dtypes:
            self._by_loose_name.setdefault(loose("".join(path)), []).append(path)
        for alias, name in aliases.items():
            self._by_loose_name.setdefault(loose(alias), [(name,)])

    def candidates(self, name: str) -> list[FieldPath]:
        """The fields that a name may mean; only one, if it is that field's very name."""
        paths = self._by_loose_name.get(loose(name), [])
        return [path for path in paths if ".".join(path) == name.strip()] or paths

    def field(self, key: str) -> str | None:
        """The top-level field that a JSON key means."""
        paths = [path for path in self.candidates(key) if len(path) == 1]
        return paths[0][0] if len(paths) == 1 else None

    def column(self, name: str, path: FieldPath) -> Column:
        return Column(name, self.dtypes.get(path, pl.String()), self.options)

    def compare(self, present: Collection[str], unknown: Collection[str]) -> None:
        """Tells the user where the file's names and the schema's differ."""
        if unknown:
            self.notice(f"Not in the schema, and sent along for the contract to judge: {listed(unknown)}.")
        if absent := [name for name in self.names if name not in present]:
            self.notice(f"In the schema, but not in the file: {listed(absent)}.")


def _fields(
    fields: Iterable[tuple[str, pl.DataType]], parent: FieldPath = ()
) -> Iterator[tuple[FieldPath, pl.DataType]]:
    for name, dtype in fields:
        yield (*parent, name), dtype
        if isinstance(dtype, pl.Struct):
            yield from _fields(pl.Schema(dtype.to_schema()).items(), (*parent, name))
