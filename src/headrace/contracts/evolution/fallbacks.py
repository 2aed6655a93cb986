"""What a record is taken to say where it does not say it as the schema does: aliases and enum defaults."""

from collections.abc import Iterator

from headrace.contracts.evolution.changes import BOTH, PRODUCERS, Change, Weight
from headrace.contracts.evolution.version import Version, parent_of
from headrace.schemas.types import Field, Type


def alias_changes(old: Version, new: Version) -> Iterator[Change]:
    before, after = _aliases(old), _aliases(new)
    for (_, alias), path in before.items() - after.items():
        if path in new.types:
            message = f"{path or 'the record'} is no longer found under its alias {alias}"
            place = new.schema_place(path)
            yield Change(Weight.BREAKING, "rename", place, message, "keep the alias", PRODUCERS, path)
    for (_, alias), path in after.items() - before.items():
        if path in old.types:
            message = f"{path or 'the record'} is now also found under {alias}"
            fix = f"make sure that no producer means something else by {alias}"
            yield Change(Weight.RISKY, "rename", new.schema_place(path), message, fix, PRODUCERS, path)


def fallback_changes(old: Version, new: Version) -> Iterator[Change]:
    before, after = _fallbacks(old), _fallbacks(new)
    for path in sorted(before.keys() & after.keys()):
        was, now, place = before[path], after[path], new.schema_place(path)
        message = f"an unknown symbol in {path} was {_fate(was)} and is now {_fate(now)}"
        if was is None and now is not None:
            yield Change(Weight.RISKY, "default", place, message, "tell its consumers", BOTH, path)
        elif was != now:
            fix = "keep the enum's default as it was"
            yield Change(Weight.BREAKING, "default", place, message, fix, BOTH if now else PRODUCERS, path)


def _aliases(version: Version) -> dict[tuple[str, str], str]:
    """The path that each leads to, by where it counts."""
    named: list[tuple[str, str, Field | Type]] = [
        *((parent_of(path), path, one) for path, one in version.fields.items()),
        *((f"type of {one.path}", one.path, one) for one in version.stream.schema.root.walk()),
    ]
    return {(scope, alias): path for scope, path, one in named for alias in one.aliases}


def _fallbacks(version: Version) -> dict[str, str | None]:
    return {node.path: node.fallback for node in version.stream.schema.root.walk() if node.kind == "enum"}


def _fate(fallback: str | None) -> str:
    return f"read as {fallback}" if fallback else "quarantined"
