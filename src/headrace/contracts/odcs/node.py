"""A place in a contract file, which knows its line and collects what is wrong there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from headrace.config.documents import Document, parse_document, suggestion
from headrace.config.units import milliseconds, parse_duration
from headrace.contracts.sql.patterns import Unenforceable
from headrace.contracts.sql.terms import parse_number
from headrace.core.errors import Finding, InvalidFiles

Steps = tuple[str | int, ...]


@dataclass(frozen=True)
class ContractFindings:
    document: Document
    faults: list[tuple[Steps, Finding]] = field(default_factory=list)
    unenforced: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class YamlNode:
    """`value` is None where the file has nothing."""

    report: ContractFindings
    value: Any
    location: Steps = ()

    def __getitem__(self, key: str) -> YamlNode:
        value = self.value.get(key) if isinstance(self.value, dict) else None
        return YamlNode(self.report, value, (*self.location, key))

    def __bool__(self) -> bool:
        return self.value is not None

    def each(self) -> list[YamlNode]:
        items = self.value if isinstance(self.value, list) else []
        return [YamlNode(self.report, item, (*self.location, index)) for index, item in enumerate(items)]

    def entries(self) -> list[YamlNode]:
        """The items of a list, less those that are empty or were found faulty."""
        return [item for item in self.each() if item]

    def holding(self, value: Any) -> YamlNode:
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


def known_keys(part: YamlNode, known: Sequence[str]) -> list[str]:
    """Those that the mapping has. Any other is reported."""
    keys = part.value if isinstance(part.value, dict) else {}
    for key in keys.keys() - set(known):
        part[key].fault(f"unknown key {key}{suggestion(str(key), known) or '; use ' + ', '.join(known)}")
    return [key for key in keys if key in known]


def length_ms(part: YamlNode) -> int | None:
    """None if it is absent, or was reported as faulty."""
    if part:
        with part.reporting(f"{part.key}: "):
            return milliseconds(parse_duration(part.text))
    return None


def unfolded(implementation: YamlNode) -> YamlNode:
    """The standard also allows a block of text, which then holds the same YAML."""
    if not isinstance(implementation.value, str):
        return implementation
    try:
        return implementation.holding(parse_document(implementation.value, "").data or "")
    except InvalidFiles:
        return implementation.holding("")
