"""Pairs the record types of two versions, and finds those that come and go."""

from collections.abc import Iterable
from dataclasses import replace

from headrace.contracts.diff.model import (
    BOTH,
    CONSUMERS,
    Changes,
    ComparedVersion,
    ContractChange,
    breaking,
    risky,
)

_OF_FILES = ("compatibility", "meaning")


def paired_types(old: ComparedVersion, new: ComparedVersion) -> list[tuple[ComparedVersion, ComparedVersion]]:
    """By the name of the schema object, or else of the record. Two lone types need no like names."""
    if not (old.stream.members or new.stream.members):
        return [(old.members[0], new.members[0])]
    by_name = {one.stream.type_name: one for one in new.members}
    names = {one.stream.type_name for one in old.members}
    by_record = {one.stream.schema.name: one for name, one in by_name.items() if name not in names}
    pairs = (
        (one, by_name.get(one.stream.type_name) or by_record.get(one.stream.schema.name))
        for one in old.members
    )
    return [(was, now) for was, now in pairs if now]


def listing_changes(old: ComparedVersion, new: ComparedVersion) -> Changes:
    """The base's consumers count too, as for a new field."""
    pairs = {was.stream.type_name: now for was, now in paired_types(old, new)}
    consumers = [one for side in (*old.members, *new.members) for one in side.contract.consumers]
    names = tuple(sorted({one.name for one in consumers}))
    for name in (one.stream.type_name for one in old.members):
        if name not in pairs:
            message = f"the record type {name} is removed"
            yield breaking("removed", new.key_place("schema"), message, "keep it", BOTH, "", names)
        elif old.stream.members and (now := pairs[name].stream.type_name) != name:
            message, fix = (
                f"the record type {name} is renamed to {now}",
                "keep the name, which labels records",
            )
            yield breaking("rename", pairs[name].place(""), message, fix, BOTH, "", names)
    for own in (one for one in new.members if not any(one is paired for paired in pairs.values())):
        place, message = own.place(""), f"the record type {own.stream.type_name} is new"
        if strict := tuple(sorted({one.name for one in consumers if not one.tolerates_unknown})):
            fix = "first have each declare toleratesUnknown: true, in a change of its own"
            message += ", and not every consumer tolerates what it does not know"
            yield breaking("added", place, message, fix, CONSUMERS, "", strict)
        else:
            yield risky(
                "added", place, message, "make sure that consumers read or skip it", CONSUMERS, "", names
            )


def across_types(found: Iterable[tuple[ComparedVersion, Iterable[ContractChange]]]) -> list[ContractChange]:
    """Each change once. With several types, one to a field names the types that have the field."""
    changes: dict[ContractChange, list[str]] = {}
    for own, listed in found:
        for change in listed:
            is_own = own.stream.is_member and change.field.split(".")[0].rstrip("[]{}") in own.fields
            if change.kind in _OF_FILES and not change.field:
                change = next((one for one in changes if one.message == change.message), change)
            changes.setdefault(change, []).extend([own.stream.type_name] * is_own)
    # A format may judge a whole file for each of its types. The type that has the field reports it.
    reported = {(one.kind, one.place) for one, names in changes.items() if names and one.kind in _OF_FILES}
    return [
        replace(one, message=f"in {', '.join(dict.fromkeys(names))}, {one.message}") if names else one
        for one, names in changes.items()
        if names or not one.field or (one.kind, one.place) not in reported
    ]
