"""What a check found, and its formats: JSON, JUnit XML and GitHub annotations."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self
from xml.etree import ElementTree
from xml.etree.ElementTree import SubElement

from headrace.contracts.diff.model import ChangeRating, ContractChange
from headrace.core.errors import ConfigError, Finding, InvalidFiles
from headrace.governance.events import Risk

VERSION = 1

Severity = Literal["error", "warning", "note"]
ResourceKind = Literal["stream", "join", "connector"]

_SEVERITIES: dict[ChangeRating, Severity] = {ChangeRating.SAFE: "note", ChangeRating.RISKY: "warning"}


@dataclass(frozen=True, order=True)
class CheckFinding:
    file: str
    line: int
    severity: Severity
    kind: str
    message: str
    fix: str
    field: str = ""
    breaks: tuple[str, ...] = ()
    consumers: tuple[str, ...] = ()

    @classmethod
    def of_finding(cls, finding: Finding, kind: str, severity: Severity) -> Self:
        """A finding's message ends in its fix, after a semicolon, unless the fix is obvious."""
        message, _, fix = finding.message.rpartition("; ")
        if not message:
            obvious = "add it" if fix.endswith("is missing") else "correct or remove it"
            message, fix = fix, obvious if severity == "error" else "do not rely on it"
        return cls(finding.file, finding.line, severity, kind, message, fix)

    @classmethod
    def of_change(cls, change: ContractChange) -> Self:
        severity, place = _SEVERITIES.get(change.rating, "error"), change.place
        fix = change.fix or "make sure that it is meant" if change.rating else ""
        said = change.kind, change.message, fix, change.field, change.breaks, change.consumers
        return cls(place.file, place.line, severity, *said)

    def __str__(self) -> str:
        named = f" ({', '.join(self.consumers)})" if self.consumers else ""
        verb = "breaks" if self.severity == "error" else "affects"
        whom = f"; it {verb} {' and '.join(self.breaks)}{named}" if self.breaks else ""
        return f"{self.message}{whom}"

    @property
    def located(self) -> str:
        return f"{self.file}:{self.line}: {self.severity}: {self}"


class CheckFindings(list[CheckFinding]):
    """The findings of a check that is under way."""

    def add(self, *findings: Finding, kind: str = "lint", severity: Severity = "error") -> None:
        self.extend(CheckFinding.of_finding(one, kind, severity) for one in findings)

    def add_error(self, error: ConfigError, file: str) -> None:
        whole = Finding(file, 1, str(error).removeprefix(f"{file}: "))
        self.add(*(error.findings if isinstance(error, InvalidFiles) else [whole]))

    @contextmanager
    def catching(self, file: str) -> Iterator[None]:
        """Turns a ConfigError or OSError into findings, about `file` unless it names another."""
        try:
            yield
        except ConfigError as error:
            self.add_error(error, file)
        except OSError as error:
            self.add(Finding(file, 1, f"cannot be read: {error.strerror}; check its permissions"))


@dataclass(frozen=True)
class ResourceChange:
    """A stream, join or connector that differs from the base in more than spelling."""

    kind: ResourceKind
    name: str
    change: Literal["added", "changed", "removed"]
    risk: Risk
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class RuleImpact:
    rule: str
    field: str
    more: int
    fewer: int


@dataclass(frozen=True)
class SampleImpact:
    """How many sampled records the candidate would quarantine that pass now, and the reverse."""

    sampled: int
    more: int
    fewer: int
    rules: tuple[RuleImpact, ...]


@dataclass(frozen=True)
class CheckReport:
    base: str | None
    files: tuple[str, ...]
    findings: tuple[CheckFinding, ...]
    changes: tuple[ResourceChange, ...] = ()
    #: How many fixture records were validated.
    fixtures: int = 0
    #: By stream.
    impact: dict[str, SampleImpact] = field(default_factory=dict)
    personal: dict[str, list[str]] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not self.count("error")

    @property
    def risk(self) -> Risk | None:
        """The highest of any change; None if nothing changed."""
        risks = {one.risk for one in self.changes}
        return "high" if "high" in risks else "low" if risks else None

    @property
    def high_risks(self) -> set[str]:
        """The resources, such as `stream/orders`, whose change is a high risk."""
        return {f"{one.kind}/{one.name}" for one in self.changes if one.risk == "high"}

    def count(self, severity: Severity) -> int:
        return sum(one.severity == severity for one in self.findings)

    def as_json(self) -> dict[str, Any]:
        return {"version": VERSION, "ok": self.ok, "risk": self.risk, **asdict(self)}


def junit(report: CheckReport) -> str:
    """One test case for each error, and one that passes for each file that has none."""
    suite = ElementTree.Element("testsuite", name="headrace check", errors="0")
    for file in sorted({*report.files, *(one.file for one in report.findings)}):
        findings, name = [one for one in report.findings if one.file == file], _escaped(file)
        errors = [one for one in findings if one.severity == "error"]
        for one in errors:
            title = _escaped(f"line {one.line}: {one.message}")
            case = SubElement(suite, "testcase", classname=name, name=title, file=name, line=str(one.line))
            SubElement(case, "failure", type=one.kind, message=_escaped(str(one))).text = _line(one)
        if not errors:
            case = SubElement(suite, "testcase", classname=name, name="check", file=name)
        if others := [_line(one) for one in findings if one.severity != "error"]:
            SubElement(case, "system-out").text = "\n".join(others)
    suite.attrib |= {"tests": str(len(suite)), "failures": str(report.count("error"))}
    suites = ElementTree.Element("testsuites")
    suites.append(suite)
    ElementTree.indent(suites)
    return str(ElementTree.tostring(suites, "us-ascii", xml_declaration=True), "ascii")


_DATA = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY = _DATA | str.maketrans({":": "%3A", ",": "%2C"})
_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}


def annotations(report: CheckReport, folder: str) -> Iterator[str]:
    """GitHub's workflow commands. `folder` is the workspace's place in the repository."""
    for one in report.findings:
        file = _escaped(posixpath.normpath(posixpath.join(folder, one.file))).translate(_PROPERTY)
        text = "\n".join(map(_escaped, [str(one), f"Fix: {one.fix}"] if one.fix else [str(one)]))
        properties = f"file={file},line={one.line},title=headrace {one.kind}"
        yield f"::{_COMMANDS[one.severity]} {properties}::{text.translate(_DATA)}"


def _line(finding: CheckFinding) -> str:
    return _escaped(f"{finding.located}. Fix: {finding.fix}" if finding.fix else finding.located)


def _escaped(text: str) -> str:
    """XML has no way to write most control characters, and a log would act on them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
