"""Fields that came, went, were renamed or were deprecated.

Changes that leave the bytes as they were: what a field means, and what identifies a record.

Personal data that would lose its protection.
"""

from collections.abc import Iterator, Mapping
from datetime import date

from headrace.contracts.diff.model import (
    BOTH,
    CONSUMERS,
    ChangeRating,
    ComparedVersion,
    ContractChange,
    parent_of,
)
from headrace.contracts.odcs.custom_properties import (
    SEMANTICS,
    DeclaredConsumer,
    custom_property,
    removal_date,
)
from headrace.contracts.odcs.node import YamlNode
from headrace.contracts.odcs.personal import is_personal_class, outermost
from headrace.schemas.model.types import within


def only_in(one: ComparedVersion, other: ComparedVersion) -> list[str]:
    """The outermost fields that `other` lacks."""
    own = [path for path in one.fields if path not in other.fields]
    return [path for path in own if not any(outer != path and within(path, outer) for outer in own)]


def renames(old: ComparedVersion, new: ComparedVersion) -> dict[str, str]:
    """By an alias or the contract's own name; else where just one field took the place of its like."""
    gone, added, found = only_in(old, new), only_in(new, old), {}
    for path in gone:
        siblings = [one for one in added if parent_of(one) == parent_of(path)]
        named = [one for one in siblings if _names(old, path) & _names(new, one)]
        alike = [one for one in siblings if str(new.types[one]) == str(old.types[path])]
        if named or (len(gone) == len(siblings) == len(alike) == 1 and not _last_day(old, path)):
            found[path] = (named or alike)[0]
    return found


def presence_changes(old: ComparedVersion, new: ComparedVersion, today: date) -> Iterator[ContractChange]:
    """A consumer counts as the base declares it too, or a change could excuse itself."""
    renamed, consumers = renames(old, new), (*old.contract.consumers, *new.contract.consumers)
    for before, after in renamed.items():
        message, fix = f"{before} is renamed to {after}", f"add {after} beside it, and deprecate {before}"
        yield ContractChange(ChangeRating.BREAKING, "rename", new.place(after), message, fix, BOTH, before)
    for path in only_in(old, new):
        if path not in renamed:
            yield _removed(old, new, path, today)
    for path in only_in(new, old):
        if path not in renamed.values():
            yield _added(new, path, consumers)
    for path in sorted(new.properties.keys() & new.fields.keys()):
        yield from _deprecation(old, new, path, today)


def _added(new: ComparedVersion, path: str, consumers: tuple[DeclaredConsumer, ...]) -> ContractChange:
    if strict := tuple(sorted({one.name for one in consumers if not one.tolerates_unknown})):
        message = f"{path} is new, and not every consumer tolerates unknown fields"
        fix = "first have each declare toleratesUnknown: true, in a change of its own"
        return ContractChange(
            ChangeRating.BREAKING, "added", new.place(path), message, fix, CONSUMERS, path, strict
        )
    return ContractChange(ChangeRating.SAFE, "added", new.place(path), f"{path} is new", field=path)


def _removed(old: ComparedVersion, new: ComparedVersion, path: str, today: date) -> ContractChange:
    place, last = new.place(parent_of(path)), _last_day(old, path)
    if last is None:
        why, fix = "with no deprecation window", "keep it, with deprecated: true and a removeAfter date"
    elif today <= last:
        why, fix = f"though it is promised until {last}", "keep it until then"
    elif any(one.sees(path) for one in old.contract.consumers):
        why, fix = "though a consumer reads it", "first take it out of their reads, in a change of its own"
    else:
        return ContractChange(
            ChangeRating.RISKY, "removed", place, f"{path} is removed after its deprecation", field=path
        )
    return ContractChange(
        ChangeRating.BREAKING, "removed", place, f"{path} is removed, {why}", fix, CONSUMERS, path
    )


def _deprecation(
    old: ComparedVersion, new: ComparedVersion, path: str, today: date
) -> Iterator[ContractChange]:
    before, after, place = _last_day(old, path), _last_day(new, path), new.place(path)
    if after and after < (before or today):
        message = f"the deprecation window of {path} " + ("is cut short" if before else "has already ended")
        fix = f"give removeAfter as {before or today} or later"
        yield ContractChange(ChangeRating.REFUSED, "deprecation", place, message, fix, CONSUMERS, path)
    elif before != after:
        message = f"{path} may go after {after}" if after else f"{path} is no longer to be removed"
        yield ContractChange(ChangeRating.SAFE, "deprecation", place, message, field=path)


def _last_day(version: ComparedVersion, path: str) -> date | None:
    return removal_date(version.properties[path].part) if path and path in version.properties else None


def _names(version: ComparedVersion, path: str) -> set[str]:
    field, prop = version.fields[path], version.properties.get(path)
    return {field.name, *field.aliases, *(prop.part[key].text for key in ("name", "id") if prop)} - {""}


_UTC = ("UTC", "Etc/UTC", "GMT", "Etc/GMT", "Zulu", "Universal")
_NEW_FIELD = "put the new meaning in a new field"


def meaning_changes(old: ComparedVersion, new: ComparedVersion) -> Iterator[ContractChange]:
    for path in sorted(old.types.keys() & new.types.keys()):
        yield from _semantics(old, new, path)
        before, after = _zone(old, path), _zone(new, path)
        if before != after:
            message = f"the time zone of {path} goes from {before} to {after}"
            yield ContractChange(
                ChangeRating.BREAKING, "meaning", new.place(path), message, _NEW_FIELD, BOTH, path
            )


def key_changes(old: ComparedVersion, new: ComparedVersion) -> Iterator[ContractChange]:
    # The first `home` of a stream may answer the gate's question. Only `apply` can tell.
    answers = new.stream.pipeline.home and not (old.stream.pipeline.home or old.stream.home)
    for kind, title, before, after in (
        ("identity", "primary key", old.contract.primary_key, new.contract.primary_key),
        ("partitioning", "home key", old.stream.home, () if answers else new.stream.home),
    ):
        if before != after:
            message = f"the {title} goes from {', '.join(before) or 'none'} to {', '.join(after) or 'none'}"
            place = new.place(next((path for path in after if path not in before), ""))
            yield ContractChange(
                ChangeRating.BREAKING, kind, place, message, "keep it, or start another stream", BOTH
            )
    if old.contract.id != new.contract.id:
        message, place = f"the contract's id was {old.contract.id}", new.contract.source["id"].place
        yield ContractChange(
            ChangeRating.BREAKING, "rename", place, message, "keep the id, which labels records", CONSUMERS
        )


def _semantics(old: ComparedVersion, new: ComparedVersion, path: str) -> Iterator[ContractChange]:
    before, after, title = _stated(old, path), _stated(new, path), path or "the record"
    for key, was in before.items():
        now = after.get(key)
        if now is None or _plain(now.value) != _plain(was.value):
            stated = now.text if now else "unstated"
            message = f"the meaning of {title} changes: {key} goes from {was.text} to {stated}"
            place = now.place if now else new.place(path)
            yield ContractChange(ChangeRating.BREAKING, "meaning", place, message, _NEW_FIELD, BOTH, path)
    for key in sorted(after.keys() - before.keys()):
        yield ContractChange(
            ChangeRating.SAFE, "meaning", after[key].place, f"{title} now states its {key}", field=path
        )


def _stated(version: ComparedVersion, path: str) -> dict[str, YamlNode]:
    holders = [version.properties[path].part] if path in version.properties else []
    stated: dict[str, YamlNode] = {}
    for holder in holders if path else [version.contract.source, *holders]:
        whole = custom_property(holder, SEMANTICS)
        if isinstance(whole.value, dict):
            stated |= {str(key).casefold(): whole[key] for key in whole.value}
        elif whole:
            stated[SEMANTICS] = whole
    return stated


def _plain(value: object) -> object:
    """Order counts, as in [lat, lon], and so does case in a unit's symbol: MiB/s is not Mib/s."""
    if isinstance(value, dict):
        return {str(key).casefold(): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_plain(inner) for inner in value]
    text = " ".join(str(value).split())
    return " ".join(word.casefold() if _is_word(word, text) else word for word in text.split())


def _is_word(word: str, text: str) -> bool:
    if not word.replace("_", "").replace("-", "").strip(".,").isalpha():
        return False
    one_case = word.islower() or word.isupper()
    return (one_case and len(word) >= 3) or (word.istitle() and len(word) >= 3 and len(text) > 4)


def _zone(version: ComparedVersion, path: str) -> str:
    zone = version.contract.timezones.get(path, "UTC")
    return "UTC" if zone in _UTC else zone


_PEOPLE = ("data subjects",)
_CLASSES = ("public", "internal", "confidential", "restricted")


def privacy_changes(
    old: ComparedVersion, new: ComparedVersion, renamed: Mapping[str, str]
) -> Iterator[ContractChange]:
    before, after = old.contract.personal, new.contract.personal
    shed = [renamed.get(path, path) for path in before]
    for path in outermost([path for path in shed if path in new.types and path not in after]):
        message, fix = f"{path} is no longer personal, so its values would be shown", "keep its tag"
        yield ContractChange(ChangeRating.REFUSED, "privacy", new.place(path), message, fix, _PEOPLE, path)
    for path in outermost([path for path in after - before if path in old.types]):
        weight = ChangeRating.RISKY if new.stream.pipeline.masked else ChangeRating.SAFE
        yield ContractChange(weight, "privacy", new.place(path), f"{path} is personal now", field=path)
    for path in sorted(old.properties.keys() & new.types.keys()):
        was, now = _class(old, path), _class(new, path)
        if was and now is not None and now < was and (path in after) == (path in before):
            message = f"{path} is no longer classified {_CLASSES[was]}"
            yield ContractChange(
                ChangeRating.BREAKING,
                "privacy",
                new.place(path),
                message,
                "keep its classification",
                _PEOPLE,
                path,
            )


def _class(version: ComparedVersion, path: str) -> int | None:
    """None for a personal classification of the user's own, whose rank is not known."""
    written = version.properties[path].part["classification"].text if path in version.properties else ""
    if written.lower() in _CLASSES:
        return _CLASSES.index(written.lower())
    return None if is_personal_class(written) else 0
