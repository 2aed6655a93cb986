"""A place in a contract file, which knows its line and collects what is wrong there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from headrace.contracts.patterns import Unenforceable
from headrace.contracts.sql.terms import parse_number
from headrace.documents import Document
from headrace.errors import Finding

Steps = tuple[str | int, ...]


@dataclass(frozen=True)
class Report:
    document: Document
    faults: list[tuple[Steps, Finding]] = field(default_factory=list)
    unenforced: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class Part:
    """`value` is None where the file has nothing."""

    report: Report
    value: Any
    location: Steps = ()

    def __getitem__(self, key: str) -> Part:
        value = self.value.get(key) if isinstance(self.value, dict) else None
        return Part(self.report, value, (*self.location, key))

    def __bool__(self) -> bool:
        return self.value is not None

    def each(self) -> list[Part]:
        items = self.value if isinstance(self.value, list) else []
        return [Part(self.report, item, (*self.location, index)) for index, item in enumerate(items)]

    def entries(self) -> list[Part]:
        """The items of a list, less those that are empty or were found faulty."""
        return [item for item in self.each() if item]

    def holding(self, value: Any) -> Part:
        return replace(self, value=value)

    @property
    def key(self) -> str:
        return next((step for step in reversed(self.location) if isinstance(step, str)), "the contract")

    @property
    def place(self) -> Finding:
        return self.report.document.finding(self.location, "")

    @property
    def line(self) -> int:
        return self.place.line

    @property
    def text(self) -> str:
        """As it was typed: `1.10` and `007` keep their zeros."""
        if self.value is None or isinstance(self.value, str):
            return self.value or ""
        return self.report.document.written(self.location) or str(self.value)

    @property
    def number(self) -> Fraction:
        """With every digit that was typed."""
        return Fraction(self.value) if type(self.value) is int else parse_number(self.text.replace("_", ""))

    @property
    def is_faulty(self) -> bool:
        """Whether something in it was already reported, so that what follows from that need not be."""
        return any(where[: len(self.location)] == self.location for where, _ in self.report.faults)

    def fault(self, message: str) -> None:
        self.report.faults.append((self.location, self.report.document.finding(self.location, message)))

    def unenforced(self, message: str) -> None:
        self.report.unenforced.append(self.report.document.finding(self.location, f"not enforced: {message}"))

    @contextmanager
    def reporting(self, opening: str = "") -> Iterator[None]:
        """Turns a ValueError into a finding here."""
        try:
            yield
        except Unenforceable as reason:
            self.unenforced(f"{opening}{reason}")
        except ValueError as reason:
            self.fault(f"{opening}{reason}")
