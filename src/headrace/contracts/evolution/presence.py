"""Fields that came, went, were renamed or were deprecated."""

from collections.abc import Iterator
from datetime import date

from headrace.contracts.consumers import Consumer, removal_date
from headrace.contracts.evolution.changes import BOTH, CONSUMERS, Change, Weight
from headrace.contracts.evolution.version import Version, parent_of
from headrace.schemas.types import within


def only_in(one: Version, other: Version) -> list[str]:
    """The outermost fields that `other` lacks."""
    own = [path for path in one.fields if path not in other.fields]
    return [path for path in own if not any(outer != path and within(path, outer) for outer in own)]


def renames(old: Version, new: Version) -> dict[str, str]:
    """By an alias or the contract's own name; else where just one field took the place of its like."""
    gone, added, found = only_in(old, new), only_in(new, old), {}
    for path in gone:
        siblings = [one for one in added if parent_of(one) == parent_of(path)]
        named = [one for one in siblings if _names(old, path) & _names(new, one)]
        alike = [one for one in siblings if str(new.types[one]) == str(old.types[path])]
        if named or (len(gone) == len(siblings) == len(alike) == 1 and not _last_day(old, path)):
            found[path] = (named or alike)[0]
    return found


def presence_changes(old: Version, new: Version, today: date) -> Iterator[Change]:
    """A consumer counts as the base declares it too, or a change could excuse itself."""
    renamed, consumers = renames(old, new), (*old.contract.consumers, *new.contract.consumers)
    for before, after in renamed.items():
        message, fix = f"{before} is renamed to {after}", f"add {after} beside it, and deprecate {before}"
        yield Change(Weight.BREAKING, "rename", new.place(after), message, fix, BOTH, before)
    for path in only_in(old, new):
        if path not in renamed:
            yield _removed(old, new, path, today)
    for path in only_in(new, old):
        if path not in renamed.values():
            yield _added(new, path, consumers)
    for path in sorted(new.properties.keys() & old.fields.keys()):
        yield from _deprecation(old, new, path, today)


def _added(new: Version, path: str, consumers: tuple[Consumer, ...]) -> Change:
    if strict := tuple(sorted({one.name for one in consumers if not one.tolerates_unknown})):
        message = f"{path} is new, and not every consumer tolerates unknown fields"
        fix = "first have each declare toleratesUnknown: true, in a change of its own"
        return Change(Weight.BREAKING, "added", new.place(path), message, fix, CONSUMERS, path, strict)
    return Change(Weight.SAFE, "added", new.place(path), f"{path} is new", field=path)


def _removed(old: Version, new: Version, path: str, today: date) -> Change:
    place, last = new.place(parent_of(path)), _last_day(old, path)
    if last is None:
        why, fix = "with no deprecation window", "keep it, with deprecated: true and a removeAfter date"
    elif today <= last:
        why, fix = f"though it is promised until {last}", "keep it until then"
    elif any(one.sees(path) for one in old.contract.consumers):
        why, fix = "though a consumer reads it", "first take it out of their reads, in a change of its own"
    else:
        return Change(Weight.RISKY, "removed", place, f"{path} is removed after its deprecation", field=path)
    return Change(Weight.BREAKING, "removed", place, f"{path} is removed, {why}", fix, CONSUMERS, path)


def _deprecation(old: Version, new: Version, path: str, today: date) -> Iterator[Change]:
    before, after, place = _last_day(old, path), _last_day(new, path), new.place(path)
    if after and after < (before or today):
        message = f"the deprecation window of {path} " + ("is cut short" if before else "has already ended")
        fix = f"give removeAfter as {before or today} or later"
        yield Change(Weight.REFUSED, "deprecation", place, message, fix, CONSUMERS, path)
    elif before != after:
        message = f"{path} may go after {after}" if after else f"{path} is no longer to be removed"
        yield Change(Weight.SAFE, "deprecation", place, message, field=path)


def _last_day(version: Version, path: str) -> date | None:
    return removal_date(version.properties[path].part) if path and path in version.properties else None


def _names(version: Version, path: str) -> set[str]:
    field, prop = version.fields[path], version.properties.get(path)
    return {field.name, *field.aliases, *(prop.part[key].text for key in ("name", "id") if prop)} - {""}
