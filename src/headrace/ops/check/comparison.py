"""Each stream, join and connector against the base's."""

from collections.abc import Callable, Iterator
from datetime import date
from functools import partial
from typing import Literal, NamedTuple

from headrace.contracts.diff.model import CONSUMERS, ChangeRating, ContractChange
from headrace.contracts.diff.pipelines import changed_keys, join_changes
from headrace.contracts.diff.streams import kept_schema_changes, stream_changes, stream_removal
from headrace.contracts.join import JoinPipeline
from headrace.core.errors import ConfigError, Finding
from headrace.ops.check.report import ResourceChange
from headrace.ops.check.workspace import CheckedWorkspace

Kind = Literal["stream", "join", "connector"]
Outcome = tuple[ResourceChange, list[ContractChange]]

#: These set when and how patiently a connector asks, and not what it asks or whom.
_PACING = ("interval", "retry", "limits", "budget")


class _ComparedResource(NamedTuple):
    """One thing, and its file on each side that has it."""

    kind: Kind
    name: str
    old: str | None
    new: str | None

    def change(
        self, weight: ChangeRating, kind: str, what: str, fix: str = "", breaks: tuple[str, ...] = ()
    ) -> ContractChange:
        place = Finding(self.new or self.old or "", 1, "")
        return ContractChange(weight, kind, place, f"the {self.kind} {self.name} {what}", fix, breaks)


def compare(base: CheckedWorkspace, files: CheckedWorkspace, today: date) -> Iterator[Outcome]:
    judges: dict[
        Kind, Callable[[CheckedWorkspace, CheckedWorkspace, _ComparedResource], list[ContractChange]]
    ] = {
        "stream": partial(_stream, today=today),
        "join": _join,
        "connector": _connector,
    }
    for kind, judge in judges.items():
        old, new = _listed(base, kind), _listed(files, kind)
        for name in sorted(old.keys() | new.keys()):
            sides = _ComparedResource(kind, name, old.get(name), new.get(name))
            if _contents(base, kind, name, sides.old) != _contents(files, kind, name, sides.new):
                try:
                    changes = judge(base, files, sides)
                except ConfigError:
                    why = "cannot be compared with the base, as it is faulty there or here"
                    fix = "mend any fault here; if the fault was the base's, review the change by hand"
                    changes = [sides.change(ChangeRating.RISKY, "base", why, fix)]
                if changes:
                    yield _changed(sides, changes), changes


def _listed(files: CheckedWorkspace, kind: Kind) -> dict[str, str]:
    if kind == "connector":
        return files.connectors
    return {
        name: files.pipelines[name] for name in (files.names() if kind == "stream" else files.join_names())
    }


def _contents(files: CheckedWorkspace, kind: Kind, name: str, file: str | None) -> dict[str, bytes] | None:
    if file is None:
        return None
    return files.stream_contents(name) if kind == "stream" else files.contents(file, *files.scripts(file))


def _changed(sides: _ComparedResource, changes: list[ContractChange]) -> ResourceChange:
    """The weightiest reasons come first."""
    reasons = tuple(dict.fromkeys(one.message for one in sorted(changes, key=lambda one: -one.weight)))
    risky = any(one.weight for one in changes)
    how: Literal["added", "changed", "removed"] = (
        "changed" if sides.old and sides.new else "added" if sides.new else "removed"
    )
    return ResourceChange(sides.kind, sides.name, how, "high" if risky else "low", reasons)


def _stream(
    base: CheckedWorkspace, files: CheckedWorkspace, sides: _ComparedResource, today: date
) -> list[ContractChange]:
    if not sides.new:
        return [stream_removal(base.edition(sides.name))]
    new = files.edition(sides.name)
    if sides.old:
        return list(stream_changes(base.edition(sides.name), new, today))
    if faults := list(kept_schema_changes(new)):
        return faults
    if new.pipeline.topics.validated or new.pipeline.topics.quarantine:
        why = "is new, and writes to a topic that it names"
        return [
            sides.change(
                ChangeRating.RISKY, "added", why, "make sure that its readers expect that", CONSUMERS
            )
        ]
    if new.pipeline.topics.raw:
        why, fix = "is new, and copies a topic that it names", "make sure that its personal fields are tagged"
        return [sides.change(ChangeRating.RISKY, "added", why, fix)]
    return [sides.change(ChangeRating.SAFE, "added", "is new")]


def _join(base: CheckedWorkspace, files: CheckedWorkspace, sides: _ComparedResource) -> list[ContractChange]:
    if not sides.new:
        return [
            sides.change(
                ChangeRating.RISKY, "removed", "is removed", "make sure that nobody reads it", CONSUMERS
            )
        ]
    new = files.join(sides.name)
    if not sides.old:
        return [sides.change(ChangeRating.SAFE, "added", "is new")]
    old = base.document(sides.old).parse(JoinPipeline)
    return list(join_changes(old, new.pipeline, files.document(sides.new)))


def _connector(
    base: CheckedWorkspace, files: CheckedWorkspace, sides: _ComparedResource
) -> list[ContractChange]:
    """Names keys and never their values, in which someone may have left a secret."""
    from headrace.connectors.config.connector import parse_connector

    fix = "see what it fetches, and where its secrets go"
    if not sides.new:
        return [
            sides.change(
                ChangeRating.RISKY,
                "removed",
                "is removed",
                "make sure that nobody needs its items",
                CONSUMERS,
            )
        ]
    new = parse_connector(document := files.document(sides.new))
    if not sides.old:
        return [sides.change(ChangeRating.RISKY, "added", "is new", fix)]
    changes = []
    for key, *_ in changed_keys(parse_connector(base.document(sides.old)), new):
        weight = ChangeRating.SAFE if key.split(".")[0] in _PACING else ChangeRating.RISKY
        changes.append(
            ContractChange(weight, "connector", document.finding(key.split("."), ""), f"{key} changes", fix)
        )
    if _code(base, sides.old) != _code(files, sides.new):
        changes.append(sides.change(ChangeRating.RISKY, "connector", "runs other code", fix))
    return changes


def _code(files: CheckedWorkspace, connector: str) -> list[list[bytes]]:
    return [text.splitlines() for text in files.contents(*files.scripts(connector)).values()]
