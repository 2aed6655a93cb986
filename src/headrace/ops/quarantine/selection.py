"""Choosing records. What is masked cannot be searched."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import compress, product
from typing import Any

import polars as pl

from headrace.client import headers as h
from headrace.client.display import Display
from headrace.client.homes import key_of
from headrace.contracts.expressions import Names, compiling
from headrace.contracts.sql.compiler import compile_condition
from headrace.errors import ConfigError
from headrace.ops.quarantine.access import Quarantine
from headrace.ops.quarantine.held import Held
from headrace.ops.quarantine.originals import FailedRepairs
from headrace.pipelines.gate.cells import class_of
from headrace.pipelines.ledger import label_of
from headrace.scans import Partition


@dataclass(frozen=True)
class Selection:
    """A record must meet all that is given. With nothing given, every record does."""

    ids: Sequence[str] = ()
    rule: str | None = None
    field: str | None = None
    producer: str | None = None
    contract: str | None = None
    of_class: str | None = None
    since: int | None = None
    until: int | None = None
    where: str | None = None
    keys: Sequence[str] = ()

    def recorded(self) -> dict[str, Any]:
        """For the audit. A condition or a key may spell out a record's values, so neither is kept."""
        told = asdict(self) | {"where": self.where is not None, "keys": len(self.keys), "ids": len(self.ids)}
        return {name: value for name, value in told.items() if value}

    def admits(self, held: Held) -> bool:
        """By the evidence alone."""
        return (
            (not self.ids or held.id in self.ids)
            and (self.producer is None or self.producer == label_of(held.named.get(h.PRODUCER)))
            and (self.contract is None or f"@{held.text(h.CONTRACT)}".endswith(f"@{self.contract}"))
            and (self.of_class is None or self.of_class == class_of(held.cell))
            and (self.since is None or self.since <= held.arrived)
            and (self.until is None or held.arrived < self.until)
            and ((self.rule is None and self.field is None) or self._is_broken(held))
        )

    def _is_broken(self, held: Held) -> bool:
        return any(
            self.rule in (None, one.rule) and self.field in (None, one.field) for one in held.violations
        )


class Chooser:
    """Raises ConfigError for a selection that is faulty, or that would search what `display` hides."""

    def __init__(self, quarantine: Quarantine, selection: Selection, display: Display | None = None) -> None:
        self.quarantine, self.selection = quarantine, selection
        self.display = display or Display(quarantine.whole)
        #: The offsets that the last search covered.
        self.spans: Mapping[Partition, range] = {}
        self._condition = None if selection.where is None else self._compiled(selection.where)
        self._keys = {key.encode(errors="surrogateescape") for key in selection.keys}
        self._key_paths = self._searchable_keys() if self._keys else []

    def chosen(self, *, closed_too: bool = False) -> Iterator[list[Held]]:
        """The open records, each as it first came; with `closed_too`, every attempt as it was refused.

        What is quarantined after the search begins is not chosen.
        """
        for records in self._admitted(closed_too):
            if records and (self._keys or self._condition is not None):
                records = self._by_value(records)
            if records:
                yield records

    def recorded(self) -> dict[str, Any]:
        """For the audit."""
        offsets = {str(partition): [span.start, span.stop] for partition, span in self.spans.items()}
        return {"selection": self.selection.recorded(), "offsets": offsets}

    def _admitted(self, closed_too: bool) -> Iterator[list[Held]]:
        quarantine, register = self.quarantine, self.quarantine.register()
        self.spans = quarantine.spans(None if closed_too else register)
        with closing(FailedRepairs()) as repairs:
            for portion in quarantine.read(register, self.spans):
                records = portion if closed_too else [held for held in portion if held.cell]
                if self.selection != Selection():
                    records = list(filter(self.selection.admits, records))
                if not closed_too:
                    repairs.add([held for held in records if held.repaired])
                    records = [held for held in records if not held.repaired]
                yield records
            if repairs.count:
                yield from repairs.restored(quarantine.read(register, quarantine.spans()))

    def _compiled(self, sql: str) -> pl.Expr:
        names = Names(self.quarantine.stream, self.display.personal)
        with compiling("--where"):
            condition = compile_condition(sql, names.resolve).fill_null(False)
            self.quarantine.stream.schema.empty_frame.select(condition)
        return condition

    def _searchable_keys(self) -> list[tuple[str, ...]]:
        contract, hidden = self.quarantine.stream.contract, self.display.personal
        home = self.quarantine.manifest.keys.partitioned
        paths = [key for key in (home, contract.primary_key) if key and hidden.isdisjoint(key)]
        if hidden and (not paths or not hidden.isdisjoint(home + contract.primary_key)):
            raise ConfigError(
                "this stream's keys may hold personal data; add --reveal and --reason to search them"
            )
        return paths

    def _by_value(self, records: list[Held]) -> list[Held]:
        self.quarantine.make_whole(records)
        decoded = self.quarantine.decode(records)
        rows, found = decoded.rows.tolist(), set(range(len(records)))
        if self._condition is not None:
            found = set(compress(rows, decoded.frame.with_columns(self._condition.alias("#"))["#"]))
        if self._keys:
            keyed = {
                at for at, held in enumerate(records) if not self.display.personal and held.key in self._keys
            }
            for version, paths in product(self.quarantine.versions, self._key_paths):
                own = decoded if version is self.quarantine else version.decode(records)
                keyed.update(
                    compress(own.rows.tolist(), (key in self._keys for key in key_of(own.frame, paths)))
                )
            found &= keyed
        return [records[at] for at in sorted(found)]
