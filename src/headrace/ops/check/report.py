"""What a check found. `Report.as_json` is the form that commands print and that may be stored.

A report for CI systems. Users' text stays text in each.
"""

import posixpath
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self
from xml.etree import ElementTree

from headrace.contracts.diff.model import ChangeRating, ContractChange
from headrace.core.errors import Finding

VERSION = 1

Severity = Literal["error", "warning", "note"]
Risk = Literal["low", "high"]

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
    def of_finding(cls, finding: Finding, kind: str = "lint", severity: Severity = "error") -> Self:
        """A finding's message ends in its fix, after a semicolon, unless that goes without saying."""
        message, _, fix = finding.message.rpartition("; ")
        if not message:
            obvious = "add it" if fix.endswith("is missing") else "correct or remove it"
            message, fix = fix, obvious if severity == "error" else "do not rely on it"
        return cls(finding.file, finding.line, severity, kind, message, fix)

    @classmethod
    def of_change(cls, change: ContractChange) -> Self:
        severity, place = _SEVERITIES.get(change.weight, "error"), change.place
        fix = change.fix or "make sure that it is meant" if change.weight else ""
        said = change.kind, change.message, fix, change.field, change.breaks, change.consumers
        return cls(place.file, place.line, severity, *said)

    def __str__(self) -> str:
        named = f" ({', '.join(self.consumers)})" if self.consumers else ""
        verb = "breaks" if self.severity == "error" else "affects"
        whom = f"; it {verb} {' and '.join(self.breaks)}{named}" if self.breaks else ""
        return f"{self.message}{whom}"


@dataclass(frozen=True)
class ResourceChange:
    """A stream, join or connector that differs from the base in more than spelling."""

    kind: Literal["stream", "join", "connector"]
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
    #: How many fixture records were judged.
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

    def count(self, severity: Severity) -> int:
        return sum(one.severity == severity for one in self.findings)

    def as_json(self) -> dict[str, Any]:
        return {"version": VERSION, "ok": self.ok, "risk": self.risk, **asdict(self)}


_DATA = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY = _DATA | str.maketrans({":": "%3A", ",": "%2C"})
_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}


def junit(report: CheckReport) -> str:
    """One test case for each error, and one that passes for each file that has none."""
    suite = ElementTree.Element("testsuite", name="headrace check", errors="0")
    for file in sorted({*report.files, *(one.file for one in report.findings)}):
        remarks, name = [one for one in report.findings if one.file == file], _shown(file)
        errors = [one for one in remarks if one.severity == "error"]
        for one in errors:
            title = _shown(f"line {one.line}: {one.message}")
            case = ElementTree.SubElement(
                suite, "testcase", classname=name, name=title, file=name, line=str(one.line)
            )
            ElementTree.SubElement(case, "failure", type=one.kind, message=_shown(str(one))).text = _line(one)
        if not errors:
            case = ElementTree.SubElement(suite, "testcase", classname=name, name="check", file=name)
        if others := [_line(one) for one in remarks if one.severity != "error"]:
            ElementTree.SubElement(case, "system-out").text = "\n".join(others)
    suite.attrib |= {"tests": str(len(suite)), "failures": str(report.count("error"))}
    suites = ElementTree.Element("testsuites")
    suites.append(suite)
    ElementTree.indent(suites)
    return str(ElementTree.tostring(suites, "us-ascii", xml_declaration=True), "ascii")


def annotations(report: CheckReport, folder: str) -> Iterator[str]:
    """GitHub's workflow commands. `folder` is the workspace's place in the repository."""
    for one in report.findings:
        file = _shown(posixpath.normpath(posixpath.join(folder, one.file))).translate(_PROPERTY)
        text = "\n".join(map(_shown, [str(one), f"Fix: {one.fix}"] if one.fix else [str(one)]))
        properties = f"file={file},line={one.line},title=headrace {one.kind}"
        yield f"::{_COMMANDS[one.severity]} {properties}::{text.translate(_DATA)}"


def _line(remark: CheckFinding) -> str:
    fix = f". Fix: {remark.fix}" if remark.fix else ""
    return _shown(f"{remark.file}:{remark.line}: {remark.severity}: {remark}{fix}")


def _shown(text: str) -> str:
    """XML has no way to write most control characters, and a log would act on them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
