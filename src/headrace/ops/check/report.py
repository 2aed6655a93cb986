"""What a check found. `Report.as_json` is the form that commands print and that may be stored."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from headrace.contracts.evolution.changes import Change, Weight
from headrace.errors import Finding

VERSION = 1

Severity = Literal["error", "warning", "note"]
Risk = Literal["low", "high"]

_SEVERITIES: dict[Weight, Severity] = {Weight.SAFE: "note", Weight.RISKY: "warning"}


@dataclass(frozen=True, order=True)
class Remark:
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
    def of_change(cls, change: Change) -> Self:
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
class Changed:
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
class Impact:
    """How many sampled records the candidate would quarantine that pass now, and the reverse."""

    sampled: int
    more: int
    fewer: int
    rules: tuple[RuleImpact, ...]


@dataclass(frozen=True)
class Report:
    base: str | None
    files: tuple[str, ...]
    findings: tuple[Remark, ...]
    changes: tuple[Changed, ...] = ()
    #: How many fixture records were judged.
    fixtures: int = 0
    #: By stream.
    impact: dict[str, Impact] = field(default_factory=dict)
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
